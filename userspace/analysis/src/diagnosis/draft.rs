//! Makes a report of the sums and the delays, all but what takes a replay.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use weft_model::Unmatched;
use weft_proto::*;

use super::actions::{self, Proposal, SHORTEST_RUN_NS};
use super::activity::ratio;
use super::computation::lines;
use super::delays::Delays;
use super::efficiency::efficiency;
use super::ending::{Ends, Fate};
use super::evidence::Evidence;
use super::findings::{Found, Rules, Symptom};
use super::jobs::{Job, Jobs};
use super::naming::Namer;
use super::quality::ranks_of;
use super::rows::Tables;
use super::sums::Sums;
use super::system::machine;
use super::work::Work;
use crate::summary::{CallRow, Finding, JobRow, Quality, RangeRow, Report};
use crate::units;

/// Each finding costs a replay, and nobody acts on more than these at once.
const MAX_FINDINGS: usize = 20;

/// What a report is made from.
pub(crate) struct Sources<'a> {
    pub sums: &'a Sums,
    pub delays: &'a Delays,
    pub work: &'a Work,
    pub unmatched: &'a Unmatched,
    pub definitions: &'a Definitions,
    pub span: (Nanos, Nanos),
    pub trace: Option<&'a Trace>,
}

pub(crate) struct Draft {
    pub report: Report,
    pub jobs: Jobs,
    /// For each job, the time from which it did not run as it should, if that is a fair part of it.
    pub failures: Vec<Option<Nanos>>,
    /// For each finding.
    pub symptoms: Vec<Symptom>,
    pub proposals: Vec<Proposal>,
}

