//! Makes a process load the library by itself, when it next calls a traced function.
//!
//! The slots through which the program calls those functions are pointed at trampolines, which lead to a stub.
//! The first thread to get there saves its registers, loads the library, and goes on with its call. No step
//! needs the recorder, and each write leaves a process that runs correctly, so the recorder may die at any time.
//!
//! The code lies in the unused end of a page of code: a header, the stub, then the trampolines. A thread may be
//! in it, or hold a trampoline's address, at any later time, so it is only ever added to.

use std::hash::{DefaultHasher, Hasher};
use std::ops::Range;

use weft_proto::Nanos;
use weft_wire::handshake::{TRAMPOLINE_BYTES, TRAMPOLINE_TARGET};

use super::freeze::frozen;
use super::image::Memory;
use super::{Refusal, arch};
use crate::{clock, procfs};

const SECOND: Nanos = 1_000_000_000;
/// The low half of the header's first word. The high half tells one version of the stub from another.
const MAGIC: u32 = u32::from_le_bytes(*b"weft");
/// That word, the number of trampolines, and the address of the fields.
const HEADER_BYTES: u64 = 24;
const ENTRY_BYTES: u64 = TRAMPOLINE_BYTES as u64;

/// How far the stub has got. It is the first byte of its fields.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    Idle,
    Armed,
    Loading,
    Attached,
    /// The library serves another recorder, or cannot reach this one.
    Declined,
    Failed,
}

/// The words that the stub works with, in the unused end of a page of data. Its strings follow them.
#[derive(Clone, Copy)]
pub enum Field {
    Error = 1,
    /// The second of `CLOCK_MONOTONIC` after which the stub loads nothing.
    Deadline,
    Recorder,
    ErrnoLocation,
    ClockGettime,
    Dlopen,
    Dlsym,
    Dlerror,
    FirstTrampoline,
    Trampolines,
    Library,
    Symbol,
    Settings,
}

impl Field {
    const COUNT: usize = Self::Settings as usize + 1;

    pub const fn offset(self) -> u64 {
        self as u64 * 8
    }
}

/// Where things are in one process.
pub struct Plan {
    pub memory: Memory,
    pub code: Range<u64>,
    pub data: Range<u64>,
    pub functions: Vec<(Field, u64)>,
    pub slots: Vec<u64>,
}

/// The trampolines in one process.
pub struct Trampolines {
    pid: u32,
    plan: Plan,
    /// Each slot that was changed, with its trampoline and its own value.
    changed: Vec<[u64; 3]>,
}

impl Trampolines {
    pub fn new(pid: u32, plan: Plan) -> Self {
        Self { pid, plan, changed: Vec::new() }
    }

    /// `None` once the process has gone, or runs another program.
    pub fn stage(&self) -> Option<Stage> {
        use Stage::*;
        let byte = self.plan.memory.word(self.plan.data.start).ok()? as u8;
        Some(
            [Armed, Loading, Attached, Declined, Failed]
                .into_iter()
                .find(|it| *it as u8 == byte)
                .unwrap_or(Idle),
        )
    }

    fn field(&self, field: Field) -> u64 {
        self.plan.memory.word(self.plan.data.start + field.offset()).unwrap_or(0)
    }

    /// What the loader said, at [`Stage::Failed`].
    pub fn error(&self) -> String {
        self.plan.memory.text(self.field(Field::Error))
    }

    /// Sets the trampolines, if the stopped process passes `check`.
    pub fn arm(
        &mut self,
        (library, settings): (&str, &str),
        deadline: Nanos,
        check: impl FnOnce() -> Result<(), Refusal> + Send,
    ) -> Result<(), Refusal> {
        frozen(self.pid, || {
            check()?;
            let (first, count) = self.write_code()?;
            let mut fields = [0; Field::COUNT];
            let own = [
                (Field::Deadline, deadline / SECOND + 1),
                (Field::Recorder, std::process::id().into()),
                (Field::FirstTrampoline, first),
                (Field::Trampolines, count),
            ];
            own.iter().chain(&self.plan.functions).for_each(|&(field, value)| fields[field as usize] = value);
            let (Plan { memory, data, .. }, mut strings) = (&self.plan, Vec::new());
            for (field, text) in
                [(Field::Library, library), (Field::Symbol, "weft_attach"), (Field::Settings, settings)]
            {
                fields[field as usize] = data.start + (size_of_val(&fields) + strings.len()) as u64;
                strings.extend(text.bytes().chain([0]));
            }
            let bytes = [fields.map(u64::to_ne_bytes).as_flattened(), &strings].concat();
            if bytes.len() as u64 > data.end - data.start {
                return Err(Refusal::NoRoom);
            }
            memory.write(data.start, &bytes)?;
            memory.write(data.start, &[Stage::Armed as u8])?;
            Ok(self
                .changed
                .iter()
                .try_for_each(|[slot, wire, _]| memory.write(*slot, &wire.to_ne_bytes()))?)
        })
    }

