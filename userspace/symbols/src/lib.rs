//! ELF files, memory maps, unwinding and source lines.
//!
//! The files belong to the traced program's user while the recorder may be root, and the recorder shares its
//! CPUs with the job. So nothing here trusts a file, and nothing is read until it is asked for.

mod arch;
mod cfi;
mod debug_file;
mod demangle;
mod dwarf;
mod elf;
pub mod instructions;
pub mod maps;
pub mod perf_map;
mod scopes;
mod source;
mod space;
mod symbolizer;
mod table;
mod unwind;

pub use cfi::function_start;
pub use demangle::demangle;
pub use elf::Elf;
pub use source::open_regular;
pub use space::AddressSpace;
pub use symbolizer::{Location, Symbolizer};
pub use table::Symbol;
pub use unwind::{Registers, UnwindCache};

/// Why a file cannot be used as a program or library.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The system refused to describe or read it.
    #[error("cannot read the file: {0}")]
    Io(#[from] std::io::Error),
    /// It is a device, a pipe or a folder.
    #[error("not a regular file")]
    NotRegular,
    /// It does not start like an ELF file.
    #[error("not an ELF file")]
    NotElf,
    /// It is 32-bit, big-endian or for another processor.
    #[error("the ELF file is for another kind of machine")]
    Foreign,
    /// Its program headers lie outside it.
    #[error("the ELF file is damaged or cut short")]
    Damaged,
}
