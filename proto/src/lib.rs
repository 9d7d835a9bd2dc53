//! The `.weft` trace format, with its streaming reader and writer.
//!
//! A recorder gives [`Event`]s and definitions to a [`Writer`], which hands [`Chunk`]s to a [`Sink`].
//! [`Trace`] reads files and [`Live`] reads chunks as they come. Both give the events in time order,
//! through the same code. [`Builder`] writes small traces by hand.
#![forbid(unsafe_code)]

mod batch;
mod blocks;
mod builder;
mod bundle;
mod choice;
mod chunk;
mod columns;
mod decoder;
mod definitions;
mod error;
mod event;
mod file_info;
mod folding;
mod id_map;
mod ids;
mod live;
mod merge;
mod nesting;
mod per_api;
mod phrase;
mod progress;
mod reader;
mod remap;
mod scan;
pub mod source;
mod tournament;
mod trace;
mod translation;
pub mod varint;
mod writer;

/// The protobuf messages. `weft.proto` documents them.
#[allow(missing_docs)]
pub mod schema {
    include!(concat!(env!("OUT_DIR"), "/weft.rs"));
}

pub use batch::{Batch, BlockLayout, PackedBatch, Template};
pub use builder::Builder;
pub use choice::{PROGRAM_NAME_BYTES, ProcessChoice};
pub use chunk::{Chunk, FORMAT_VERSION, FileSink, MAGIC, MAX_BODY_BYTES, MAX_RAW_BYTES, Sink};
pub use definitions::{ClockShift, Definitions, MAX_STACK_DEPTH, Table};
pub use error::Error;
pub use event::*;
pub use file_info::FileInfo;
pub use folding::Folding;
pub use ids::*;
pub use live::{EndedTasks, Live};
pub use nesting::{Level, Nested, OpenCalls};
pub use per_api::PerApi;
pub use phrase::Phrase;
pub use progress::Progress;
pub use reader::Events;
pub use schema::{Api, Lane, Mode, Role, StreamKind};
pub use tournament::Tournament;
pub use trace::{Selection, Trace};
pub use translation::{FileIds, Translate, Translation};
pub use writer::{Definition, Stream, Writer};
