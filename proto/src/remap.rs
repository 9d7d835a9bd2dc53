//! Gives each file's ids a meaning across files. What two hosts share, such as a function, a code address
//! or a communicator, gets one id.

use rustc_hash::FxHashMap;

use crate::definitions::{Definitions, Table};
use crate::id_map::{IdMap, SparseIdMap};
use crate::schema::DefinitionSet;

/// How far back an omission is looked for when its end arrives.
const RECENT_OMISSIONS: usize = 64;

fn set_row<I, T>(table: &mut Table<I, T>, id: u32, row: T) {
    if id != 0 {
        table.rows[id as usize] = row;
    }
}

/// One file's ids.
#[derive(Clone, Debug, Default)]
pub(crate) struct Remap {
    pub hosts: IdMap,
    pub processes: SparseIdMap,
    pub threads: SparseIdMap,
    pub functions: IdMap,
    pub modules: IdMap,
    pub frames: IdMap,
    pub stacks: IdMap,
    pub names: IdMap,
    pub communicators: SparseIdMap,
    pub queues: SparseIdMap,
    pub fits: IdMap,
}

/// The shared definitions seen so far, by content.
#[derive(Default)]
pub(crate) struct Interner {
    functions: FxHashMap<(i32, String), u32>,
    modules: FxHashMap<Vec<u8>, u32>,
    frames: FxHashMap<(u32, u64), u32>,
    stacks: FxHashMap<(u32, u32), u32>,
    names: FxHashMap<String, u32>,
    pub communicators: FxHashMap<u64, u32>,
}

impl Remap {
    /// Leaves every id as the file has it.
    pub fn identity() -> Self {
        Self {
            hosts: IdMap::identity(),
            processes: IdMap::identity(),
            threads: IdMap::identity(),
            functions: IdMap::identity(),
            modules: IdMap::identity(),
            frames: IdMap::identity(),
            stacks: IdMap::identity(),
            names: IdMap::identity(),
            communicators: IdMap::identity(),
            queues: IdMap::identity(),
            fits: IdMap::identity(),
        }
    }

    /// Adds `set` to `all`.
    pub fn absorb(&mut self, set: DefinitionSet, all: &mut Definitions, known: &mut Interner) {
        for mut host in set.hosts {
            host.id = self.hosts.own(host.id, &mut all.hosts);
            set_row(&mut all.hosts, host.id, host);
        }
        self.absorb_code(set.modules, set.frames, set.stacks, all, known);
        for mut instruction in set.instructions {
            instruction.id = self.frames.get(instruction.id);
            all.instructions.extend((instruction.id != 0).then_some((instruction.id.into(), instruction)));
        }
        all.sources.extend(set.sources.into_iter().map(|source| (source.path.clone(), source)));
        for mut function in set.functions {
            let key = (function.api, function.name.clone());
            function.id = self.functions.shared(function.id, &mut all.functions, &mut known.functions, key);
            set_row(&mut all.functions, function.id, function);
        }
        for mut name in set.names {
            name.id = self.names.shared(name.id, &mut all.names, &mut known.names, name.text.clone());
            set_row(&mut all.names, name.id, name);
        }
        for mut comm in set.communicators {
            comm.id = self.communicators.shared(
                comm.id,
                &mut all.communicators,
                &mut known.communicators,
                comm.key,
            );
            set_row(&mut all.communicators, comm.id, comm);
        }
        for mut process in set.processes {
            process.id = self.processes.own(process.id, &mut all.processes);
            process.host = self.hosts.get(process.host);
            process.parent = self.processes.get(process.parent);
            process.signal_stack = self.stacks.get(process.signal_stack);
            process.modules.iter_mut().for_each(|module| *module = self.modules.get(*module));
            set_row(&mut all.processes, process.id, process);
        }
        for mut thread in set.threads {
            thread.id = self.threads.own(thread.id, &mut all.threads);
            thread.process = self.processes.get(thread.process);
            set_row(&mut all.threads, thread.id, thread);
        }
        for mut queue in set.queues {
            queue.id = self.queues.own(queue.id, &mut all.queues);
            queue.process = self.processes.get(queue.process);
            set_row(&mut all.queues, queue.id, queue);
        }
        for mut fit in set.fits {
            fit.id = self.fits.own(fit.id, &mut all.fits);
            fit.host = self.hosts.get(fit.host);
            set_row(&mut all.fits, fit.id, fit);
        }
        for mut clock in set.wall_clocks {
            clock.host = self.hosts.get(clock.host);
            all.wall_clocks.push(clock);
        }
        for mut thinning in set.thinnings {
            thinning.host = self.hosts.get(thinning.host);
            thinning.process = self.processes.get(thinning.process);
            thinning.functions.iter_mut().for_each(|function| *function = self.functions.get(*function));
            all.thinnings.push(thinning);
        }
        for mut notice in set.notices {
            notice.process = self.processes.get(notice.process);
            all.notices.push(notice);
        }
        for mut unrecorded in set.unrecorded {
            unrecorded.process = self.processes.get(unrecorded.process);
            all.unrecorded.push(unrecorded);
        }
        for mut omission in set.omissions {
            omission.host = self.hosts.get(omission.host);
            let same = |it: &&mut crate::schema::Omission| {
                (it.host, it.from_ns, &it.name) == (omission.host, omission.from_ns, &omission.name)
            };
            match all.omissions.iter_mut().rev().take(RECENT_OMISSIONS).find(same) {
                Some(earlier) => *earlier = omission,
                None => all.omissions.push(omission),
            }
        }
    }

    fn absorb_code(
        &mut self,
        modules: Vec<crate::schema::Module>,
        frames: Vec<crate::schema::Frame>,
        stacks: Vec<crate::schema::Stack>,
        all: &mut Definitions,
        known: &mut Interner,
    ) {
        for mut module in modules {
            // Python wheels bundle one build under several names, and each copy is a runtime of its own.
            let name = if module.build_id.is_empty() { module.path.as_str() } else { module.file_name() };
            let key = [module.build_id.as_slice(), name.as_bytes()].concat();
            module.id = self.modules.shared(module.id, &mut all.modules, &mut known.modules, key);
            set_row(&mut all.modules, module.id, module);
        }
        for mut frame in frames {
            frame.module = self.modules.get(frame.module);
            let key = (frame.module, frame.address);
            frame.id = self.frames.shared(frame.id, &mut all.frames, &mut known.frames, key);
            // A file that was cut before its symbols must not erase another's.
            if !frame.locations.is_empty() || all.frames.rows[frame.id as usize].locations.is_empty() {
                set_row(&mut all.frames, frame.id, frame);
            }
        }
        for mut stack in stacks {
            (stack.parent, stack.frame) = (self.stacks.get(stack.parent), self.frames.get(stack.frame));
            let key = (stack.parent, stack.frame);
            stack.id = self.stacks.shared(stack.id, &mut all.stacks, &mut known.stacks, key);
            // A parent is older than its child, which rules out cycles.
            if stack.parent < stack.id {
                set_row(&mut all.stacks, stack.id, stack);
            }
        }
    }
}
