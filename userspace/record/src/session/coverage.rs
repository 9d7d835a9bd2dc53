//! Finds and names the processes of a job whose calls the recording lacks.

use std::time::Duration;

use weft_decode::Progress;
use weft_proto::Nanos;
use weft_wire::handshake::{self, Settings};

use super::Session;
use crate::{Target, arrivals, clock, procfs};

/// How long a command's descendants get to end after it.
const LINGER: Nanos = 500_000_000;

impl Session {
    /// Reads from `/proc` what perf events would have told: new processes, and the code that they have loaded.
    pub(super) fn poll_processes(&mut self) {
        let Self { recording, table, sources, .. } = self;
        let mut pids = table.pids();
        while let Some(pid) = pids.pop() {
            if sources.kernel.is_none() {
                // A copy of a process that reports will report too, once it makes a call.
                let reports = table.get_mut(pid).is_some_and(|process| process.has_reported);
                let is_copy = |&child: &u32| reports && procfs::program(child) == procfs::program(pid);
                for child in procfs::children(pid).into_iter().filter(|child| !is_copy(child)) {
                    pids.extend(table.adopt_unannounced(recording, child, self.last_round).then_some(child));
                }
                table.read_name(pid);
            }
            if table.get_mut(pid).is_some_and(|process| process.is_detailed || !process.was_running) {
                table.read_mappings(recording, pid);
            }
        }
    }

    /// Records on for a moment if the command has left processes behind, and names those that still run then.
    pub(super) fn note_survivors(&mut self) {
        let Target::Launch(launched) = &self.options.target else { return };
        if self.options.door.as_ref().is_some_and(|door| door.is_stopped()) {
            return;
        }
        if !self.sources.sees_processes() {
            // An orphan is no descendant any more, but it has the job's variable.
            let is_ours = |&pid: &u32| {
                let value = procfs::environment(pid).remove(handshake::VARIABLE).unwrap_or_default();
                Settings::decode(&value).is_some_and(|(_, socket)| launched.socket.as_os_str() == socket)
            };
            for pid in procfs::pids().into_iter().filter(|&pid| arrivals::may_record(pid)).filter(is_ours) {
                self.table.adopt_unannounced(&mut self.recording, pid, self.last_round);
            }
        }
        let deadline = clock::now() + LINGER;
        while !self.table.processes.is_empty() && clock::now() < deadline {
            let fill = self.round(Progress::Closed);
            self.sweep();
            if !self.table.processes.is_empty() {
                self.steer(fill);
                std::thread::sleep(Duration::from_millis(2));
            }
        }
        let reason = "it outlived the command, and so the recording; have the command wait for it";
        self.table.all_mut().for_each(|it| it.note_missing_calls(&mut self.recording.out, 0, reason.into()));
    }
}
