//! NCCL's calls, which only enqueue. Their kernels come from CUPTI.

use weft_apis::Arg;
use weft_apis::cuda::nccl_type_size;
use weft_wire::log::Cell;
use weft_wire::note::Template;

use crate::arch::Args;
use crate::call::{Logged, Open};
use crate::thread::Thread;

#[derive(Default)]
pub struct Local(Cell<1>);

/// A call that may have a count and a datatype.
pub struct Operation;

impl Logged for Operation {
    fn entered(thread: &mut Thread, open: &mut Open, args: Args) {
        let get = |arg| open.slot.row.position(arg).map(|position| args.get(position));
        let bytes = || get(Arg::Elements)?.checked_mul(nccl_type_size(get(Arg::Type)? as u32)?);
        if let Some(bytes) = bytes() {
            thread.log.event(&mut thread.nccl.0, open.time, [bytes], |_| Template::Moved);
        }
    }
}
