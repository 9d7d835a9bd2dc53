//! Which file is mapped where in one process.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::Elf;

#[derive(Clone, Debug)]
struct Region {
    end: u64,
    offset: u64,
    module: u32,
    elf: Arc<Elf>,
}

/// The executable mappings of a process. Clone it at a fork, and start a new one at an exec.
#[derive(Clone, Debug, Default)]
pub struct AddressSpace {
    regions: BTreeMap<u64, Region>,
    /// The starts and ends of executable memory that is no file's, and the caller's name for all of it.
    generated: (BTreeMap<u64, u64>, u32),
}

impl AddressSpace {
    /// Records that `start..end` shows `elf` from `file_offset` on, replacing what it overlaps.
    /// `module` is the caller's own name for the file.
    pub fn map(&mut self, start: u64, end: u64, file_offset: u64, module: u32, elf: Arc<Elf>) {
        if start < end {
            self.unmap(start, end);
            self.regions.insert(start, Region { end, offset: file_offset, module, elf });
        }
    }

    /// Records that `start..end` holds code that the process has generated, all of which the caller calls `module`.
    pub fn map_generated(&mut self, mut start: u64, mut end: u64, module: u32) {
        let ranges = &mut self.generated.0;
        while let Some((&from, &to)) = ranges.range(..=end).next_back().filter(|(_, to)| **to >= start) {
            ranges.remove(&from);
            (start, end) = (start.min(from), end.max(to));
        }
        ranges.insert(start, end);
        self.generated.1 = module;
    }

    /// As [`Self::locate`], or else the module of generated code with `address` itself.
    pub fn locate_code(&self, address: u64) -> Option<(u32, u64)> {
        let generated = || self.generated.0.range(..=address).next_back().filter(|(_, end)| address < **end);
        self.locate(address).or_else(|| generated().map(|_| (self.generated.1, address)))
    }

    /// Forgets `start..end`, keeping the parts of mappings on either side.
    pub fn unmap(&mut self, start: u64, end: u64) {
        while start < end
            && let Some((&from, last)) = self.regions.range_mut(..end).next_back()
            && last.end > start
        {
            let above = (last.end > end)
                .then(|| Region { offset: last.offset.wrapping_add(end - from), ..last.clone() });
            if from < start {
                last.end = start;
            } else {
                self.regions.remove(&from);
            }
            self.regions.extend(above.map(|region| (end, region)));
        }
    }

    /// The module that holds `address`, and the address in that file's own terms.
    pub fn locate(&self, address: u64) -> Option<(u32, u64)> {
        self.find(address).map(|(module, _, address)| (module, address))
    }

    /// What to add, wrapping, to an address in the module's file to get the one in the process.
    pub fn bias(&self, module: u32) -> Option<u64> {
        let mut regions = self.regions.iter().filter(|(_, region)| region.module == module);
        regions.find_map(|(&start, region)| {
            let end_offset = region.offset.saturating_add(region.end - start);
            let mut code = region.elf.loads().filter(|segment| segment.executable);
            let segment = code.find(|it| it.offset < end_offset && region.offset < it.offset + it.size)?;
            Some(start.wrapping_sub(region.offset).wrapping_add(segment.offset).wrapping_sub(segment.address))
        })
    }

    pub(crate) fn find(&self, address: u64) -> Option<(u32, &Elf, u64)> {
        let (start, region) =
            self.regions.range(..=address).next_back().filter(|(_, it)| address < it.end)?;
        let own = region.elf.address_at(region.offset.checked_add(address - start)?)?;
        Some((region.module, &region.elf, own))
    }
}
