//! Whose settings, stacks and files' paths may be read, besides those of the processes that have a traced runtime.

use weft_proto::PROGRAM_NAME_BYTES;
use weft_wire::layout::MAX_DETAILED_NAMES;

use crate::{Error, Options, Target, procfs};

#[derive(Default)]
pub struct Details {
    is_everyone: bool,
    /// Each with its birth, since a pid can be used again.
    processes: Vec<(u32, u64)>,
    /// Each with whether a process has had it.
    names: Vec<(Vec<u8>, bool)>,
}

impl Details {
    pub fn of(options: &Options) -> Result<Self, Error> {
        let is_everyone = !matches!(options.target, Target::All) || options.all_stacks;
        let mut details = Self { is_everyone, ..Self::default() };
        for given in &options.details {
            if let Ok(id) = given.parse() {
                let pid = procfs::status(id, id, "Tgid").and_then(|it| it.parse().ok()).unwrap_or(id);
                let stat = procfs::Stat::read(pid, pid).ok_or(Error::NoProcess(pid))?;
                details.processes.push((pid, stat.birth_ticks));
            } else {
                let name = given.rsplit('/').next().unwrap_or_default();
                let name = Vec::from_iter(name.bytes().take(PROGRAM_NAME_BYTES));
                details.names.extend((!name.is_empty()).then_some((name, false)));
            }
        }
        if details.names.len() > MAX_DETAILED_NAMES {
            let cause = format!("it takes at most {MAX_DETAILED_NAMES} names, so give the others' pids");
            return Err(Error::system("follow --detail")(std::io::Error::other(cause)));
        }
        Ok(details)
    }

    /// Whether stacks may be read from more than the processes that load a traced runtime.
    pub fn names_any(&self) -> bool {
        self.is_everyone || !self.processes.is_empty() || !self.names.is_empty()
    }

    /// The names as the BPF programs compare them.
    pub fn kernel_names(&self) -> [[u8; 16]; MAX_DETAILED_NAMES] {
        let mut names = [[0; 16]; MAX_DETAILED_NAMES];
        names
            .iter_mut()
            .zip(&self.names)
            .for_each(|(room, (name, _))| room[..name.len()].copy_from_slice(name));
        names
    }

    pub fn is_everyone(&self) -> bool {
        self.is_everyone
    }

    /// Whether the user has named the process `pid`.
    pub fn names_process(&self, pid: u32) -> bool {
        self.processes.iter().any(|&(given, birth)| {
            given == pid && procfs::Stat::read(pid, pid).is_some_and(|stat| stat.birth_ticks == birth)
        })
    }

    /// Whether the user has named `program`, which a process runs.
    pub fn meet_program(&mut self, program: &str) -> bool {
        let found = self.names.iter_mut().filter(|(name, _)| *name == program.as_bytes());
        found.map(|(_, is_met)| *is_met = true).count() > 0
    }

    /// What to tell the user of the names that no process has had.
    pub fn unmet(&self) -> impl Iterator<Item = String> {
        self.names.iter().filter(|(_, is_met)| !is_met).map(|(name, _)| {
            let name = String::from_utf8_lossy(name);
            format!("No process was named {name}, so --detail {name} added nothing. `ps -e -o comm` lists the names.")
        })
    }
}
