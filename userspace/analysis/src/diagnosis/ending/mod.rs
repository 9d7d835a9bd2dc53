//! Says how each job ended: who died of what and where, who aborted, or who waits for whom in a hang.

mod member;
pub(crate) mod stops;

use std::collections::{BTreeMap, BTreeSet};

use weft_model::OpenOperation;
use weft_proto::*;

pub(crate) use self::member::stuck_calls;
use self::member::{Death, Member};
use super::jobs::Job;
use super::quality::{ranks_of, who, who_all};
use super::sums::Sums;
use crate::summary::{Ending, Site};
use crate::units;

/// The most groups of waiting ranks that are spelled out.
const MAX_CLAUSES: usize = 4;

/// How one job ended.
#[derive(Clone, Default)]
pub(crate) struct Fate {
    pub ending: Ending,
    /// From this time on it did not run as it should.
    pub failed_at: Option<Nanos>,
    /// The receives that its stuck ranks were left with.
    pub unsent_messages: u64,
}

impl Fate {
    fn plain(kind: &str, text: &str) -> Self {
        Self {
            ending: Ending { kind: kind.into(), text: text.into(), ..Default::default() },
            ..Default::default()
        }
    }
}

/// What endings are told from.
pub(crate) struct Ends<'a> {
    pub sums: &'a Sums,
    /// The messages and collectives that were never completed.
    pub open: &'a [OpenOperation],
    pub definitions: &'a Definitions,
    pub span: (Nanos, Nanos),
    /// The recording goes on after `span`, so a call that is open at its end means nothing.
    pub is_cut: bool,
}

