//! One ELF file. Opening it reads the program headers and no more.

use std::fmt;
use std::fs::File;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use object::elf::{self, CompressionHeader64, FileHeader64, ProgramHeader64, SectionHeader64};
use object::read::elf::NoteIterator;
use object::{CompressedData, CompressionFormat, LittleEndian as LE, pod};

use crate::cfi::Cfi;
use crate::source::{MAX_READ, Source, c_str};
use crate::table::{self, Symbol, Table};
use crate::{Error, arch, demangle, maps};

type Header = FileHeader64<LE>;
pub(crate) type Section = SectionHeader64<LE>;

/// Code is read in windows of two blocks, so any request of up to one block lies within a window.
const BLOCK: u64 = 16 << 10;
/// Linkers write a dozen or so. Lookups scan them, so a file must not be able to bring thousands.
const MAX_SEGMENTS: u16 = 256;

type Window = OnceLock<Option<Vec<u8>>>;

pub(crate) struct Segment {
    pub kind: elf::ProgramType,
    pub executable: bool,
    pub address: u64,
    pub offset: u64,
    /// Of the part that is in the file.
    pub size: u64,
    align: u64,
    windows: OnceLock<Vec<Window>>,
    whole: Window,
}

impl Segment {
    fn new(header: &ProgramHeader64<LE>) -> Option<Self> {
        let (address, offset) = (header.p_vaddr.get(LE), header.p_offset.get(LE));
        let size = header.p_filesz.get(LE);
        address.max(offset).checked_add(size)?;
        Some(Self {
            kind: header.p_type.get(LE),
            executable: header.p_flags.get(LE).0 & elf::PF_X.0 != 0,
            address,
            offset,
            size,
            align: header.p_align.get(LE),
            windows: OnceLock::new(),
            whole: OnceLock::new(),
        })
    }
}

#[derive(Default)]
struct Sections {
    headers: Vec<Section>,
    names: Vec<u8>,
}

/// A program or shared library. Addresses are the file's own, before any load bias.
///
/// Parts that are damaged, or that changed since the file was opened, read as absent.
pub struct Elf {
    /// Unique in this process, so that caches need not keep the file alive.
    pub(crate) id: u64,
    pub(crate) source: Source,
    path: String,
    header: Header,
    pub(crate) segments: Vec<Segment>,
    sections: OnceLock<Sections>,
    build_id: OnceLock<Vec<u8>>,
    dynsym: OnceLock<Table>,
    symtab: OnceLock<Table>,
    gnu_hash: OnceLock<Option<Vec<u8>>>,
    cfi: OnceLock<Option<Cfi>>,
}

impl Elf {
    /// Reads `file`, which the traced process knows as `path`, and closes it. See [`crate::open_regular`].
    pub fn open(file: File, path: &str) -> Result<Self, Error> {
        Self::new(Source::file(file)?, path)
    }

    /// This process's vDSO, which every 64-bit process on the machine shares.
    pub fn vdso() -> Option<Self> {
        let own = maps::parse(&String::from_utf8_lossy(&std::fs::read("/proc/self/maps").ok()?));
        let mapping = own.into_iter().find(|mapping| mapping.path == "[vdso]")?;
        let len = (mapping.end - mapping.start) as usize;
        // SAFETY: the kernel keeps the vDSO mapped, readable and unchanged for the life of the process.
        let bytes = unsafe { std::slice::from_raw_parts(mapping.start as *const u8, len) }.to_vec();
        Self::new(Source::memory(bytes), &mapping.path).ok()
    }

