//! The events that an import keeps, in the form in which they are sorted.

use serde::{Deserialize, Serialize};
use weft_gpu_bridge::cuda::record::Effect;

/// What a thread is in. Of two that have the same times, the earlier kind is the outer.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Layer {
    Python,
    Range,
    Operator,
    /// A call of CUDA's or HIP's.
    Call,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum What {
    /// `name` is a number of [`crate::names::Names`].
    Slice { tid: u32, layer: Layer, name: u32 },
    /// The times of a command are the item's. `group` is an index into its profile's.
    Effect { effect: Effect, group: Option<u32> },
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Item {
    /// In nanoseconds: from its file's base until it is merged, and then from 1970.
    pub start: i64,
    pub end: i64,
    pub correlation: u32,
    pub what: What,
}

impl Item {
    /// An item comes before those that lie inside it.
    pub fn order(&self) -> (i64, i64, Option<Layer>) {
        (self.start, -self.end, if let What::Slice { layer, .. } = self.what { Some(layer) } else { None })
    }
}
