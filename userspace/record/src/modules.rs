//! Opens the files that processes have mapped, reads each once, and forgets those that nobody has any more.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustc_hash::{FxHashMap, FxHashSet};
use weft_decode::{Code, Module, ModuleIndex};
use weft_symbols::Elf;
use weft_symbols::maps::{self, Mapping};

use crate::procfs;

/// Unused modules are kept up to this many: a script runs the same programs again and again.
const MAX_UNUSED: usize = 256;

/// The executable mappings of `pid`.
pub fn code_mappings(pid: u32) -> Vec<Mapping> {
    maps::parse(&procfs::maps(pid)).into_iter().filter(|mapping| mapping.executable).collect()
}

#[derive(Default)]
pub struct Modules {
    /// By device, inode, size and time of change.
    files: FxHashMap<(u64, u64, u64, i64, i64), Option<ModuleIndex>>,
    /// What this round has found behind a mapping's device, inode and path. A job's ranks all map the same files.
    in_round: FxHashMap<(u64, u64, String), ModuleIndex>,
    vdso: Option<ModuleIndex>,
    /// How many were in use at the last count.
    used: usize,
}

/// Reads the file at `location`, which its process knows as `path`.
pub fn open(location: &Path, path: &str) -> Option<Module> {
    read(weft_symbols::open_regular(location).ok()?, path)
}

fn read(file: File, path: &str) -> Option<Module> {
    Some(Module::new(Elf::open(file.try_clone().ok()?, path).ok()?, Some(file)))
}

/// Opens the very file that `pid` has mapped, even if it was replaced or lies in another mount namespace.
pub fn open_mapped(pid: u32, mapping: &Mapping) -> Option<File> {
    let by_mapping = format!("/proc/{pid}/map_files/{:x}-{:x}", mapping.start, mapping.end);
    // The process may have gone, or changed the mapping. Overlay file systems show another device, so only
    // the inode is compared.
    let places = [
        by_mapping,
        format!("/proc/{pid}/root{}", mapping.path),
        mapping.path.clone(),
        format!("/proc/{pid}/exe"),
    ];
    let open = |place: String| weft_symbols::open_regular(Path::new(&place)).ok();
    places.into_iter().filter_map(open).find(|file| file.metadata().is_ok_and(|it| it.ino() == mapping.inode))
}

impl Modules {
    /// The module in `file`.
    pub fn load(&mut self, code: &mut Code, file: File, path: &str) -> Option<ModuleIndex> {
        let about = file.metadata().ok()?;
        let key = (about.dev(), about.ino(), about.size(), about.mtime(), about.mtime_nsec());
        *self.files.entry(key).or_insert_with(|| read(file, path).map(|module| code.add(module)))
    }

    /// The module behind a mapping of `pid`.
    pub fn load_mapped(&mut self, code: &mut Code, pid: u32, mapping: &Mapping) -> Option<ModuleIndex> {
        if mapping.path == "[vdso]" {
            self.vdso = self.vdso.or_else(|| Elf::vdso().map(|elf| code.add(Module::new(elf, None))));
            return self.vdso;
        }
        (mapping.inode != 0).then_some(())?;
        let key = (mapping.device, mapping.inode, mapping.path.clone());
        if let Some(&index) = self.in_round.get(&key) {
            return Some(index);
        }
        let index = self.load(code, open_mapped(pid, mapping)?, &mapping.path)?;
        self.in_round.insert(key, index);
        Some(index)
    }

    /// Files may have been rewritten since the last round.
    pub fn begin_round(&mut self) {
        self.in_round.clear();
    }

    /// Forgets the modules that are not `used`, once there are many.
    pub fn evict(&mut self, code: &mut Code, used: impl Iterator<Item = ModuleIndex>) {
        if self.files.len() > self.used + MAX_UNUSED {
            let used: FxHashSet<_> = used.collect();
            let gone = self.files.extract_if(|_, index| index.is_none_or(|index| !used.contains(&index)));
            code.remove(&gone.filter_map(|(_, index)| index).collect());
            self.used = self.files.len();
            self.in_round.clear();
        }
    }
}
