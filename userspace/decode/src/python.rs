//! Turns the Python frames that a process has sent into the trace's frames.

use rustc_hash::FxHashMap;
use weft_proto::{FrameId, Nanos};
use weft_wire::layout::PYTHON_FRAMES_AT_ONCE;
use weft_wire::raw::{self, Record};

use crate::code::Code;
use crate::output::Output;

/// Past this, the frames of further code objects have no names.
const MAX_CODE_BYTES: usize = 32 << 20;
/// The most of a code object's frames that are cached.
const MAX_PLACES: usize = 1024;
const CODE_OVERHEAD_BYTES: usize = 256;

/// One thread's Python frames, innermost first, in the runs that each call of the evaluator has.
#[derive(Default)]
pub struct PythonStack {
    pub(crate) runs: Vec<Vec<FrameId>>,
    pub(crate) is_whole: bool,
}

struct CodeObject {
    name: String,
    file: String,
    minor: u32,
    first_line: i32,
    lines: Option<Vec<u8>>,
    /// By a frame's second word.
    frames: FxHashMap<i32, FrameId>,
}

impl CodeObject {
    fn parse(words: &[u64]) -> Option<Self> {
        let (&[_, about], blocks) = words.split_first_chunk()?;
        let text =
            |position, shift: u32| weft_python::text((about >> shift) as u8, raw::block(blocks, position));
        Some(Self {
            name: text(0, 40).filter(|name| !name.is_empty())?,
            file: text(1, 48)?,
            minor: u32::from((about >> 32) as u8),
            first_line: about as i32,
            lines: (about >> 56 != 0).then(|| raw::block(blocks, 2).into()),
            frames: FxHashMap::default(),
        })
    }

    fn bytes(&self) -> usize {
        CODE_OVERHEAD_BYTES + self.name.len() + self.file.len() + self.lines.as_ref().map_or(0, Vec::len)
    }

    /// The interpreter puts such a frame under a constructor, and hides it from tracebacks.
    fn is_shim(&self) -> bool {
        self.file == "__init__"
    }
}

/// What a frame's second word is.
#[derive(Clone, Copy)]
pub(crate) enum Position {
    Offset,
    Line,
}

/// The code objects that one sender has described, by address.
#[derive(Default)]
pub struct CodeObjects {
    by_address: FxHashMap<u64, CodeObject>,
    bytes: usize,
}

impl CodeObjects {
    /// Takes the body of a `PYTHON_CODE` record.
    pub fn learn(&mut self, words: &[u64]) {
        let Some(&address) = words.first() else { return };
        self.bytes -= self.by_address.remove(&address).map_or(0, |earlier| earlier.bytes());
        if let Some(object) = CodeObject::parse(words).filter(|_| self.bytes < MAX_CODE_BYTES) {
            self.bytes += object.bytes();
            self.by_address.insert(address, object);
        }
    }

    /// Names `frames`. One whose code is not known stands as an unknown frame.
    pub(crate) fn stack(
        &mut self,
        code: &mut Code,
        out: &mut Output,
        frames: &RawFrames,
        position: Position,
    ) -> PythonStack {
        let mut frame = |&[first, second]: &[u64; 2]| {
            let address = Some(first & !weft_python::ENTRY).filter(|&address| address != 0)?;
            let Some(object) = self.by_address.get_mut(&address) else {
                return Some(code.unknown_python_frame(out, self.bytes >= MAX_CODE_BYTES));
            };
            if object.frames.len() >= MAX_PLACES {
                object.frames.clear();
            }
            (!object.is_shim()).then(|| {
                *object.frames.entry(second as i32).or_insert_with(|| {
                    let line = match position {
                        Position::Line => Some(second as u32),
                        Position::Offset => object.lines.as_ref().and_then(|table| {
                            weft_python::line_at(object.minor, table, object.first_line, second as i32)
                        }),
                    };
                    code.python_frame(out, &object.file, (&object.name, object.first_line), line.unwrap_or(0))
                })
            })
        };
        let runs = frames.words.as_chunks().0.split_inclusive(|[first, _]| first & weft_python::ENTRY != 0);
        let runs = runs.map(|run| Vec::from_iter(run.iter().filter_map(&mut frame)));
        PythonStack { runs: runs.filter(|run| !run.is_empty()).collect(), is_whole: frames.is_whole }
    }
}

/// Frames as they were sent, two words each.
#[derive(Default)]
pub struct RawFrames {
    pub(crate) words: Vec<u64>,
    pub(crate) is_whole: bool,
    pub(crate) time: Nanos,
    /// How long the kernel took to copy them.
    pub(crate) cost_ns: Nanos,
}

impl RawFrames {
    /// Takes a `PYTHON_FRAMES` record.
    pub(crate) fn add(&mut self, record: &Record) {
        if record.head.extra == 0 {
            self.words.clear();
            self.time = record.time;
        }
        let follows = self.words.len() == usize::from(record.head.extra) * 2 * PYTHON_FRAMES_AT_ONCE;
        if follows && self.time == record.time {
            self.words.extend(record.rest(3).iter().take(2 * usize::from(record.word(0) as u8)));
            (self.is_whole, self.cost_ns) = (record.word(1) == 0, record.word(2));
        }
    }
}
