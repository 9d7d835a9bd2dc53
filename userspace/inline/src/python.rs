//! Reads the calling thread's Python frames. It needs no GIL: no other thread changes them while this one is in a call.

use std::ffi::c_int;
use std::hash::BuildHasher;
use std::ops::Range;
use std::sync::OnceLock;

use rustc_hash::FxBuildHasher;
use weft_python::{ENTRY, Layout};
use weft_wire::layout::{MAX_PYTHON_FRAMES, PYTHON_TEXT_BYTES};
use weft_wire::log::Log;
use weft_wire::note::Note;
use weft_wire::raw::block_head;

use crate::loaded::Object;

const ODD: u64 = 0x9e37_79b9_7f4a_7c15;
const KNOWN_CODES: usize = 256;

/// The process's CPython.
pub struct Interpreter {
    layout: Layout,
    range: Range<u64>,
    this_thread: extern "C" fn() -> u64,
    is_finalising: extern "C" fn() -> c_int,
}

static INTERPRETER: OnceLock<Interpreter> = OnceLock::new();

/// Takes `object` as the process's interpreter, if it is the first. Returns whether it is one at all.
pub fn find_in(object: &Object) -> bool {
    let read = || {
        let variable = |name: &str, bytes| object.rest_from(object.address_of(name)? as u64)?.get(..bytes);
        let this_thread = object.address_of("PyGILState_GetThisThreadState")?;
        let is_finalising = object.address_of("Py_IsFinalizing").or(object.address_of("_Py_IsFinalizing"))?;
        // SAFETY: those are the two functions' types.
        let (this_thread, is_finalising) = unsafe {
            (
                std::mem::transmute::<usize, extern "C" fn() -> u64>(this_thread),
                std::mem::transmute::<usize, extern "C" fn() -> c_int>(is_finalising),
            )
        };
        INTERPRETER
            .set(Interpreter {
                layout: Layout::of(variable)?,
                range: object.range(),
                this_thread,
                is_finalising,
            })
            .ok()
    };
    let is_interpreter = weft_python::is_interpreter(|name| object.defines(name));
    is_interpreter.then(read);
    is_interpreter
}

/// Whether the return address `address` is in the interpreter, which may since have been unloaded.
pub fn holds(address: u64) -> bool {
    let is_same = |python: &Interpreter| {
        let function = |object: &Object| object.address_of("PyGILState_GetThisThreadState");
        crate::loaded::with_holder(address, function).flatten() == Some(python.this_thread as usize)
    };
    INTERPRETER.get().is_some_and(|python| python.range.contains(&address) && is_same(python))
}

/// # Safety
/// `object` is a live object of the interpreter's, with a `T` at `offset`.
#[inline(always)]
unsafe fn field<T>(object: u64, offset: u32) -> T {
    // SAFETY: the caller's contract.
    unsafe { (object.wrapping_add(offset.into()) as *const T).read_unaligned() }
}

/// The calling thread's frames, from the innermost one outwards. Each is its first word and its instruction's field.
pub struct Frames {
    layout: &'static Layout,
    next: u64,
}

impl Frames {
    /// # Safety
    /// The interpreter [`holds`] a return address that is on this thread's stack now.
    #[inline(always)]
    pub unsafe fn of_this_thread() -> Option<Self> {
        let Interpreter { layout, this_thread, is_finalising, .. } = INTERPRETER.get()?;
        // As it ends, the interpreter frees the frames of daemon threads that are still in a call.
        let state = Some(this_thread()).filter(|&state| state != 0 && is_finalising() == 0)?;
        // SAFETY: the thread's state is alive, and always has a `_PyCFrame` in the versions that use them.
        let next = unsafe {
            // Before 3.12, a thread keeps its first state even if another thread has taken that over.
            (field::<libc::pthread_t>(state, layout.thread_id) == libc::pthread_self()).then_some(())?;
            match field(state, layout.thread_frame) {
                cframe if matches!(layout.minor, 11 | 12) => field(cframe, layout.cframe_frame),
                frame => frame,
            }
        };
        (next != 0).then_some(Self { layout, next })
    }

    /// A hash of the frames' code objects and instructions.
    #[inline(always)]
    pub fn fingerprint(self) -> u64 {
        let layout = self.layout;
        self.take(MAX_PYTHON_FRAMES).fold(0u64, |hash, (first, instruction)| {
            let own = first.rotate_left(40) ^ instruction ^ stamp(layout, first & !ENTRY);
            (hash.rotate_left(23) ^ own).wrapping_mul(ODD)
        })
    }

    /// The line of a frame of the live code object `code`, or 0.
    fn line(&self, code: u64, instruction: u64) -> u32 {
        let layout = self.layout;
        let offset = match layout.minor {
            9 => instruction,
            10 => instruction << 1,
            _ => instruction.wrapping_sub(code).wrapping_sub(layout.code_bytecode.into()),
        };
        // SAFETY: a frame keeps its code alive.
        let first_line = unsafe { field(code, layout.code_first_line) };
        weft_python::line_at(layout.minor, lines_of(layout, code), first_line, offset as i32).unwrap_or(0)
    }

