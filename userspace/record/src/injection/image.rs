//! Reads the executables and libraries in another process's memory. Nothing there is trusted.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use super::arch;

const DT_NEEDED: u64 = 1;
const DT_PLTRELSZ: u64 = 2;
const DT_STRTAB: u64 = 5;
const DT_SYMTAB: u64 = 6;
const DT_RELA: u64 = 7;
const DT_RELASZ: u64 = 8;
const DT_SONAME: u64 = 14;
const DT_JMPREL: u64 = 23;
const DT_RELACOUNT: u64 = 0x6fff_fff9;
const SYMBOL_BYTES: u64 = 24;
const RELOCATION_BYTES: u64 = 24;
const MAX_TABLE_BYTES: u64 = 16 << 20;
const MAX_DYNAMIC_BYTES: u64 = 64 << 10;

/// A process's memory. After an exec it is empty, so nothing can reach the wrong program.
pub struct Memory(File);

impl Memory {
    pub fn open(pid: u32) -> io::Result<Self> {
        File::options().read(true).write(true).open(format!("/proc/{pid}/mem")).map(Self)
    }

    pub fn words(&self, address: u64, count: usize) -> io::Result<Vec<u64>> {
        let mut words = vec![[0; 8]; count];
        self.0.read_exact_at(words.as_flattened_mut(), address)?;
        Ok(words.into_iter().map(u64::from_ne_bytes).collect())
    }

    pub fn word(&self, address: u64) -> io::Result<u64> {
        Ok(self.words(address, 1)?[0])
    }

    /// The start of the C string at `address`.
    pub fn text(&self, address: u64) -> String {
        let mut bytes = [0; 256];
        let length = self.0.read_at(&mut bytes, address).unwrap_or(0);
        String::from_utf8_lossy(bytes[..length].split(|&byte| byte == 0).next().unwrap_or_default()).into()
    }

    /// Writes as a debugger does: a read-only page becomes the process's own copy.
    pub fn write(&self, address: u64, bytes: &[u8]) -> io::Result<()> {
        self.0.write_all_at(bytes, address)
    }
}

/// A loaded executable or library.
pub struct Image<'a> {
    memory: &'a Memory,
    bias: u64,
    /// The flags and addresses of each segment.
    segments: Vec<(u32, Range<u64>)>,
    dynamic: Vec<[u64; 2]>,
    /// What to add to the addresses in `dynamic`. The loader relocates them only where it can write.
    dynamic_bias: u64,
}

impl<'a> Image<'a> {
    /// Reads the image whose ELF header is at `header`.
    pub fn read(memory: &'a Memory, header: u64, bias: u64) -> Option<Self> {
        let words = memory.words(header, 8).ok()?;
        let headers = memory.words(header.wrapping_add(words[4]), usize::from(words[7] as u16) * 7).ok()?;
        let mut image = Self { memory, bias, segments: Vec::new(), dynamic: Vec::new(), dynamic_bias: 0 };
        for &[kind, _, address, _, _, size, _] in headers.as_chunks().0 {
            let (start, flags) = (bias.wrapping_add(address), (kind >> 32) as u32);
            match kind as u32 {
                libc::PT_LOAD => image.segments.push((flags, start..start.checked_add(size)?)),
                libc::PT_DYNAMIC => {
                    let entries = memory.words(start, size.min(MAX_DYNAMIC_BYTES) as usize / 8).ok()?;
                    image.dynamic =
                        entries.as_chunks().0.iter().copied().take_while(|it| it[0] != 0).collect();
                    image.dynamic_bias = if flags & libc::PF_W == 0 { bias } else { 0 };
                }
                _ => {}
            }
        }
        Some(image)
    }

    fn values(&self, tag: u64) -> impl Iterator<Item = u64> {
        self.dynamic.iter().filter(move |entry| entry[0] == tag).map(|entry| entry[1])
    }

    fn address(&self, tag: u64, offset: u64) -> Option<u64> {
        Some(self.values(tag).next()?.wrapping_add(self.dynamic_bias).wrapping_add(offset))
    }

    fn string(&self, offset: u64) -> Option<String> {
        Some(self.memory.text(self.address(DT_STRTAB, offset)?))
    }

    pub fn soname(&self) -> Option<String> {
        self.string(self.values(DT_SONAME).next()?)
    }

    pub fn needed(&self) -> Vec<String> {
        self.values(DT_NEEDED).filter_map(|offset| self.string(offset)).collect()
    }

    /// The longest run of unused bytes between the end of a segment that has `flag` and the end of its page.
    pub fn slack(&self, flag: u32) -> Option<Range<u64>> {
        let tail = |end: u64| {
            Some(
                end.checked_next_multiple_of(16)?
                    ..end.checked_next_multiple_of(rustix::param::page_size() as u64)?,
            )
        };
        let is_free = |tail: &Range<u64>| {
            self.segments.iter().all(|(_, span)| span.end <= tail.start || span.start >= tail.end)
        };
        let ends = self.segments.iter().filter(|(flags, _)| flags & flag != 0).map(|(_, span)| span.end);
        ends.filter_map(tail).filter(is_free).max_by_key(|tail| tail.end - tail.start)
    }

    /// The places and values of the words in its writable segments, up to a limit for each.
    pub fn data(&self) -> impl Iterator<Item = (u64, u64)> {
        let writable = self.segments.iter().filter(|(flags, _)| flags & libc::PF_W != 0);
        writable.flat_map(|(_, span)| {
            let (start, bytes) = (span.start & !7, (span.end - span.start).min(MAX_TABLE_BYTES));
            (start..).step_by(8).zip(self.memory.words(start, bytes as usize / 8).unwrap_or_default())
        })
    }

    /// The slots through which it calls the functions that are `wanted`.
    pub fn slots(&self, wanted: impl Fn(&str) -> bool) -> Vec<u64> {
        let table = |tag, size_tag, skipped: u64| {
            let skipped = skipped.checked_mul(RELOCATION_BYTES)?;
            let size = self.values(size_tag).next()?.checked_sub(skipped)?.min(MAX_TABLE_BYTES);
            self.memory.words(self.address(tag, skipped)?, size as usize / 8).ok()
        };
        let relative = self.values(DT_RELACOUNT).next().unwrap_or(0);
        let tables = [table(DT_JMPREL, DT_PLTRELSZ, 0), table(DT_RELA, DT_RELASZ, relative)];
        let slot = |&[offset, info, _]: &[u64; 3]| {
            let place = self.bias.wrapping_add(offset);
            (arch::is_call_slot(info as u32) && place.is_multiple_of(8)).then_some(())?;
            let symbol = self.memory.word(self.address(DT_SYMTAB, (info >> 32) * SYMBOL_BYTES)?).ok()?;
            wanted(&self.string((symbol as u32).into())?).then_some(place)
        };
        tables.iter().flatten().flat_map(|table| table.as_chunks().0).filter_map(slot).collect()
    }
}
