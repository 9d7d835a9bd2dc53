//! Stack samples, which the viewer shows as a flame graph for any process or selected area.

use std::ops::Range;

use rustc_hash::{FxHashMap, FxHashSet};
use weft_proto::{Event, FrameId, ModuleId, StackId};

use super::Canvas;
use super::packets::{Strings, packet};
use crate::labels;

/// Fields of `InternedData`.
const FRAMES: u32 = 6;
const CALLSTACKS: u32 = 7;
const MAPPINGS: u32 = 19;

#[derive(Default)]
pub(super) struct Samples {
    stacks: FxHashMap<(StackId, Option<StackId>), u64>,
    /// Perfetto's frames for each of weft's, outermost first: an inlined function gets one of its own.
    frames: FxHashMap<FrameId, Range<u64>>,
    frame_count: u64,
    modules: FxHashSet<ModuleId>,
    kernel: Option<u64>,
    /// The sampled time of each CPU so far, which the viewer plots as that CPU's clock.
    clocks: FxHashMap<u32, u64>,
}

impl Samples {
    /// A sample in the kernel has a `kernel` stack, which may be empty.
    pub fn sample(
        &mut self,
        canvas: &mut Canvas,
        event: &Event,
        stack: StackId,
        cpu: u32,
        kernel: Option<StackId>,
    ) {
        let pid = canvas.process(canvas.definitions.process_of(event.thread)).id;
        let (tid, stack) = (canvas.thread(event.thread).id, self.stack(canvas, stack, kernel));
        let clock = self.clocks.entry(cpu).or_default();
        *clock = clock.saturating_add(canvas.definitions.hosts[event.host].sample_period_ns);
        canvas.packets.timed(event.time, packet::PERF_SAMPLE, |sample| {
            let mode: u32 = if kernel.is_some() { 1 } else { 2 };
            sample.uint(1, cpu).uint(2, pid).uint(3, tid).uint(4, stack).uint(5, mode).uint(6, *clock)
        });
    }

    fn stack(&mut self, canvas: &mut Canvas, stack: StackId, kernel: Option<StackId>) -> u64 {
        let id = self.stacks.len() as u64 + 1;
        let known = *self.stacks.entry((stack, kernel)).or_insert(id);
        if known != id {
            return known;
        }
        let unknown = (!stack.is_some()).then_some(FrameId::NONE);
        let inner = canvas.definitions.frames_of(kernel.unwrap_or_default());
        let path: Vec<_> = inner.chain(canvas.definitions.frames_of(stack)).chain(unknown).collect();
        let mut frames: Vec<_> = path.into_iter().rev().flat_map(|frame| self.frame(canvas, frame)).collect();
        if kernel == Some(StackId::NONE) {
            self.kernel = self.kernel.or_else(|| Some(self.define(canvas, "[kernel]", ModuleId::NONE, 0)));
            frames.extend(self.kernel);
        }
        canvas.packets.interned.message(CALLSTACKS, |callstack| {
            frames.into_iter().fold(callstack.uint(1, id), |callstack, frame| callstack.uint(2, frame))
        });
        id
    }

    fn frame(&mut self, canvas: &mut Canvas, id: FrameId) -> Range<u64> {
        if let Some(known) = self.frames.get(&id) {
            return known.clone();
        }
        let (frame, first) = (&canvas.definitions.frames[id], self.frame_count + 1);
        for location in labels::locations(canvas.definitions, id).iter().rev() {
            self.define(canvas, &location.function, frame.module_id(), frame.address);
        }
        self.frames.insert(id, first..self.frame_count + 1);
        first..self.frame_count + 1
    }

    fn define(&mut self, canvas: &mut Canvas, function: &str, module: ModuleId, address: u64) -> u64 {
        let (packets, mapping) = (&mut canvas.packets, u64::from(module.0) + 1);
        if self.modules.insert(module) {
            let module = &canvas.definitions.modules[module];
            let path = packets.intern(Strings::Paths, module.path.trim_start_matches('/'));
            let build_id = packets.intern(Strings::BuildIds, &labels::hex(&module.build_id));
            packets
                .interned
                .message(MAPPINGS, |entry| entry.uint(1, mapping).uint(2, build_id).uint(7, path));
        }
        self.frame_count += 1;
        let name = packets.intern(Strings::Functions, function);
        packets.interned.message(FRAMES, |frame| {
            frame.uint(1, self.frame_count).uint(2, name).uint(3, mapping).uint(4, address)
        });
        self.frame_count
    }
}
