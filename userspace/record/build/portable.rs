//! Edits the inline library so that no dynamic loader rejects it.
//!
//! A loader stops the program if a preloaded library needs a symbol, a symbol version or another library that is
//! not there. So each import becomes weak and unversioned, and the library is told which glibc has them all. With
//! any other C library it then loads, and does nothing.

use std::error::Error;

use object::elf::{self, Dyn64, Sym64};
use object::read::elf::{ElfFile64, Sym};
use object::{LittleEndian as LE, Object, ObjectSection, SymbolIndex, pod};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// The section that `userspace/inline/src/glibc.rs` reads the version from.
const VERSION_SECTION: &str = ".weft_glibc";

/// Returns the edited library, and the N of the glibc 2.N that it needs.
pub fn make(library: &[u8]) -> Result<(Vec<u8>, u32)> {
    let file = ElfFile64::<LE>::parse(library)?;
    let range = |name| -> Result<_> {
        let (start, size) =
            file.section_by_name(name).and_then(|it| it.file_range()).ok_or(format!("no {name} section"))?;
        Ok(start as usize..(start + size) as usize)
    };
    let (mut edited, minor) = (library.to_vec(), glibc_minor(&file)?);
    edited[range(VERSION_SECTION)?].copy_from_slice(&minor.to_le_bytes());

    for symbol in entries::<Sym64<LE>>(&mut edited[range(".dynsym")?])?.iter_mut().skip(1) {
        if symbol.is_undefined(LE) {
            symbol.set_st_info(elf::STB_WEAK, symbol.st_type());
        }
    }

    // musl takes glibc's libraries for names of itself, but not glibc's loader, which libc.so.6 brings in anyway.
    let names = &library[range(".dynstr")?];
    let is_dropped = |entry: &Dyn64<LE>| match entry.d_tag.get(LE) {
        elf::DT_VERNEED | elf::DT_VERNEEDNUM | elf::DT_VERSYM => true,
        elf::DT_NEEDED => names[entry.d_val.get(LE) as usize..].starts_with(b"ld-linux"),
        _ => false,
    };
    let dynamic = &mut edited[range(".dynamic")?];
    let kept: Vec<_> = entries::<Dyn64<LE>>(dynamic)?.iter().copied().filter(|it| !is_dropped(it)).collect();
    dynamic.fill(0);
    entries(dynamic)?[..kept.len()].copy_from_slice(&kept);
    Ok((edited, minor))
}

fn entries<T: pod::Pod>(section: &mut [u8]) -> Result<&mut [T]> {
    Ok(pod::slice_from_all_bytes_mut(section).map_err(|()| "a section of the wrong size")?)
}

/// The newest version among the imports that the library cannot do without.
fn glibc_minor(file: &ElfFile64<LE>) -> Result<u32> {
    let versions = file.elf_section_table().versions(LE, file.data())?.ok_or("no symbol versions")?;
    let minor = |(index, _): (SymbolIndex, _)| {
        let version = versions.version(versions.version_index(LE, index).index()).ok()??;
        str::from_utf8(version.name()).ok()?.strip_prefix("GLIBC_2.")?.split('.').next()?.parse().ok()
    };
    let needed = file.elf_dynamic_symbol_table().enumerate().filter(|(_, it)| !it.is_weak());
    Ok(needed.filter_map(minor).max().ok_or("the inline library must be built for glibc")?)
}