    /// Writes the notes that give the next path these frames.
    #[inline(never)]
    pub fn describe(mut self, log: &mut Log, known: &mut KnownCodes, time: u64) {
        let (mut words, mut count) = ([[0; 2]; MAX_PYTHON_FRAMES], 0);
        for pair in &mut words {
            let Some((first, instruction)) = self.next() else { break };
            let code = first & !ENTRY;
            if code != 0 && !known.insert(code, stamp(self.layout, code) ^ u64::from(log.losses())) {
                describe_code(self.layout, code, log, time);
            }
            (*pair, count) =
                ([first, if code == 0 { 0 } else { self.line(code, instruction).into() }], count + 1);
        }
        let frames = words.get(..count).unwrap_or_default().as_flattened();
        log.note(time, Note::PythonFrames { whole: self.next == 0, frames });
    }
}

impl Iterator for Frames {
    type Item = (u64, u64);

    #[inline(always)]
    fn next(&mut self) -> Option<(u64, u64)> {
        let (layout, frame) = (self.layout, Some(self.next).filter(|&frame| frame != 0)?);
        // SAFETY: each frame of this thread is alive while a call from it runs.
        unsafe {
            self.next = field(frame, layout.frame_previous);
            // Python 3.14 keeps tags in the low bits.
            let code = field::<u64>(frame, layout.frame_code) & !7;
            Some(match (layout.minor, field::<u8>(frame, layout.frame_owner)) {
                (..=10, _) => (code | ENTRY, field::<u32>(frame, layout.frame_instruction).into()),
                (11, is_entry) => (code | u64::from(is_entry != 0), field(frame, layout.frame_instruction)),
                (_, Layout::FIRST_SHIM_OWNER..) => (ENTRY, 0),
                _ => (code, field(frame, layout.frame_instruction)),
            })
        }
    }
}

/// What tells a frame's `code`, if it has one, from an earlier code object at its address.
#[inline(always)]
fn stamp(layout: &Layout, code: u64) -> u64 {
    if code == 0 {
        return 0;
    }
    // SAFETY: a frame keeps its code alive.
    let (file, name, flags): (u64, u64, u32) = unsafe {
        (field(code, layout.code_file), field(code, layout.code_name), field(code, layout.code_flags))
    };
    let own = file.rotate_left(16) ^ name.rotate_left(28);
    if flags & Layout::FUNCTION != 0 { own } else { own ^ hash_source(layout, code) }
}

/// The characters of the string at `offset` in a frame's `code`, and their width.
fn text_of(layout: &Layout, code: u64, offset: u32) -> (&[u8], u8) {
    // SAFETY: a frame keeps its code alive, and that its strings.
    unsafe {
        let string: u64 = field(code, offset);
        let Some((start, width)) = layout.characters(field(string, Layout::CONTENTS)) else {
            return (&[], 0);
        };
        let bytes = (field::<usize>(string, Layout::LENGTH) * usize::from(width)).min(PYTHON_TEXT_BYTES);
        (std::slice::from_raw_parts((string + u64::from(start)) as *const u8, bytes), width)
    }
}

/// The table of lines of a frame's `code`.
fn lines_of(layout: &Layout, code: u64) -> &[u8] {
    // SAFETY: a frame keeps its code alive, and that its table, which is a `bytes` object.
    unsafe {
        let table: u64 = field(code, layout.code_lines);
        std::slice::from_raw_parts(
            (table + u64::from(Layout::CONTENTS)) as *const u8,
            field(table, Layout::LENGTH),
        )
    }
}

#[inline(never)]
fn hash_source(layout: &Layout, code: u64) -> u64 {
    FxBuildHasher.hash_one((text_of(layout, code, layout.code_file).0, lines_of(layout, code).len()))
}

fn describe_code(layout: &Layout, code: u64, log: &mut Log, time: u64) {
    let (mut record, mut end) = ([0; 4 + 2 * PYTHON_TEXT_BYTES / 8], 2);
    // SAFETY: a frame keeps its code alive.
    (record[0], record[1]) = (code, unsafe { field::<u32>(code, layout.code_first_line) }.into());
    for (position, offset) in (0..).zip([layout.code_name, layout.code_file]) {
        let (text, width) = text_of(layout, code, offset);
        record[1] |= u64::from(width) << (40 + 8 * position);
        let words =
            text.chunks(8).map(|bytes| bytes.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte)));
        let block = std::iter::once(block_head(position, text.len())).chain(words);
        end += record.iter_mut().skip(end).zip(block).fold(0, |count, (to, word)| {
            *to = word;
            count + 1
        });
    }
    log.note(time, Note::PythonCode { record: record.get(..end).unwrap_or_default() });
}

/// Some of the code objects that the recorder has been told of.
pub struct KnownCodes([u64; KNOWN_CODES]);

impl KnownCodes {
    pub fn new() -> Self {
        Self([0; KNOWN_CODES])
    }

    /// Returns whether it had this one already.
    fn insert(&mut self, code: u64, stamp: u64) -> bool {
        let (hash, value) = (code.wrapping_mul(ODD), code.wrapping_mul(ODD) ^ stamp);
        std::mem::replace(&mut self.0[(hash >> 40) as usize % KNOWN_CODES], value) == value
    }
}
