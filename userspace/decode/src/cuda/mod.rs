//! Turns CUDA's and HIP's calls, and what the device later says of them, into device commands.

mod correlator;
mod streams;

use rustc_hash::FxHashMap;
use weft_apis::Op;
use weft_apis::cuda::{CudaOp, is_collective_kernel};
use weft_gpu_bridge::cuda::record::{Command, Effect, Record, Work};
use weft_proto::{Api, CommId, NameId, Nanos, Role, schema};

pub use self::correlator::{Correlator, HostCall, Kernel};
use crate::calls::Context;
use crate::output::Output;

/// A process can number no more names than this.
const MAX_NAMES: u32 = 1 << 16;

/// What a call with this operation can wait for.
pub fn role(op: CudaOp) -> Role {
    match op {
        CudaOp::Launch | CudaOp::Graph | CudaOp::Transfer | CudaOp::BlockingTransfer => Role::Enqueue,
        CudaOp::Wait | CudaOp::WaitForDevice => Role::DeviceWait,
        _ => Role::Other,
    }
}

/// Takes the records of one process's CUPTI backend.
#[derive(Default)]
pub struct Decoder {
    /// Present once the backend has spoken.
    correlator: Option<Correlator>,
    kernels: FxHashMap<u32, Kernel>,
    /// Whether a kernel of NCCL's has run.
    pub has_collectives: bool,
}

impl Decoder {
    /// Whether the backend has spoken, if only to say that it could not start.
    pub fn has_backend(&self) -> bool {
        self.correlator.is_some()
    }

    /// Takes a record that was written at `time`.
    pub(crate) fn record(&mut self, cx: &mut Context, time: Nanos, bytes: &[u8]) {
        let Some(record) = Record::decode(bytes) else { return };
        let (process, thread) = (cx.streams.process, cx.streams.thread);
        let correlator = self.correlator.get_or_insert_with(|| Correlator::new(process, Api::Cuda));
        match record {
            Record::Started => {}
            Record::Stopped(reason) => {
                let (name, api, reason) =
                    ("CUDA calls and commands".into(), Api::Cuda.into(), String::from(reason));
                cx.out.tell(format!("CUDA is not traced: {reason}."));
                cx.out.writer.define(schema::Omission {
                    host: 1,
                    name,
                    reason,
                    api,
                    from_ns: time,
                    to_ns: 0,
                });
            }
            Record::Call { function, correlation, ticks } => {
                if let Some(Op::Cuda(op)) =
                    weft_apis::functions().get(usize::from(function)).map(|row| row.op)
                {
                    let entry = time.saturating_sub(cx.clock.span(ticks));
                    correlator.call(HostCall { thread, op, correlation, entry, exit: time });
                }
            }
            Record::Effect { correlation, mut effect } => {
                let mut kernel = Kernel::default();
                if let Effect::Ran(Command { start, end, work, .. }) = &mut effect {
                    // Whatever a clock says, it had ended when it was reported.
                    *end = time.min(*end);
                    *start = (*end).min(*start);
                    if let Work::Kernel { name, .. } = work {
                        kernel = self.kernels.get(name).copied().unwrap_or_default();
                    }
                }
                self.has_collectives |= kernel.group.is_some();
                correlator.effect(correlation, effect, kernel);
            }
            Record::Name { number, text } => {
                let name: NameId = cx.out.kernel_name(text.as_bytes());
                let group = is_collective_kernel(&weft_symbols::demangle(text)).then_some(CommId::NONE);
                self.kernels.insert(number % MAX_NAMES, Kernel { name, group });
            }
            Record::Device { number, name } => correlator.name_device(number, name),
            Record::Dropped { count, span_ns } => cx.lose(time.saturating_sub(span_ns), time, count),
        }
    }

    /// As [`Correlator::advance`].
    pub fn advance(&mut self, out: &mut Output, now: Nanos) -> Nanos {
        self.correlator.as_mut().map_or(now, |correlator| correlator.advance(out, now))
    }

    /// The process, or the recording, has ended.
    pub fn finish(&mut self, out: &mut Output, time: Nanos) {
        self.correlator.iter_mut().for_each(|correlator| correlator.finish(out, time));
    }
}