impl Sources<'_> {
    pub fn jobs(&self) -> Jobs {
        Jobs::of(&self.sums.usage, self.span, self.definitions)
    }

    pub fn evidence<'a>(&'a self, jobs: &'a Jobs, index: usize) -> Evidence<'a> {
        let Self { sums, delays, work, definitions, .. } = *self;
        Evidence { sums, delays, work, definitions, jobs, index }
    }

    pub fn ends(&self) -> Ends<'_> {
        let Self { sums, definitions, span, .. } = *self;
        let is_cut = self.trace.is_some_and(|trace| span.1 < trace.whole_span().1);
        Ends { sums, open: &self.unmatched.open, definitions, span, is_cut }
    }

    fn quality(&self, unmatched_messages: u64) -> Quality {
        let mut quality = Quality {
            lost_events: self.sums.lost_events,
            unmatched_messages,
            unmatched_collectives: self.unmatched.collectives,
            unexplained_waits: self.sums.unexplained_waits,
            ..Default::default()
        };
        quality.assess(self.span, self.definitions);
        quality.assess_overhead(&self.sums.usage, self.definitions);
        quality.notes.extend(self.sums.folded.notes());
        self.trace.into_iter().for_each(|trace| quality.assess_files(trace));
        quality
    }

    fn job_row(&self, job: &Job, fate: &Fate) -> JobRow {
        let definitions = self.definitions;
        let processes = || job.workers.iter().map(|worker| worker.process);
        let busiest = job.workers.iter().max_by_key(|worker| worker.split.useful_ns);
        let name =
            busiest.map(|worker| definitions.processes[worker.process].name.clone()).unwrap_or_default();
        JobRow {
            name: if job.is_rest { "the smaller jobs".into() } else { name },
            pids: processes().map(|id| definitions.processes[id].pid).collect(),
            ranks: ranks_of(processes(), definitions),
            threads: job.threads(),
            start_ns: job.start.saturating_sub(self.span.0),
            analysed_ns: job.run_ns,
            efficiency: efficiency(&self.sums.usage, job, definitions),
            ending: fate.ending.clone(),
        }
    }

    /// The report without its waits, findings and actions.
    fn tables(&self, jobs: &Jobs, fates: &[Fate], namer: &mut Namer) -> Report {
        let Self { sums, definitions, span, .. } = *self;
        let selects = |process| self.trace.is_none_or(|trace| trace.selects(process));
        let is_whole = self.trace.is_some_and(|trace| span == trace.whole_span());
        let tables = Tables::new(sums, jobs, definitions, span, is_whole);
        let ((messages, unmatched), (functions, call_tree)) =
            (tables.messages(selects), sums.profile.tables(&sums.counters, &mut namer.paths, jobs));
        let [lines, loops] = lines::tables(&sums.profile, definitions);
        let rows = Vec::from_iter(jobs.all.iter().zip(fates).map(|(job, fate)| self.job_row(job, fate)));
        let (ranges, calls): (Vec<_>, _) =
            tables.calls().into_iter().partition(|row| row.api == Api::Range.name());
        let range = |CallRow { name, pid, host, rank, count, total_ns, .. }| RangeRow {
            name,
            pid,
            host,
            rank,
            count,
            total_ns,
        };
        let mut report = Report {
            schema: 1,
            duration_ns: span.1 - span.0,
            analysed_ns: jobs.analysed_ns,
            command: definitions
                .hosts
                .iter()
                .next()
                .map(|(_, host)| host.command.clone())
                .unwrap_or_default(),
            ending: self.ends().of_run(fates),
            quality: self.quality(unmatched + fates.iter().map(|fate| fate.unsent_messages).sum::<u64>()),
            efficiency: rows[jobs.largest].efficiency.clone(),
            jobs: rows.into_iter().filter(|row| !row.pids.is_empty()).collect(),
            processes: tables.processes(selects),
            calls,
            ranges: ranges.into_iter().map(range).collect(),
            messages,
            message_sizes: tables.message_sizes(),
            regions: tables.regions(),
            device_commands: tables.commands(),
            devices: tables.devices(&self.delays.idling),
            collectives: tables.collectives(&self.delays.device_collectives.settled()),
            functions,
            lines,
            loops,
            page_faults: sums.counters.page_faults(&mut namer.paths),
            counters: sums.counters.totals(definitions),
            call_tree,
            off_cpu_tree: sums.profile.off_cpu_tree(&mut namer.paths),
            threads: machine::threads(sums, &tables, definitions),
            files: sums.files.by_file(&tables, definitions),
            file_calls: sums.files.by_path(definitions),
            noise: sums.noise.rows(
                |process| jobs.of_process(process).is_some_and(|job| !jobs.all[job].is_plain),
                definitions,
            ),
            ..Default::default()
        };
        if definitions.is_whole_system() && self.trace.is_none_or(Trace::selects_all_processes) {
            report.quality.assess_machine(report.machine.insert(machine::machine(
                sums,
                span.1 - span.0,
                is_whole,
                definitions,
            )));
        }
        report.quality.note_counted(&report.calls);
        report.quality.note_collectives(&report.collectives);
        report.quality.note_unnamed_code(&report.functions);
        if report.ending.kind == "crashed" {
            report.quality.complete = false;
            report.quality.notes.push("A process crashed, so the trace does not hold a whole run.".into());
        }
        let lacks_commands = definitions.omissions.iter().any(|it| it.api().drives_devices())
            || jobs.parallel_workers().any(|worker| worker.hidden_ns > 0);
        if !report.devices.is_empty() && !lacks_commands {
            let shares =
                report.devices.iter().map(|device| ratio(device.busy_ns, report.analysed_ns).min(1.0));
            report.efficiency.device = Some(shares.sum::<f64>() / report.devices.len() as f64);
        }
        report
    }

    /// A job that failed gets no findings or actions, since its sums hold the time after that.
    pub fn draft(&self, rules: &Rules, namer: &mut Namer) -> Draft {
        let (jobs, ends) = (self.jobs(), self.ends());
        let fates = Vec::from_iter(jobs.all.iter().map(|job| ends.of_job(job)));
        let mut report = self.tables(&jobs, &fates, namer);
        let failure = |(job, fate): (&Job, &Fate)| {
            fate.failed_at.filter(|&time| time.saturating_sub(job.start) < job.run_ns - job.run_ns / 50)
        };
        let failures = Vec::from_iter(jobs.all.iter().zip(&fates).map(failure));
        let (mut found, mut proposals) = (Vec::new(), Vec::new());
        for (index, failure) in failures.iter().enumerate() {
            let evidence = self.evidence(&jobs, index);
            let properties = evidence.measure(&mut report, rules, namer);
            if failure.is_some() {
                report
                    .jobs
                    .iter_mut()
                    .skip(index)
                    .take(1)
                    .for_each(|job| job.efficiency = Default::default());
                report.efficiency =
                    if index == jobs.largest { Default::default() } else { report.efficiency };
                continue;
            }
            found.extend(evidence.judge(&properties, &report, rules));
            for mut proposal in
                evidence.propose(&properties, namer).into_iter().filter(|it| evidence.may_matter(it))
            {
                proposal.action.job = index as u32;
                proposals.push(proposal);
            }
        }
        found.sort_by_key(|found| Reverse(found.finding.cost_ns));
        // A finding with no cost of its own is a warning, which must not be crowded out.
        let is_kept =
            |(index, it): &(u32, Found)| (*index as usize) < MAX_FINDINGS || it.finding.cost_ns == 0;
        let mut symptoms = Vec::new();
        for (_, found) in (0..).zip(found).filter(is_kept) {
            let (finding, symptom, proposal) = found.explained(namer);
            let evidence = self.evidence(&jobs, finding.job as usize);
            for mut proposal in proposal.into_iter().filter(|it| evidence.may_matter(it)) {
                (proposal.action.job, proposal.action.findings) = (finding.job, vec![symptoms.len() as u32]);
                proposals.push(proposal);
            }
            report.findings.push(finding);
            symptoms.push(symptom);
        }
        if let Some(machine) = &mut report.machine {
            machine.groups = machine::groups(self.sums, &jobs, &report.findings, self.definitions);
        }
        if report.analysed_ns < SHORTEST_RUN_NS && !report.ending.is_failure() && !report.jobs.is_empty() {
            let least = units::duration(SHORTEST_RUN_NS);
            report.quality.notes.push(format!("The run is too short to judge: actions need {least} of it."));
        }
        Draft { report, jobs, failures, symptoms, proposals }
    }
}

