//! The stack samples as a gzipped `profile.proto`, which `pprof`, speedscope and Pyroscope read.
//! Field numbers are that schema's.

use std::collections::BTreeMap;
use std::io::{self, Write};

use flate2::{Compression, GzBuilder};
use rustc_hash::{FxHashMap, FxHashSet};
use weft_proto::schema::Location;
use weft_proto::{Definitions, FrameId, Kind, ModuleId, StackId, Trace};

use crate::wire::Wire;
use crate::{Written, labels};

/// Goes in the gzip header, where it marks the file as weft's.
const COMMENT: &[u8] = b"weft pprof export";
/// The location of the leaf that stands for time in the kernel. Frames take the ids after it.
const KERNEL: u64 = 1;

/// Whether a file that starts with `head` came from [`write()`].
pub fn is_export(head: &[u8]) -> bool {
    head.starts_with(b"\x1f\x8b") && head.get(10..).is_some_and(|rest| rest.starts_with(COMMENT))
}

/// Writes the selected samples, labelled by host, rank, process and thread.
pub fn write(trace: &Trace, out: impl Write) -> io::Result<Written> {
    let definitions = trace.definitions();
    // Samples, then nanoseconds on a CPU, then nanoseconds in long sleeps.
    let mut totals = BTreeMap::<_, [u64; 3]>::new();
    let mut kernel_stacks = FxHashMap::default();
    for event in trace.events() {
        let (stack, kernel, values) = match event.kind {
            Kind::KernelStack { stack } => {
                kernel_stacks.insert(event.thread, stack);
                continue;
            }
            Kind::Sample { stack, in_kernel, .. } => {
                let kernel = kernel_stacks.remove(&event.thread).unwrap_or_default();
                (stack, in_kernel.then_some(kernel), [1, definitions.hosts[event.host].sample_period_ns, 0])
            }
            Kind::Slept { stack, span_ns } => (stack, None, [0, 0, span_ns]),
            _ => continue,
        };
        for (total, value) in totals.entry((event.thread, stack, kernel)).or_default().iter_mut().zip(values)
        {
            *total = total.saturating_add(value).min(i64::MAX as u64);
        }
    }

    let mut profile = Profile::new(definitions);
    for (kind, unit) in [("samples", "count"), ("cpu", "nanoseconds"), ("sleep", "nanoseconds")] {
        profile.value_type(1, kind, unit);
    }
    for (&(thread, stack, kernel), &values) in &totals {
        let mut locations: Vec<_> = (kernel == Some(StackId::NONE)).then_some(KERNEL).into_iter().collect();
        let unknown = (!stack.is_some()).then_some(FrameId::NONE);
        let frames = definitions.frames_of(kernel.unwrap_or_default()).chain(definitions.frames_of(stack));
        locations.extend(frames.chain(unknown).map(|frame| profile.location(frame)));
        let thread = &definitions.threads[thread];
        let process = &definitions.processes[thread.process_id()];
        let mut sample = Wire::default();
        sample.packed(1, locations).packed(2, values);
        let tags = [
            ("host", definitions.hosts[process.host_id()].name.clone()),
            ("rank", process.rank.map(|rank| rank.to_string()).unwrap_or_default()),
            ("process", process.name.clone()),
            ("pid", process.pid.to_string()),
            ("tid", thread.tid.to_string()),
        ];
        for (key, value) in tags.iter().filter(|(_, value)| !value.is_empty()) {
            sample.message(3, |label| label.uint(1, profile.string(key)).uint(2, profile.string(value)));
        }
        profile.wire.text(2, sample.bytes);
    }
    let (from, to) = trace.span();
    let period = definitions.hosts.iter().map(|(_, host)| host.sample_period_ns).max().unwrap_or(0);
    let default = profile.string("cpu");
    profile.value_type(11, "cpu", "nanoseconds");
    profile.wire.uint(10, to.saturating_sub(from)).uint(12, period).uint(14, default);

    let mut gzip = GzBuilder::new().comment(COMMENT).write(out, Compression::default());
    gzip.write_all(&profile.wire.append(&profile.table).bytes)?;
    gzip.finish()?.flush()?;
    let empty = totals.values().all(|[samples, ..]| *samples == 0).then(|| {
        "the profile has no stack samples, because this part of the trace has none.\n\
         Record with a --rate above 0; `weft doctor` says whether this machine allows sampling."
            .into()
    });
    Ok(Written { warnings: empty.into_iter().collect() })
}

/// Writes each string, function, mapping and location where it is first needed.
struct Profile<'a> {
    definitions: &'a Definitions,
    wire: Wire,
    table: Wire,
    strings: FxHashMap<String, u64>,
    functions: FxHashMap<(u64, u64), u64>,
    frames: FxHashSet<FrameId>,
}

impl<'a> Profile<'a> {
    fn new(definitions: &'a Definitions) -> Self {
        let (wire, table, strings, functions, frames) = Default::default();
        let mut profile = Self { definitions, wire, table, strings, functions, frames };
        profile.string("");
        // pprof takes the first mapping for the program, so that must not be a library or the launcher.
        let ranks = definitions.processes.iter().filter(|(_, process)| process.rank.is_some());
        let in_ranks: FxHashSet<u32> =
            ranks.flat_map(|(_, process)| process.modules.iter().copied()).collect();
        let mut modules: Vec<_> = definitions.modules.iter().collect();
        modules.sort_by_key(|(id, module)| {
            (module.path.contains(".so") || module.path.starts_with('['), !in_ranks.contains(&id.0))
        });
        for (id, module) in modules {
            let (path, build_id) =
                (profile.string(&module.path), profile.string(&labels::hex(&module.build_id)));
            profile.wire.message(3, |mapping| {
                mapping.uint(1, id.0).uint(3, i64::MAX as u64).uint(5, path).uint(6, build_id);
                // Says that it is symbolised already, so that pprof does not look for the files.
                (7..=10).fold(mapping, |mapping, flag| mapping.uint(flag, true))
            });
        }
        let kernel = Location { function: "[kernel]".into(), ..Default::default() };
        profile.define_location(KERNEL, ModuleId::NONE, 0, &[kernel]);
        profile
    }

    fn string(&mut self, text: &str) -> u64 {
        if let Some(&index) = self.strings.get(text) {
            return index;
        }
        self.table.text(6, text);
        self.strings.insert(text.into(), self.strings.len() as u64);
        self.strings.len() as u64 - 1
    }

    fn value_type(&mut self, field: u32, kind: &str, unit: &str) {
        let (kind, unit) = (self.string(kind), self.string(unit));
        self.wire.message(field, |value| value.uint(1, kind).uint(2, unit));
    }

    fn location(&mut self, frame: FrameId) -> u64 {
        let id = KERNEL + 1 + u64::from(frame.0);
        if self.frames.insert(frame) {
            let place = &self.definitions.frames[frame];
            self.define_location(
                id,
                place.module_id(),
                place.address,
                &labels::locations(self.definitions, frame),
            );
        }
        id
    }

    fn define_location(&mut self, id: u64, module: ModuleId, address: u64, lines: &[Location]) {
        let mut location = Wire::default();
        location.uint(1, id).uint(2, module.0).uint(3, address);
        for line in lines {
            let (name, file) = (self.string(&line.function), self.string(&line.file));
            let next = self.functions.len() as u64 + 1;
            let function = *self.functions.entry((name, file)).or_insert_with(|| {
                self.wire.message(5, |function| function.uint(1, next).uint(2, name).uint(4, file));
                next
            });
            location.message(4, |entry| entry.uint(1, function).uint(2, line.line));
        }
        self.wire.text(4, location.bytes);
    }
}
