//! A file's `.eh_frame`: which function holds an address, and how to get from there to the caller.

use addr2line::gimli::{
    self, BaseAddresses, CfaRule, CieOrFde, EhFrame, EhFrameHdr, EhFrameOffset, Encoding, EndianSlice,
    LittleEndian, RegisterRule, UnwindContext, UnwindSection,
};
use object::LittleEndian as LE;

use crate::{Elf, arch};

pub(crate) type Bytes<'a> = EndianSlice<'a, LittleEndian>;
type Entry<'a> = gimli::FrameDescriptionEntry<Bytes<'a>>;

/// The start of the function that holds `address`, by the unwind table, which stripping leaves in place.
pub fn function_start(elf: &Elf, address: u64) -> Option<u64> {
    Some(elf.cfi()?.entry(address)?.initial_address())
}

/// How to leave the frame at one instruction.
pub(crate) struct Rule {
    pub cfa: CfaRule<usize>,
    pub registers: Vec<(usize, RegisterRule<usize>)>,
    pub encoding: Encoding,
    /// The caller was interrupted by a signal, so its address is no return address.
    pub signal: bool,
}

enum Index {
    /// The linker's search table, `.eh_frame_hdr`.
    Linked(Vec<u8>),
    /// Sorted function starts with their entries' offsets. Static programs often lack the linker's.
    Built(Vec<(u64, usize)>),
}

pub(crate) struct Cfi {
    frames: Vec<u8>,
    bases: BaseAddresses,
    index: Index,
}

impl Cfi {
    pub fn load(elf: &Elf) -> Option<Self> {
        Self::with_linked_index(elf).or_else(|| Self::with_built_index(elf))
    }

    fn with_linked_index(elf: &Elf) -> Option<Self> {
        let segment = elf.segments.iter().find(|segment| segment.kind == object::elf::PT_GNU_EH_FRAME)?;
        let bytes = elf.source.read(segment.offset, segment.size)?;
        let bases = BaseAddresses::default().set_eh_frame_hdr(segment.address);
        let header = EhFrameHdr::new(&bytes, LittleEndian).parse(&bases, 8).ok()?;
        // gimli multiplies the number of rows unchecked, so take only the four-byte count that linkers write.
        header.table().filter(|_| bytes[2] == gimli::DW_EH_PE_udata4.0)?;
        let address = header.eh_frame_ptr().direct().ok()?;
        let holder = elf.segment_at(address)?;
        let rest = holder.size - (address - holder.address);
        let size = elf.section(".eh_frame").map_or(rest, |section| section.sh_size.get(LE));
        let frames = elf.source.read(elf.file_offset(address)?, size)?;
        Some(Self { frames, bases: bases.set_eh_frame(address), index: Index::Linked(bytes) })
    }

    fn with_built_index(elf: &Elf) -> Option<Self> {
        let section = elf.section(".eh_frame")?;
        let frames = elf.contents(section)?;
        let bases = BaseAddresses::default().set_eh_frame(section.sh_addr.get(LE));
        let mut starts = Vec::new();
        let section = section_of(&frames);
        let mut entries = section.entries(&bases);
        while let Ok(Some(entry)) = entries.next() {
            if let CieOrFde::Fde(partial) = entry
                && let Ok(entry) = partial.parse(EhFrame::cie_from_offset)
            {
                starts.push((entry.initial_address(), entry.offset()));
            }
        }
        starts.sort_unstable();
        Some(Self { frames, bases, index: Index::Built(starts) })
    }

    pub fn section(&self) -> EhFrame<Bytes<'_>> {
        section_of(&self.frames)
    }

    /// The addresses of the function that holds `address`.
    pub fn function(&self, address: u64) -> Option<std::ops::Range<u64>> {
        let entry = self.entry(address)?;
        Some(entry.initial_address()..entry.initial_address().checked_add(entry.len())?)
    }

    fn entry(&self, address: u64) -> Option<Entry<'_>> {
        let offset = match &self.index {
            Index::Linked(bytes) => {
                let header = EhFrameHdr::new(bytes, LittleEndian).parse(&self.bases, 8).ok()?;
                let table = header.table()?;
                table.pointer_to_offset(table.lookup(address, &self.bases).ok()?).ok()?
            }
            Index::Built(starts) => {
                let after = starts.partition_point(|&(start, _)| start <= address);
                EhFrameOffset(starts[after.checked_sub(1)?].1)
            }
        };
        let entry = self.section().fde_from_offset(&self.bases, offset, EhFrame::cie_from_offset).ok()?;
        entry.contains(address).then_some(entry)
    }

    pub fn rule(&self, address: u64, context: &mut UnwindContext<usize>) -> Option<Rule> {
        let entry = self.entry(address)?;
        let row = entry.unwind_info_for_address(&self.section(), &self.bases, context, address).ok()?;
        let registers = row.registers().map(|(register, rule)| (usize::from(register.0), rule.clone()));
        Some(Rule {
            cfa: row.cfa().clone(),
            registers: registers.filter(|&(register, _)| register < arch::REGISTERS).collect(),
            encoding: entry.cie().encoding(),
            signal: entry.is_signal_trampoline(),
        })
    }
}

fn section_of(bytes: &[u8]) -> EhFrame<Bytes<'_>> {
    let mut section = EhFrame::new(bytes, LittleEndian);
    section.set_address_size(8);
    section.set_vendor(arch::VENDOR);
    section
}
