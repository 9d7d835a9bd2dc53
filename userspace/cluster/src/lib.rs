//! Jobs that span nodes: what their launchers say, and how a node's ranks come to share one recorder.
//!
//! Each rank's weft is a [`RecorderClient`]. It finds the node's recorder in a [`RendezvousDir`], or starts it, and
//! the recorder admits it through a [`RankListener`].

pub mod batch;
mod client;
mod hostlist;
mod job;
mod listener;
mod protocol;
mod rank_set;
mod rendezvous;

pub use client::RecorderClient;
pub use job::{Job, hydra_run, torchrun_name};
pub use listener::RankListener;
pub use rank_set::{Missed, RankSet};
pub use rendezvous::RendezvousDir;
