//! Notes where a process has generated code, and has that named from the perf map that its runtime publishes.

use std::fs::File;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::SystemTime;

use rustix::fs::{Mode, OFlags};
use weft_decode::{Code, ModuleIndex};
use weft_symbols::maps::Mapping;

use super::Process;
use crate::symbolise::Request;
use crate::{clock, procfs};

/// Where a process's perf map would be.
pub struct PerfMap {
    /// Its `/tmp`, which may be a container's, and gone with it.
    folder: OwnedFd,
    /// Its pid as it knows that.
    pid: u32,
    owner: u32,
    birth: SystemTime,
}

impl PerfMap {
    fn of(process: &Process) -> Option<Self> {
        let (pid, flags) =
            (process.about.pid, OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC);
        Some(Self {
            folder: rustix::fs::open(format!("/proc/{pid}/root/tmp"), flags, Mode::empty()).ok()?,
            pid: procfs::innermost_id(pid, pid)?,
            owner: procfs::owner(pid)?,
            birth: clock::system_time_before(process.about.birth_ns),
        })
    }

    /// The file, unless it is another user's, or was left by an earlier process with that pid.
    pub fn open(&self) -> Option<File> {
        let path = format!("/proc/self/fd/{}/perf-{}.map", self.folder.as_raw_fd(), self.pid);
        let is_own = |about: std::fs::Metadata| {
            about.uid() == self.owner && about.modified().is_ok_and(|at| at >= self.birth)
        };
        weft_symbols::open_regular(path).ok().filter(|file| file.metadata().is_ok_and(is_own))
    }
}

/// A process's generated code.
pub struct Generated {
    module: ModuleIndex,
    map: Option<Arc<PerfMap>>,
    /// How many of its frames have been looked up.
    asked: usize,
}

impl Process {
    /// Takes executable memory that is no module's.
    pub(super) fn add_generated(&mut self, code: &mut Code, mapping: &Mapping) {
        let is_named = |start: &&str| mapping.path.starts_with(start);
        let is_anonymous = mapping.path.is_empty()
            || ["//anon", "[anon", "/memfd:", "/dev/zero", "/anon_hugepage"].iter().any(is_named);
        if !self.is_detailed || !is_anonymous {
            return;
        }
        if self.generated.is_none() {
            let module = code
                .add_generated([self.about.birth_ns, self.about.id.into()].map(u64::to_le_bytes).concat());
            self.generated = Some(Generated { module, map: PerfMap::of(self).map(Arc::new), asked: 0 });
        }
        let module = self.generated.as_ref().map_or(0, |it| it.module);
        self.calls.sites.space.map_generated(mapping.start, mapping.end, module);
    }

    /// The request to name its new generated frames. If it `has_ended` that is for all: Java writes its map as it exits.
    pub fn name_generated(&mut self, code: &mut Code, has_ended: bool) -> Option<Request> {
        let generated = self.generated.as_mut()?;
        let frames = match has_ended {
            true => code.remove_generated(generated.module),
            false => code.generated_frames(generated.module).get(generated.asked..)?.to_vec(),
        };
        generated.asked += frames.len();
        Some(Request::Generated(generated.map.clone().filter(|_| !frames.is_empty())?, frames))
    }
}
