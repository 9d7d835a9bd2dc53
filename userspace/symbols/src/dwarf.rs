//! A file's DWARF sections in memory, with the index that answers questions about addresses.

use std::cell::{OnceCell, RefCell};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use addr2line::gimli::{self, DwLang, DwarfPackage, EndianSlice, LittleEndian, SectionId};
use addr2line::{Context, LookupContinuation, LookupResult, SplitDwarfLoad};

use crate::cfi::Bytes;
use crate::source::MAX_READ;
use crate::{Elf, debug_file, scopes};

type Reader = Bytes<'static>;

/// Location lists, macros and type units are large and say nothing of functions or lines.
const WANTED: [SectionId; 10] = [
    SectionId::DebugAbbrev,
    SectionId::DebugAddr,
    SectionId::DebugAranges,
    SectionId::DebugInfo,
    SectionId::DebugLine,
    SectionId::DebugLineStr,
    SectionId::DebugRanges,
    SectionId::DebugRngLists,
    SectionId::DebugStr,
    SectionId::DebugStrOffsets,
];

/// One function, inlined or not, at an address.
pub(crate) struct Frame {
    /// Mangled where the compiler recorded that.
    pub function: Option<String>,
    pub fortran: bool,
    pub file: String,
    pub line: u32,
}

/// The bytes of the sections that have been read.
#[derive(Default)]
struct Sections(RefCell<Vec<Vec<u8>>>);

impl Sections {
    /// The section `id` of `elf`, which a file of split units names differently. A package's index needs them all.
    fn load(&self, elf: &Elf, id: SectionId, split: bool) -> gimli::Result<Reader> {
        let name = if split { id.dwo_name() } else { WANTED.contains(&id).then(|| id.name()) };
        let bytes = name.and_then(|name| elf.contents(elf.section(name)?)).unwrap_or_default();
        if (self.bytes() + bytes.len()) as u64 > MAX_READ {
            return Err(gimli::Error::UnsupportedOffset);
        }
        // SAFETY: the buffer is kept unchanged until `Dwarf` is dropped, after all that borrows from it. Moving a
        // `Vec` does not move its buffer, and no borrow leaves `Dwarf`.
        let view = unsafe { std::slice::from_raw_parts::<'static>(bytes.as_ptr(), bytes.len()) };
        self.0.borrow_mut().push(bytes);
        Ok(EndianSlice::new(view, LittleEndian))
    }

    fn bytes(&self) -> usize {
        self.0.borrow().iter().map(Vec::len).sum()
    }
}

pub(crate) struct Dwarf {
    /// These two borrow from `sections`, and are declared first so that they are dropped first.
    context: Context<Reader>,
    package: OnceCell<Option<DwarfPackage<Reader>>>,
    sections: Sections,
    program: PathBuf,
}

impl Dwarf {
    /// Reads from `elf` the debug information of the file at `program`.
    pub fn load(elf: &Elf, supplement: Option<&Elf>, program: &Path) -> Option<Self> {
        elf.section(".debug_info")?;
        let sections = Sections::default();
        let mut dwarf = gimli::Dwarf::load(|id| sections.load(elf, id, false)).ok()?;
        if let Some(supplement) = supplement {
            dwarf.load_sup(|id| sections.load(supplement, id, false)).ok()?;
        }
        let context = Context::from_dwarf(dwarf).ok()?;
        Some(Self { context, package: OnceCell::new(), sections, program: program.into() })
    }

    /// An estimate: the index grows with use to about the size of the sections.
    pub fn bytes(&self) -> usize {
        2 * self.sections.bytes()
    }

    /// Finishes a lookup, reading the units that `-gsplit-dwarf` left outside the program.
    fn finish<L: LookupContinuation<Buf = Reader>>(&self, mut lookup: LookupResult<L>) -> L::Output {
        loop {
            match lookup {
                LookupResult::Output(output) => return output,
                LookupResult::Load { load, continuation } => {
                    let unit = self.packaged_unit(&load).or_else(|| self.loose_unit(&load));
                    lookup = continuation.resume(unit.map(Arc::new));
                }
            }
        }
    }

    fn packaged_unit(&self, wanted: &SplitDwarfLoad<Reader>) -> Option<gimli::Dwarf<Reader>> {
        let package = self.package.get_or_init(|| {
            let file = debug_file::package(&self.program)?;
            DwarfPackage::load(|id| self.sections.load(&file, id, true), Reader::new(&[], LittleEndian)).ok()
        });
        package.as_ref()?.find_cu(wanted.dwo_id, &wanted.parent).ok()?
    }

    fn loose_unit(&self, wanted: &SplitDwarfLoad<Reader>) -> Option<gimli::Dwarf<Reader>> {
        let path = |bytes: Reader| PathBuf::from(&*bytes.to_string_lossy());
        let written = wanted.comp_dir.map(path).unwrap_or_default().join(path(wanted.path?));
        debug_file::split_units(&written, &self.program).find_map(|file| {
            let mut dwarf = gimli::Dwarf::load(|id| self.sections.load(&file, id, true)).ok()?;
            dwarf.make_dwo(&wanted.parent);
            // A later build writes to the same name.
            let id = dwarf.unit(dwarf.units().next().ok()??).ok()?.dwo_id;
            (id == Some(wanted.dwo_id)).then_some(dwarf)
        })
    }

    /// The first line that the table gives for `address`. Of several, [`Self::frames`] has the last.
    pub fn first_line(&self, address: u64) -> Option<u32> {
        let unit = self.finish(self.context.find_dwarf_and_unit(address))?;
        let mut rows = unit.line_program.clone()?.rows();
        while let Some((_, row)) = rows.next_row().ok()? {
            if row.address() == address && row.is_stmt() && !row.end_sequence() {
                return row.line()?.get().try_into().ok();
            }
        }
        None
    }

    /// Innermost first.
    pub fn frames(&self, address: u64) -> Vec<Frame> {
        let mut found = Vec::new();
        let Ok(mut frames) = self.finish(self.context.find_frames(address)) else { return found };
        while let Ok(Some(frame)) = frames.next() {
            let (function, location) = (frame.function.as_ref(), frame.location.as_ref());
            let name = function.and_then(|it| it.raw_name().ok()).map(String::from);
            // GCC gives no mangled name to a lambda or another local class's operator.
            let qualified = name.as_deref().filter(|name| name.starts_with("operator")).and_then(|name| {
                let unit = self.finish(self.context.find_dwarf_and_unit(address))?;
                Some(scopes::around(unit, frame.dw_die_offset?)? + name)
            });
            found.push(Frame {
                function: qualified.or(name),
                fortran: function.and_then(|it| it.language).is_some_and(is_fortran),
                file: location.and_then(|it| it.file).unwrap_or_default().to_owned(),
                line: location.and_then(|it| it.line).unwrap_or_default(),
            });
        }
        found
    }
}

fn is_fortran(language: DwLang) -> bool {
    language.static_string().is_some_and(|name| name.contains("Fortran"))
}
