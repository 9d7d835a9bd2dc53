//! Finds the files that hold a stripped file's debug information, where GDB looks for them.
//!
//! A candidate counts only if its build id or checksum is the expected one: lines from another build are
//! worse than none.

use std::io::Read;
use std::path::{Path, PathBuf};

use crate::source::{Source, c_str};
use crate::{Elf, open_regular};

const SYSTEM_ROOT: &str = "/usr/lib/debug";
/// The most that an embedded symbol table may unpack to.
const MAX_EMBEDDED: u64 = 128 << 20;

/// The separate debug file of `elf`.
pub(crate) fn separate(elf: &Elf, roots: &[PathBuf]) -> Option<Elf> {
    by_build_id(elf.build_id(), roots).or_else(|| by_link(elf, roots)).or_else(|| embedded(elf))
}

/// The symbol table that Fedora and RHEL keep, compressed, in their stripped files.
fn embedded(elf: &Elf) -> Option<Elf> {
    let (packed, mut bytes) = (elf.contents(elf.section(".gnu_debugdata")?)?, Vec::new());
    lzma_rust2::XzReader::new(&packed[..], false).take(MAX_EMBEDDED).read_to_end(&mut bytes).ok()?;
    Elf::new(Source::memory(bytes), elf.path()).ok()
}

/// The package into which `dwp` gathered the split units of the program at `path`.
pub(crate) fn package(path: &Path) -> Option<Elf> {
    open(&path.with_added_extension("dwp"))
}

/// The files that may hold one split unit: where the compiler wrote it, and beside the program.
pub(crate) fn split_units(written: &Path, program: &Path) -> impl Iterator<Item = Elf> {
    let beside = written.file_name().map(|name| program.with_file_name(name));
    [written.to_owned()].into_iter().chain(beside).filter_map(|path| open(&path))
}

/// The file into which `dwz` moved what `elf` shares with others of its package.
pub(crate) fn supplement(elf: &Elf, roots: &[PathBuf]) -> Option<Elf> {
    let link = elf.contents(elf.section(".gnu_debugaltlink")?)?;
    let name = c_str(&link, 0)?;
    let id = link.get(name.len() + 1..).filter(|id| !id.is_empty())?;
    let named = open(&Path::new(elf.path()).parent()?.join(name));
    named.filter(|found| found.build_id() == id).or_else(|| by_build_id(id, roots))
}

fn all_roots(roots: &[PathBuf]) -> impl Iterator<Item = &Path> {
    roots.iter().map(PathBuf::as_path).chain([Path::new(SYSTEM_ROOT)])
}

fn by_build_id(id: &[u8], roots: &[PathBuf]) -> Option<Elf> {
    let (first, rest) = id.split_first()?;
    let rest: String = rest.iter().map(|byte| format!("{byte:02x}")).collect();
    let name = format!(".build-id/{first:02x}/{rest}.debug");
    all_roots(roots).filter_map(|root| open(&root.join(&name))).find(|found| found.build_id() == id)
}

fn by_link(elf: &Elf, roots: &[PathBuf]) -> Option<Elf> {
    let link = elf.contents(elf.section(".gnu_debuglink")?)?;
    let name = c_str(&link, 0).filter(|name| !name.contains('/'))?;
    let checksum = u32::from_le_bytes(*link.last_chunk()?);
    let folder = Path::new(elf.path()).parent()?;
    let mirrors = all_roots(roots).map(|root| root.join(folder.strip_prefix("/").unwrap_or(folder)));
    let belongs = |found: &Elf| match elf.build_id() {
        [] => found.source.crc32() == Some(checksum),
        id => found.build_id() == id,
    };
    ([folder.to_owned(), folder.join(".debug")].into_iter().chain(mirrors))
        .filter_map(|folder| open(&folder.join(name)))
        // The link may name the stripped file itself.
        .find(|found| (found.has_section(".debug_info") || found.has_section(".symtab")) && belongs(found))
}

fn open(path: &Path) -> Option<Elf> {
    Elf::open(open_regular(path).ok()?, path.to_str()?).ok()
}
