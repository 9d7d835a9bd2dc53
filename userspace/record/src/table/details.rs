//! Whose settings, stacks and files' paths may be read, besides those of the processes that have a traced runtime.

use weft_wire::layout::MAX_DETAILED_NAMES;

use crate::{Error, Options, Target, procfs};

/// The kernel keeps this much of a program's name.
const NAME_BYTES: usize = 15;

#[derive(Default)]
pub struct Details {
    is_everyone: bool,
    /// Each with its birth, since a pid can be used again.
    processes: Vec<(u32, u64)>,
    names: Vec<Vec<u8>>,
}

impl Details {
    pub fn of(options: &Options) -> Result<Self, Error> {
        let is_everyone = !matches!(options.target, Target::All) || options.all_stacks;
        let mut details = Self { is_everyone, ..Self::default() };
        for given in &options.details {
            if let Ok(pid) = given.parse() {
                let stat = procfs::Stat::read(pid, pid).ok_or(Error::NoProcess(pid))?;
                details.processes.push((pid, stat.birth_ticks));
            } else {
                let name = given.rsplit('/').next().unwrap_or_default();
                details
                    .names
                    .extend(Some(Vec::from_iter(name.bytes().take(NAME_BYTES))).filter(|it| !it.is_empty()));
            }
        }
        if details.names.len() > MAX_DETAILED_NAMES {
            let cause = format!("it takes at most {MAX_DETAILED_NAMES} names, so give the others' pids");
            return Err(Error::system("follow --detail")(std::io::Error::other(cause)));
        }
        Ok(details)
    }

    /// The names as the BPF programs compare them.
    pub fn kernel_names(&self) -> [[u8; 16]; MAX_DETAILED_NAMES] {
        let mut names = [[0; 16]; MAX_DETAILED_NAMES];
        names.iter_mut().zip(&self.names).for_each(|(room, name)| room[..name.len()].copy_from_slice(name));
        names
    }

    pub fn is_everyone(&self) -> bool {
        self.is_everyone
    }

    /// Whether the user has named the process `pid`, or its program.
    pub fn names(&self, pid: u32, program: &str) -> bool {
        let is_it = |&(given, birth): &(u32, u64)| {
            given == pid && procfs::Stat::read(pid, pid).is_some_and(|stat| stat.birth_ticks == birth)
        };
        self.names.iter().any(|name| *name == program.as_bytes()) || self.processes.iter().any(is_it)
    }
}
