//! The kernel's call paths. Their frames are whole functions, so the trace holds none of the kernel's addresses.

use rustc_hash::FxHashMap;
use weft_proto::{FrameId, ModuleId, StackId, schema};

use crate::{Code, Output};

/// By how their names start: the functions through which weft itself is called.
const TRACING: [&str; 4] = ["bpf_prog_", "bpf_trace_run", "__bpf_trace_", "__traceiter_"];

/// The kernel's functions that have been seen.
#[derive(Default)]
pub struct KernelFrames {
    module: ModuleId,
    by_address: FxHashMap<u64, FrameId>,
    by_name: FxHashMap<String, FrameId>,
}

impl KernelFrames {
    fn named(&mut self, out: &mut Output, function: String) -> FrameId {
        if !self.module.is_some() {
            self.module = out.define(|id| schema::Module {
                id,
                path: schema::Module::KERNEL.into(),
                ..Default::default()
            });
        }
        *self.by_name.entry(function).or_insert_with_key(|function| {
            // Readers take frames with one address for the same, also between hosts.
            let address = u64::from(crc32fast::hash(function.as_bytes())) << 8 | function.len() as u64;
            let locations = vec![schema::Location { function: function.clone(), ..Default::default() }];
            out.define(|id| schema::Frame { id, module: self.module.0, address, locations })
        })
    }

    /// The stack of `addresses`, which are innermost first and end at a 0. `function_at` names one.
    pub fn stack(
        &mut self,
        code: &mut Code,
        out: &mut Output,
        addresses: &[u64],
        function_at: impl Fn(u64) -> Option<String>,
    ) -> StackId {
        let count = addresses.iter().position(|&address| address == 0).unwrap_or(addresses.len());
        addresses[..count].iter().enumerate().rev().fold(StackId::NONE, |stack, (depth, &address)| {
            // A return address can lie past the end of a function that never returns.
            let address = address - u64::from(depth > 0);
            let frame = self.by_address.get(&address).copied().unwrap_or_else(|| {
                let function =
                    function_at(address).filter(|name| !TRACING.iter().any(|it| name.starts_with(it)));
                let frame = function.map_or(FrameId::NONE, |function| self.named(out, function));
                *self.by_address.entry(address).or_insert(frame)
            });
            if frame.is_some() { code.child(out, stack, frame) } else { stack }
        })
    }
}