impl Ends<'_> {
    /// The launched commands' worst exit status, if they have ended, and whether that one called exit.
    fn command_status(&self) -> Option<(i32, bool)> {
        let statuses =
            self.definitions.hosts.iter().filter_map(|(_, host)| Some((host.exit_status?, host.exited)));
        statuses.max_by_key(|&(status, _)| Death::weight_passed_on(status))
    }

    /// How the whole run ended, whose jobs had these `fates`.
    pub fn of_run(&self, fates: &[Fate]) -> Ending {
        let failures = fates.iter().enumerate().filter(|(_, fate)| fate.ending.is_failure());
        if let Some((index, first)) = failures.min_by_key(|(_, fate)| fate.failed_at.unwrap_or(Nanos::MAX)) {
            let job = if fates.len() > 1 { format!("Job {}: ", index + 1) } else { String::new() };
            return Ending { text: job + &first.ending.text, ..first.ending.clone() };
        }
        match (self.command_status(), fates.iter().find(|fate| fate.ending.kind == "running")) {
            (None, Some(running)) => running.ending.clone(),
            _ => self.of_script().ending,
        }
    }

    pub fn of_job(&self, job: &Job) -> Fate {
        if self.definitions.is_imported() {
            return self.of_script();
        }
        if job.is_program {
            let has_ended = job.start.saturating_add(job.run_ns) < self.span.1;
            return if has_ended {
                finished()
            } else {
                Fate::plain("running", "Its processes were still running when the recording ended.")
            };
        }
        if job.is_plain {
            return self.of_script();
        }
        let member =
            |process, threads: &[ThreadId]| Member::of(process, threads, self.sums, self.definitions);
        let members =
            Vec::from_iter(job.workers.iter().map(|worker| member(worker.process, &worker.threads)));
        let deaths = members.iter().filter_map(|member| Some((member, member.death(self.definitions)?)));
        if let Some((first, death)) = deaths.min_by_key(|(_, (_, time))| *time) {
            return self.of_death(first, death, &members);
        }
        let unknown = || members.iter().filter(|member| member.status.is_none());
        let Some(end) = unknown().map(|member| member.end).max() else { return finished() };
        // Without root, only the launched command's status is known.
        let is_running = self.command_status().is_none() && (self.is_cut || end >= self.span.1);
        match self.hang(&members, end).filter(|_| job.is_mpi || !is_running) {
            Some(hang) => hang,
            None if is_running => {
                Fate::plain("running", "The job was still running when the recording ended.")
            }
            None => finished(),
        }
    }

    /// How the launched command ended, and if it failed, the process that best explains that.
    fn of_script(&self) -> Fate {
        let definitions = self.definitions;
        if definitions.is_imported() {
            return Fate::plain(
                "running",
                "The profile covers a part of the run, and does not say how that ended.",
            );
        }
        let (status, exited) = self.command_status().unzip();
        if status == Some(0) {
            return finished();
        }
        let mut threads: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (id, thread) in
            (0..).map(ThreadId).zip(&self.sums.usage.threads).filter(|(_, it)| it.life.is_some())
        {
            threads.entry(thread.process).or_default().push(id);
        }
        let is_whole_system = definitions.is_whole_system();
        let died = definitions.processes.iter().filter(|(_, it)| it.traced && !is_whole_system).filter_map(
            |(id, it)| {
                let weight = Death::of(it.exit_status?, it.exited)?.weight();
                let member =
                    Member::of(id, threads.get(&id).map_or(&[], Vec::as_slice), self.sums, definitions);
                Some((weight, member.death(definitions)?, member)).filter(|_| weight > 0)
            },
        );
        // A script that exits with a status of its own has outlived what was killed, unless that was stuck.
        let explains = |(weight, (_, time), member): &(u8, (Death, Nanos), Member)| {
            *weight > 1
                || member.is_stuck(*time)
                || status.and_then(Death::weight_passed_on).is_none_or(|weight| weight > 0)
        };
        let first = died.filter(explains).min_by_key(|(weight, (_, time), _)| (u8::MAX - weight, *time));
        let is_running =
            |(_, process): (_, &schema::Process)| process.traced && process.exit_status.is_none();
        match (first, status.and_then(|status| Death::of(status, exited == Some(true)))) {
            (Some((_, death, member)), _) => self.of_death(&member, death, std::slice::from_ref(&member)),
            (None, Some(death)) => {
                let mut fate = Fate::plain(death.kind(), &format!("The command {}.", death.text()));
                fate.ending.status = status;
                fate
            }
            (None, None) if definitions.processes.iter().any(is_running) => {
                Fate::plain("running", "Its processes were still running when the recording ended.")
            }
            (None, None) => finished(),
        }
    }

    /// A job of `members`, of which `first` went wrong first.
    fn of_death(&self, first: &Member, (death, time): (Death, Nanos), members: &[Member]) -> Fate {
        let definitions = self.definitions;
        let is_kill = matches!(death, Death::Killed(_));
        if let Some(mut hang) = self.hang(members, time).filter(|_| is_kill) {
            hang.ending.status = first.status;
            return hang;
        }
        // A launcher kills all ranks at once, and then the first to go says nothing.
        let alike =
            members.iter().filter(|it| it.status == first.status && it.end < time + member::STUCK_NS / 10);
        let mut culprits = BTreeSet::from([first.process]);
        culprits.extend(alike.filter(|_| is_kill).map(|member| member.process));
        let (subject, deed) = match first.abort(definitions) {
            Some(_) => (who(first.process, definitions), "called MPI_Abort".into()),
            None if culprits.len() > 1 => {
                (who_all(&culprits, definitions), death.text().replacen("was", "were", 1))
            }
            None => (who(first.process, definitions), death.text()),
        };
        let (site, place) =
            if culprits.len() > 1 { Default::default() } else { self.place_of_death(first, death) };
        let is_known = !self.is_cut && first.end > 0;
        let after = units::duration(time.saturating_sub(self.span.0));
        let when = if is_known { format!(" after {after}{place}") } else { place };
        let stuck =
            Vec::from_iter(members.iter().filter(|it| is_known && it.is_stuck(time) && it.end >= time));
        let mut text = format!("{subject} {deed}{when}.");
        if !stuck.is_empty() {
            text += &format!(" Until then, {}.", self.waits(&stuck));
        }
        // A rank that fails once MPI has ended takes nothing from the others.
        let is_late =
            members.iter().all(|it| self.sums.usage.phase(it.process).ended.is_some_and(|at| at < time));
        let failed_at = stuck.iter().filter_map(|member| member.waiting_since).fold(time, Nanos::min);
        Fate {
            ending: Ending {
                kind: death.kind().into(),
                text: units::sentence_about(&text),
                ranks: ranks_of(culprits.into_iter(), definitions),
                status: first.status,
                site,
            },
            failed_at: Some(failed_at).filter(|_| is_known && !is_late),
            unsent_messages: self.unsent_messages(&stuck),
        }
    }

    /// Where `member` met its `death`, and the same as a phrase.
    fn place_of_death(&self, member: &Member, death: Death) -> (Option<Site>, String) {
        let definitions = self.definitions;
        let at =
            |site: &Option<Site>| site.as_ref().map_or(String::new(), |site| format!(" at {}", site.short()));
        let signalled = member.signal_site(definitions).filter(|_| death.weight() == 2);
        let (site, lead) = match member.call {
            _ if signalled.is_some() && self.is_cut => (signalled, String::new()),
            _ if self.is_cut => (None, String::new()),
            _ if member.abort(definitions).is_some() => (member.call_site(definitions), String::new()),
            Some((_, call)) => {
                (member.call_site(definitions), format!(", in {}", definitions.functions[call.function].name))
            }
            None if signalled.is_some() => (signalled, String::new()),
            None if matches!(death, Death::Failed(_)) => (None, String::new()),
            None => {
                let seen = member.sampled_site(definitions);
                return (
                    None,
                    seen.map_or(String::new(), |it| format!("; its last sample is in {}", it.short())),
                );
            }
        };
        let phrase =
            if lead.is_empty() && site.is_some() { format!(",{}", at(&site)) } else { lead + &at(&site) };
        (site, phrase)
    }

    /// The hang, if all of `members` that lived until `end` were stuck by then.
    fn hang(&self, members: &[Member], end: Nanos) -> Option<Fate> {
        let about = |member: &Member| &self.definitions.processes[member.process];
        let is_whole = members.iter().all(|member| about(member).world_size as usize <= members.len());
        let living = members.iter().filter(|member| member.end + member::STUCK_NS >= end);
        let living = Vec::from_iter(living);
        if self.is_cut || !is_whole || !living.iter().all(|member| member.is_stuck(end)) {
            return None;
        }
        let since = living.iter().filter_map(|member| member.waiting_since);
        let (first, last) = (since.clone().min()?, since.max()?);
        let mut text = format!("The job hung for {}: {}.", units::duration(end - last), self.waits(&living));
        let gone = members.iter().filter(|member| member.end + member::STUCK_NS < end);
        let gone = BTreeSet::from_iter(gone.map(|member| member.process));
        if !gone.is_empty() {
            text += &format!(" {} had ended.", units::sentence_about(&who_all(&gone, self.definitions)));
        }
        let ending = Ending {
            kind: "hung".into(),
            text,
            ranks: ranks_of(living.iter().map(|member| member.process), self.definitions),
            status: None,
            site: living[0].call_site(self.definitions),
        };
        Some(Fate { ending, failed_at: Some(first), unsent_messages: self.unsent_messages(&living) })
    }

    /// What the open call of `member` lacks. One that waits for requests may lack any of its thread's.
    fn awaited(&self, member: &Member) -> impl Iterator<Item = &OpenOperation> {
        member.call.into_iter().flat_map(|(thread, call)| {
            let is_for_requests =
                matches!(self.definitions.functions[call.function].role(), Role::Wait | Role::Poll);
            let own = &self.open[self.open.partition_point(|open| open.thread < thread)..];
            let own = own.iter().take_while(move |open| open.thread == thread);
            own.filter(move |open| is_for_requests || open.time >= call.from)
        })
    }

    fn unsent_messages(&self, stuck: &[&Member]) -> u64 {
        stuck.iter().flat_map(|member| self.awaited(member)).filter(|open| open.is_receive).count() as u64
    }

    /// Such as `rank 0 waits in MPI_Recv at main (ring.c:7) for rank 1`, for each group of `stuck` at one place.
    fn waits(&self, stuck: &[&Member]) -> String {
        let definitions = self.definitions;
        let mut groups: BTreeMap<_, (BTreeSet<_>, BTreeSet<_>)> = BTreeMap::new();
        for member in stuck {
            let call = member.call.map(|(_, call)| &definitions.functions[call.function].name);
            let own = definitions.processes[member.process].rank.filter(|_| stuck.len() <= MAX_CLAUSES);
            let (processes, peers) = groups.entry((own, call, member.call_site(definitions))).or_default();
            processes.insert(member.process);
            peers.extend(self.awaited(member).filter_map(|open| open.peer.known()));
        }
        let mut groups = Vec::from_iter(groups);
        groups.sort_by_key(|(_, (processes, _))| processes.len());
        let clauses = groups.iter().take(MAX_CLAUSES).map(|((_, call, site), (processes, peers))| {
            let (who, s) = (who_all(processes, definitions), if processes.len() == 1 { "s" } else { "" });
            let Some(call) = call else { return format!("every thread of {who} waits for another") };
            let at = site.as_ref().map_or(String::new(), |site| format!(" at {}", site.short()));
            let peers = (!peers.is_empty())
                .then(|| format!(" for {}", units::ranks(&Vec::from_iter(peers.iter().copied()))));
            format!("{who} wait{s} in {call}{at}{}", peers.unwrap_or_default())
        });
        let rest: usize = groups.iter().skip(MAX_CLAUSES).map(|(_, (processes, _))| processes.len()).sum();
        let rest = (rest > 0).then(|| format!("{} more wait elsewhere", units::count(rest as u64)));
        Vec::from_iter(clauses.chain(rest)).join("; ")
    }
}

fn finished() -> Fate {
    Fate::plain("finished", "The run finished.")
}
