//! Names the files that the kernel's records know by a key, and writes what system calls do with them.

use std::path::{Path, PathBuf};

use rustc_hash::{FxHashMap, FxHashSet};
use weft_decode::Output;
use weft_proto::{Access, Kind, NameId, ProcessId};
use weft_symbols::maps;
use weft_wire::layout::{self, FILE_FLAGS};
use weft_wire::raw::{self, Record};

use super::Thread;
use crate::procfs;

/// Past this many paths, further files share one name.
const MAX_PATHS: usize = 1 << 16;
/// Several times as many keys as the kernel remembers having announced.
const KEYS: usize = 1 << 15;

struct File {
    path: String,
    /// None until an event names it.
    name: NameId,
}

#[derive(Default)]
pub struct Files {
    /// Those that were used lately, and those before them.
    by_key: [FxHashMap<u64, File>; 2],
    /// The names that the trace has.
    named: FxHashSet<NameId>,
}

impl Files {
    fn insert(&mut self, key: u64, file: File) {
        if self.by_key[0].len() >= KEYS {
            self.by_key[1] = std::mem::take(&mut self.by_key[0]);
        }
        self.by_key[0].insert(key, file);
    }

    /// Takes a `FILE_PATH` record.
    pub fn learn(&mut self, record: &Record) {
        let (bytes, length) = (raw::as_bytes(record.rest(2)), record.word(1));
        let names = String::from_utf8_lossy(&bytes[..bytes.len().min(length as u32 as usize)]);
        let root = if length & layout::PATH_IS_WHOLE != 0 { "/" } else { "…/" };
        let path = root.to_owned() + &Vec::from_iter(names.split_terminator('\0').rev()).join("/");
        self.insert(record.word(0), File { path, name: NameId::NONE });
    }

    fn find(&mut self, key: u64) -> Option<&mut File> {
        let key = key & !FILE_FLAGS;
        if let Some(file) = self.by_key[1].remove(&key) {
            self.insert(key, file);
        }
        self.by_key[0].get_mut(&key)
    }

    fn name_path(&mut self, out: &mut Output, path: &str) -> NameId {
        if self.named.len() < MAX_PATHS {
            let name = out.name(path);
            self.named.insert(name);
            return name;
        }
        out.known_name(path).unwrap_or_else(|| {
            let text =
                format!("Past {MAX_PATHS} paths, further files are counted together as [other files].");
            out.notice(ProcessId::NONE, text);
            out.name("[other files]")
        })
    }

    /// The path of the file `key`, or none if that was not read.
    pub fn name(&mut self, out: &mut Output, key: u64) -> NameId {
        let path = match self.find(key) {
            None => return NameId::NONE,
            Some(file) if file.name.is_some() => return file.name,
            Some(file) => file.path.clone(),
        };
        let name = self.name_path(out, &path);
        self.find(key).into_iter().for_each(|file| file.name = name);
        name
    }

    /// The path of the file `inode` that the process `pid` has mapped.
    pub fn name_mapped(&mut self, out: &mut Output, pid: u32, inode: u64) -> NameId {
        let mappings = maps::parse(&procfs::maps(pid));
        mappings.iter().find(|it| it.inode == inode).map_or(NameId::NONE, |it| self.name_path(out, &it.path))
    }

    /// The path of `name`, as it is looked up from the folder `key`.
    fn name_in(&mut self, out: &mut Output, key: u64, name: &str) -> NameId {
        let Some(folder) = self.find(key).filter(|_| !name.is_empty()) else { return self.name(out, key) };
        let path = PathBuf::from_iter(Path::new(&folder.path).join(name).components());
        self.name_path(out, &path.to_string_lossy())
    }

    /// Takes the `SYSCALL_EXIT` record of a call by `thread` that has used a file. Another process may have made
    /// that file's path known, so the caller says whether this one's are to be named.
    pub fn accessed(&mut self, out: &mut Output, thread: &mut Thread, record: &Record, is_detailed: bool) {
        let (first, second) = (record.word(2), record.word(3));
        let write = |key: u64| match key & layout::FILE_IS_SYNCHRONOUS {
            0 => (Access::Write, key),
            _ => (Access::SynchronousWrite, key),
        };
        let none = (Access::Read, 0);
        let uses = match record.head.extra {
            layout::CALL_READ => [(Access::Read, first), none],
            layout::CALL_WRITE => [write(first), none],
            layout::CALL_COPY => [write(second), (Access::Read, first)],
            layout::CALL_SENDFILE => [write(first), (Access::Read, second)],
            layout::CALL_SYNC => [(Access::Sync, first), none],
            layout::CALL_OPEN | layout::CALL_OPEN_AT => [(Access::Open, first), none],
            _ => [(Access::Metadata, first), none],
        };
        let moves_data = record.head.extra <= layout::CALL_SENDFILE;
        let bytes = if moves_data { (record.word(0) as i64).max(0) as u64 } else { 0 };
        let [stack, _] = thread.sites.stacks(record.word(1));
        for (access, key) in uses.into_iter().filter(|(_, key)| *key != 0) {
            let file =
                if is_detailed { self.name_in(out, key, &raw::text(record.rest(4))) } else { NameId::NONE };
            thread.emit(out, record.time, Kind::Accessed { access, file, stack, bytes });
        }
    }
}