    pub(crate) fn new(source: Source, path: &str) -> Result<Self, Error> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let bytes = source.read(0, size_of::<Header>() as u64).ok_or(Error::NotElf)?;
        if !bytes.starts_with(b"\x7fELF") {
            return Err(Error::NotElf);
        }
        let header = *pod::from_bytes::<Header>(&bytes).map_err(|()| Error::NotElf)?.0;
        // The two bytes after the magic number mean 64-bit and little-endian.
        if bytes[4..6] != [2, 1] || header.e_machine.get(LE) != arch::MACHINE {
            return Err(Error::Foreign);
        }
        let count = header.e_phnum.get(LE).min(MAX_SEGMENTS);
        let programs = read_array(&source, header.e_phoff.get(LE), count.into()).ok_or(Error::Damaged)?;
        Ok(Self {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            source,
            path: path.to_owned(),
            header,
            segments: programs.iter().filter_map(Segment::new).collect(),
            sections: OnceLock::new(),
            build_id: OnceLock::new(),
            dynsym: OnceLock::new(),
            symtab: OnceLock::new(),
            gnu_hash: OnceLock::new(),
            cfi: OnceLock::new(),
        })
    }

    /// The path as the traced process sees it.
    pub fn path(&self) -> &str {
        &self.path
    }

    /// When the file was last written.
    pub fn modified(&self) -> Option<std::time::SystemTime> {
        self.source.modified
    }

    /// The GNU build id; empty if there is none.
    pub fn build_id(&self) -> &[u8] {
        self.build_id.get_or_init(|| {
            let in_section = || {
                let section = self.section(".note.gnu.build-id")?;
                self.build_id_in(section.sh_offset.get(LE), section.sh_size.get(LE), 4)
            };
            (self.segments.iter().filter(|segment| segment.kind == elf::PT_NOTE))
                .find_map(|notes| self.build_id_in(notes.offset, notes.size, notes.align))
                .or_else(in_section)
                .unwrap_or_default()
        })
    }

    fn build_id_in(&self, offset: u64, size: u64, align: u64) -> Option<Vec<u8>> {
        let bytes = self.source.read(offset, size.min(BLOCK))?;
        let mut notes = NoteIterator::<Header>::new(LE, align, &bytes).ok()?;
        while let Some(note) = notes.next().ok()? {
            if note.name() == elf::ELF_NOTE_GNU && note.n_type(LE) == elf::NT_GNU_BUILD_ID {
                return Some(note.desc().to_vec());
            }
        }
        None
    }

    /// Whether the dynamic loader handles this file: it names an interpreter, or it is a library.
    pub fn is_dynamic(&self) -> bool {
        self.has_interpreter() || !self.is_executable()
    }

    /// Whether it is a program. A library that can also be run, as glibc can, counts as one.
    pub fn is_executable(&self) -> bool {
        self.header.e_type.get(LE) == elf::ET_EXEC || self.has_interpreter() || self.is_marked_as_program()
    }

    fn has_interpreter(&self) -> bool {
        self.segments.iter().any(|segment| segment.kind == elf::PT_INTERP)
    }

    /// Only `DF_1_PIE` tells a static position-independent program from a library.
    fn is_marked_as_program(&self) -> bool {
        const DT_FLAGS_1: u64 = 0x6fff_fffb;
        const DF_1_PIE: u64 = 0x0800_0000;
        let dynamic = self.segments.iter().find(|segment| segment.kind == elf::PT_DYNAMIC);
        let bytes =
            dynamic.and_then(|it| self.source.read(it.offset, it.size.min(BLOCK))).unwrap_or_default();
        bytes.as_chunks::<8>().0.chunks_exact(2).any(|entry| {
            u64::from_le_bytes(entry[0]) == DT_FLAGS_1 && u64::from_le_bytes(entry[1]) & DF_1_PIE != 0
        })
    }

    /// The address of the first instruction that runs.
    pub fn entry(&self) -> u64 {
        self.header.e_entry.get(LE)
    }

    /// Whether there is a section of this name, such as `.gopclntab`.
    pub fn has_section(&self, name: &str) -> bool {
        self.section(name).is_some()
    }

    /// The symbols that the file defines: those of `.dynsym`, then those of `.symtab`.
    pub fn symbols(&self) -> impl Iterator<Item = Symbol<'_>> {
        self.dynamic_symbols().chain(std::iter::once(()).flat_map(|()| self.symtab().defined(false)))
    }

    /// The symbols of `.dynsym` alone, which is far smaller than `.symtab`.
    pub fn dynamic_symbols(&self) -> impl Iterator<Item = Symbol<'_>> {
        self.dynsym().defined(true)
    }

    /// Whether `.dynsym` defines `name`. The usual answer, no, comes from the hash table alone.
    pub fn exports(&self, name: &str) -> bool {
        let hashes = self.gnu_hash.get_or_init(|| self.contents(self.section(".gnu.hash")?));
        hashes.as_ref().is_none_or(|hashes| table::may_define(hashes, name).unwrap_or(false))
            && self.dynamic_symbols().any(|symbol| symbol.name == name)
    }

    /// The names that the file expects another one to define.
    pub fn imports(&self) -> impl Iterator<Item = &str> {
        self.dynsym().undefined()
    }

    /// The functions that a user means by `name`, one per address: the symbol itself, or the name in the source
    /// with or without its namespace, class, module and parameters. Clones that the compiler made count; the
    /// pieces that it split off a function do not, since they are not calls of it.
    pub fn symbols_named(&self, name: &str) -> Vec<Symbol<'_>> {
        let query = demangle::Query::new(name);
        let mut found: Vec<_> = self.symbols().filter(|it| it.function && query.matches(it.name)).collect();
        found.sort_by_key(|symbol| symbol.address);
        found.dedup_by_key(|symbol| symbol.address);
        found
    }

    /// Where `address` lies in the file, which is what a uprobe needs.
    pub fn file_offset(&self, address: u64) -> Option<u64> {
        self.segment_at(address).map(|segment| segment.offset + (address - segment.address))
    }

    /// The inverse of [`Self::file_offset`].
    pub fn address_at(&self, file_offset: u64) -> Option<u64> {
        let segment = self.loads().find(|it| (it.offset..it.offset + it.size).contains(&file_offset))?;
        Some(segment.address + (file_offset - segment.offset))
    }

    /// Whether `address` lies in a segment that can be executed.
    pub fn is_code(&self, address: u64) -> bool {
        self.segment_at(address).is_some_and(|segment| segment.executable)
    }

    /// The `len` bytes at `address`, or fewer where their segment ends.
    pub fn code(&self, address: u64, len: usize) -> Option<&[u8]> {
        let segment = self.segment_at(address).filter(|segment| segment.size <= 4 * MAX_READ)?;
        let start = address - segment.address;
        let len = (len as u64).min(segment.size - start);
        let (window, base, size) = if len <= BLOCK {
            let count = segment.size.div_ceil(BLOCK);
            let windows = segment.windows.get_or_init(|| (0..count).map(|_| Window::new()).collect());
            let base = start - start % BLOCK;
            (&windows[(start / BLOCK) as usize], base, (2 * BLOCK).min(segment.size - base))
        } else {
            (&segment.whole, 0, segment.size)
        };
        let bytes = window.get_or_init(|| self.source.read(segment.offset + base, size)).as_ref()?;
        bytes.get((start - base) as usize..)?.get(..len as usize)
    }

    pub(crate) fn loads(&self) -> impl Iterator<Item = &Segment> {
        self.segments.iter().filter(|segment| segment.kind == elf::PT_LOAD)
    }

    pub(crate) fn segment_at(&self, address: u64) -> Option<&Segment> {
        self.loads().find(|segment| (segment.address..segment.address + segment.size).contains(&address))
    }

    pub(crate) fn cfi(&self) -> Option<&Cfi> {
        self.cfi.get_or_init(|| Cfi::load(self)).as_ref()
    }

    pub(crate) fn dynsym(&self) -> &Table {
        self.dynsym.get_or_init(|| self.table(elf::SHT_DYNSYM).unwrap_or_default())
    }

    pub(crate) fn symtab(&self) -> &Table {
        self.symtab.get_or_init(|| self.table(elf::SHT_SYMTAB).unwrap_or_default())
    }

    fn table(&self, kind: elf::SectionType) -> Option<Table> {
        let headers = &self.sections().headers;
        let entries = headers.iter().find(|section| section.sh_type.get(LE) == kind)?;
        let names = headers.get(entries.sh_link.get(LE) as usize)?;
        Some(Table::new(self.contents(entries)?, self.contents(names)?))
    }

    fn sections(&self) -> &Sections {
        let read = || {
            let offset = Some(self.header.e_shoff.get(LE)).filter(|&offset| offset != 0)?;
            // Counts that do not fit the file header are kept in the first section header.
            let first = *read_array::<Section>(&self.source, offset, 1)?.first()?;
            let count = match self.header.e_shnum.get(LE) {
                0 => first.sh_size.get(LE).min(1 << 20),
                count => count.into(),
            };
            let names = match self.header.e_shstrndx.get(LE) {
                elf::SHN_XINDEX => first.sh_link.get(LE) as usize,
                index => index.0.into(),
            };
            let headers = read_array::<Section>(&self.source, offset, count)?;
            let names = headers.get(names).and_then(|names| self.contents(names)).unwrap_or_default();
            Some(Sections { headers, names })
        };
        self.sections.get_or_init(|| read().unwrap_or_default())
    }

    pub(crate) fn section(&self, name: &str) -> Option<&Section> {
        let Sections { headers, names } = self.sections();
        headers.iter().find(|section| c_str(names, section.sh_name.get(LE) as usize) == Some(name))
    }

    /// A section's bytes, decompressed. They are not kept.
    pub(crate) fn contents(&self, section: &Section) -> Option<Vec<u8>> {
        if section.sh_type.get(LE) == elf::SHT_NOBITS {
            return None;
        }
        let bytes = self.source.read(section.sh_offset.get(LE), section.sh_size.get(LE))?;
        if section.sh_flags.get(LE).0 & elf::SHF_COMPRESSED.0 == 0 {
            return Some(bytes);
        }
        let (header, data) = pod::from_bytes::<CompressionHeader64<LE>>(&bytes).ok()?;
        let format = match header.ch_type.get(LE) {
            elf::ELFCOMPRESS_ZLIB => CompressionFormat::Zlib,
            elf::ELFCOMPRESS_ZSTD => CompressionFormat::Zstandard,
            _ => return None,
        };
        let uncompressed_size = Some(header.ch_size.get(LE)).filter(|&size| size <= MAX_READ)?;
        Some(CompressedData { format, data, uncompressed_size }.decompress().ok()?.into_owned())
    }
}

impl fmt::Debug for Elf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Elf").field(&self.path).finish()
    }
}

fn read_array<T: pod::Pod>(source: &Source, offset: u64, count: u64) -> Option<Vec<T>> {
    if count == 0 {
        return Some(Vec::new());
    }
    let bytes = source.read(offset, count.checked_mul(size_of::<T>() as u64)?)?;
    Some(pod::slice_from_all_bytes(&bytes).ok()?.to_vec())
}
