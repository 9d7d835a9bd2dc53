//! The items of [`weft_cluster`], by their first names.

pub use weft_cluster::{
    Job, Missed, RankListener as Door, RecorderClient as Member, RendezvousDir as Meeting,
};
