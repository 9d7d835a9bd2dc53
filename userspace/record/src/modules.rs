//! Opens the files that processes have mapped, reads each once, and forgets those that nobody has any more.

use std::fs::{File, Metadata};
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

/// A file's device, inode, size and time of change.
type Version = (u64, u64, u64, i64, i64);

fn version(about: &Metadata) -> Version {
    (about.dev(), about.ino(), about.size(), about.mtime(), about.mtime_nsec())
}

#[derive(Default)]
pub struct Modules {
    files: FxHashMap<Version, Option<ModuleIndex>>,
    /// What was last found behind a mapping's device, inode and path, and in which round.
    mapped: FxHashMap<(u64, u64, String), (Version, u64)>,
    round: u64,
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
        let version = version(&file.metadata().ok()?);
        *self.files.entry(version).or_insert_with(|| read(file, path).map(|module| code.add(module)))
    }

    /// The module behind a mapping of `pid`.
    pub fn load_mapped(&mut self, code: &mut Code, pid: u32, mapping: &Mapping) -> Option<ModuleIndex> {
        if mapping.path == "[vdso]" {
            self.vdso = self.vdso.or_else(|| Elf::vdso().map(|elf| code.add(Module::new(elf, None))));
            return self.vdso;
        }
        (mapping.inode != 0).then_some(())?;
        let key = (mapping.device, mapping.inode, mapping.path.clone());
        // A job's ranks all map the same files, and a script runs the same programs. One `stat` shows that a file has not
        // been rewritten, at a tenth of the cost of opening it through /proc.
        if let Some((known, round)) = self.mapped.get_mut(&key)
            && (*round == self.round
                || std::fs::metadata(&mapping.path).is_ok_and(|it| version(&it) == *known))
            && let Some(&index) = self.files.get(known)
        {
            *round = self.round;
            return index;
        }
        let file = open_mapped(pid, mapping)?;
        self.mapped.insert(key, (version(&file.metadata().ok()?), self.round));
        self.load(code, file, &mapping.path)
    }

    /// Files may have been rewritten since the last round.
    pub fn begin_round(&mut self) {
        self.round += 1;
    }

    /// Forgets the modules that are not `used`, once there are many.
    pub fn evict(&mut self, code: &mut Code, used: impl Iterator<Item = ModuleIndex>) {
        if self.files.len() > self.used + MAX_UNUSED {
            let used: FxHashSet<_> = used.collect();
            let gone = self.files.extract_if(|_, index| index.is_none_or(|index| !used.contains(&index)));
            code.remove(&gone.filter_map(|(_, index)| index).collect());
            self.used = self.files.len();
        }
        if self.mapped.len() > self.files.len() + MAX_UNUSED {
            self.mapped.clear();
        }
    }
}
