//! From an address to functions, files and lines.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;

use rustc_hash::FxHashMap;

use crate::dwarf::{Dwarf, Frame};
use crate::{Elf, debug_file, demangle};

/// Debug information beyond this is dropped, least recently used first. The file in use always stays.
const MAX_BYTES: usize = 256 << 20;
/// Most files have no debug information, and so weigh nothing.
const MAX_FILES: usize = 128;

/// A place in the source. What is unknown is empty or 0.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Location {
    /// Demangled, without parameters.
    pub function: String,
    /// As the compiler saw it.
    pub file: String,
    /// From 1.
    pub line: u32,
}

struct DebugInfo {
    separate: Option<Elf>,
    dwarf: Option<Dwarf>,
    last_use: u64,
}

impl DebugInfo {
    /// It grows as split units are read.
    fn bytes(&self) -> usize {
        self.dwarf.as_ref().map_or(0, Dwarf::bytes)
            + self.separate.as_ref().map_or(0, |it| it.symtab().bytes())
    }
}

/// Holds the debug information of the files that were asked about lately. Asking file by file is cheapest.
#[derive(Default)]
pub struct Symbolizer {
    roots: Vec<PathBuf>,
    files: FxHashMap<u64, DebugInfo>,
    clock: u64,
    without_lines: Option<fn(&Elf) -> bool>,
}

impl Symbolizer {
    /// Looks for separate debug files under `roots` before `/usr/lib/debug`.
    pub fn with_debug_roots(roots: Vec<PathBuf>) -> Self {
        Self { roots, ..Self::default() }
    }

    /// The functions at `address`: the inlined ones, innermost first, then the one that holds them. Empty if
    /// nothing is known; an address outside every symbol never gets the name of a neighbour.
    pub fn locate(&mut self, elf: &Elf, address: u64) -> Vec<Location> {
        if !self.files.contains_key(&elf.id) {
            self.load(elf);
        }
        self.clock += 1;
        let Some(info) = self.files.get_mut(&elf.id) else { return Vec::new() };
        info.last_use = self.clock;

        let frames = info.dwarf.as_ref().and_then(|dwarf| guarded(|| Some(dwarf.frames(address))));
        let symbol = (elf.dynsym().function_at(address))
            .or_else(|| elf.symtab().function_at(address))
            .or_else(|| info.separate.as_ref()?.symtab().function_at(address));
        let mut locations = merge(frames.unwrap_or_default(), symbol);

        // The start of an outlined function stands for its region, and so for the pragma's line. Optimised
        // code often begins with the first statement's, or with an inlined call.
        let is_region = symbol.is_some_and(|name| name.contains("._omp_fn."))
            && crate::function_start(elf, address) == Some(address);
        if is_region
            && let Some(line) = guarded(|| info.dwarf.as_ref()?.first_line(address))
            && let Some(outermost) = locations.pop()
        {
            locations = vec![Location { line, ..outermost }];
        }
        locations
    }

    /// The same as [`crate::function_start`].
    pub fn function_start(&self, elf: &Elf, address: u64) -> Option<u64> {
        crate::function_start(elf, address)
    }

    /// Leaves out the source lines of the files that are `unwanted`, which spares reading their DWARF.
    pub fn without_lines_of(self, unwanted: fn(&Elf) -> bool) -> Self {
        Self { without_lines: Some(unwanted), ..self }
    }

    fn load(&mut self, elf: &Elf) {
        let stripped = !elf.has_section(".debug_info");
        let separate = stripped.then(|| guarded(|| debug_file::separate(elf, &self.roots))).flatten();
        let holder = separate.as_ref().unwrap_or(elf);
        let supplement = || debug_file::supplement(holder, &self.roots);
        let read = || Dwarf::load(holder, supplement().as_ref(), elf.path().as_ref());
        let dwarf =
            if self.without_lines.is_some_and(|unwanted| unwanted(elf)) { None } else { guarded(read) };
        let new = DebugInfo { separate, dwarf, last_use: 0 };
        while (self.files.len() >= MAX_FILES
            || new.bytes() + self.files.values().map(DebugInfo::bytes).sum::<usize>() > MAX_BYTES)
            && let Some((&oldest, _)) = self.files.iter().min_by_key(|(_, info)| info.last_use)
        {
            self.files.remove(&oldest);
        }
        self.files.insert(elf.id, new);
    }
}

/// The DWARF reader is large and its input hostile. A fault in it should cost some lines, not the recording.
fn guarded<T>(read: impl FnOnce() -> Option<T>) -> Option<T> {
    catch_unwind(AssertUnwindSafe(read)).ok().flatten()
}

/// The symbol names the outermost function best: DWARF has glibc's internal aliases, and no scope for a static
/// C++ function. Only for Fortran's `MAIN__` and trailing underscores does DWARF know better.
fn merge(frames: Vec<Frame>, symbol: Option<&str>) -> Vec<Location> {
    let Some(outermost) = frames.len().checked_sub(1) else {
        return Vec::from_iter(
            symbol.map(|name| Location { function: demangle(name), ..Location::default() }),
        );
    };
    let locate = |(depth, frame): (usize, Frame)| {
        let symbol = symbol.filter(|&name| depth == outermost && !(frame.fortran && name == "MAIN__"));
        let mut function = symbol.or(frame.function.as_deref()).map(demangle).unwrap_or_default();
        let base = function.find('.').unwrap_or(function.len());
        let base_name = &function[..base];
        if frame.fortran && base_name.ends_with('_') && !base_name.contains("::") && base_name != "MAIN__" {
            function.remove(base - 1);
        }
        Location { function, file: frame.file, line: frame.line }
    };
    frames.into_iter().enumerate().map(locate).collect()
}