    /// Writes the stub and a trampoline for each slot, as far as they fit. Returns the first, and their number.
    fn write_code(&mut self) -> Result<(u64, u64), Refusal> {
        let Plan { memory, code, data, slots, .. } = &self.plan;
        let stub = arch::stub().ok_or(Refusal::Processor)?;
        let mut hasher = DefaultHasher::new();
        hasher.write(stub);
        let magic = hasher.finish() << 32 | u64::from(MAGIC);
        let entry = code.start + HEADER_BYTES;
        let first = (entry + stub.len() as u64).next_multiple_of(ENTRY_BYTES);
        let room = code.end.saturating_sub(first) / ENTRY_BYTES;
        let mut targets = Vec::new();
        match memory.words(code.start, 3)?[..] {
            _ if room == 0 => return Err(Refusal::NoRoom),
            [found, count, fields] if (found, fields) == (magic, data.start) => {
                self.check_that_it_is_free()?;
                for index in 0..count.min(room) {
                    targets.push(memory.word(first + index * ENTRY_BYTES + TRAMPOLINE_TARGET as u64)?);
                }
            }
            [found, ..] if found as u32 == MAGIC => return Err(Refusal::OtherVersion),
            _ => memory.write(entry, stub)?,
        }
        for &slot in slots {
            let mut target = memory.word(slot)?;
            // A recorder that was killed has left its trampoline there.
            if let Some(earlier) = targets.get((target.wrapping_sub(first) / ENTRY_BYTES) as usize) {
                target = *earlier;
            }
            let index = targets.iter().position(|known| *known == target).unwrap_or(targets.len());
            let wire = first + index as u64 * ENTRY_BYTES;
            // A weak function that nothing defines must stay null.
            if target == 0 || index as u64 == room {
                continue;
            }
            if index == targets.len() {
                memory.write(wire, &arch::trampoline(wire, entry, target))?;
                targets.push(target);
            }
            self.changed.push([slot, wire, target]);
        }
        let count = targets.len() as u64;
        // Whatever lay in the fields before must not pass for a stage.
        memory.write(data.start, &[Stage::Idle as u8])?;
        memory.write(code.start, [magic, count, data.start].map(u64::to_ne_bytes).as_flattened())?;
        if self.changed.is_empty() { Err(Refusal::NoRoom) } else { Ok((first, count)) }
    }

    fn check_that_it_is_free(&self) -> Result<(), Refusal> {
        let is_awaited = || {
            self.field(Field::Deadline) >= clock::now() / SECOND
                && procfs::is_alive(self.field(Field::Recorder) as u32)
        };
        match self.stage() {
            Some(Stage::Loading) => Err(Refusal::OtherRecorder),
            Some(Stage::Armed) if is_awaited() => Err(Refusal::OtherRecorder),
            _ => Ok(()),
        }
    }

    /// Puts the slots back, unless the library is doing that. Returns the stage that the stub had reached.
    pub fn disarm(&self) -> Option<Stage> {
        let Plan { memory, data, .. } = &self.plan;
        let is_set = |[slot, wire, _]: &&[u64; 3]| memory.word(*slot).is_ok_and(|value| value == *wire);
        if !self.changed.iter().any(|change| is_set(&change)) && self.stage() != Some(Stage::Armed) {
            return self.stage();
        }
        let restore = || {
            let stage = self.stage();
            if stage == Some(Stage::Armed) {
                memory.write(data.start, &[Stage::Idle as u8])?;
            }
            for [slot, _, own] in self.changed.iter().filter(|_| stage != Some(Stage::Loading)).filter(is_set)
            {
                memory.write(*slot, &own.to_ne_bytes())?;
            }
            Ok(stage)
        };
        // Trampolines that stay only pass calls on.
        frozen(self.pid, restore).unwrap_or_else(|_| self.stage())
    }
}