impl Draft {
    /// The report with its actions. `gains` has the replayed gain of each proposal that has one.
    pub fn finish(self, gains: impl IntoIterator<Item = Option<Nanos>>) -> Report {
        let Self { mut report, jobs, symptoms, proposals, .. } = self;
        let proposals = proposals.into_iter().zip(gains).collect();
        report.actions = actions::rank(proposals, &symptoms, |job| jobs.all[job as usize].run_ns);
        for action in &report.actions {
            let built_in = action.findings.iter().filter(|&&index| !symptoms[index as usize].has_own_advice);
            built_in.for_each(|&index| report.findings[index as usize].advice = action.text.clone());
        }
        let lacks_path =
            |it: &&Finding| jobs.all[it.job as usize].is_anonymous && it.call.is_some() && it.path.is_empty();
        if let Some(finding) = report.findings.iter().find(lacks_path).filter(|_| report.machine.is_some()) {
            let name = &report.jobs[finding.job as usize].name;
            report.quality.notes.push(format!(
                "--all reads no stacks or paths of {name}. Record with --detail NAME or --pid for those."
            ));
        }
        drop_quiet_programs(&mut report, &jobs);
        report
    }
}

/// Of a whole system's plain programs, only those of which there is something to say stay among the report's jobs.
fn drop_quiet_programs(report: &mut Report, jobs: &Jobs) {
    let Report { jobs: rows, findings, actions, waits, .. } = report;
    let named = BTreeSet::from_iter(findings.iter().map(|it| it.job).chain(actions.iter().map(|it| it.job)));
    let is_kept = |job: &u32| named.contains(job) || !jobs.all[*job as usize].is_program;
    let kept = Vec::from_iter((0..jobs.all.len() as u32).filter(is_kept));
    *rows = kept.iter().filter_map(|&job| rows.get(job as usize).cloned()).collect();
    waits.retain(|wait| is_kept(&wait.job));
    let numbers = findings.iter_mut().map(|it| &mut it.job).chain(actions.iter_mut().map(|it| &mut it.job));
    for job in numbers.chain(waits.iter_mut().map(|it| &mut it.job)) {
        *job = kept.partition_point(|other| other < job) as u32;
    }
}
