//! Reads the reports that a recorder keeps in place of events.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use weft_proto::Trace;

use crate::Error;
use crate::diagnosis::ending::Ends;
use crate::diagnosis::sums::Sums;
use crate::summary::{Action, CallNode, Efficiency, Ending, Finding, MessageRow, Report};

/// The name of the checkpoint that holds a [`Report`] as JSON.
pub const CHECKPOINT: &str = "report/1";

/// The stored report, unless the events are what was asked for.
pub(crate) fn report(trace: &Trace) -> Result<Option<Report>, Error> {
    let stored = trace
        .files()
        .iter()
        .filter_map(|file| serde_json::from_slice(&file.checkpoints.get(CHECKPOINT)?.state).ok());
    let reports: Vec<Report> = stored.collect();
    let count = reports.len();
    let Some(mut report) = reports.into_iter().reduce(merge) else { return Ok(None) };
    if !trace.is_whole() {
        return trace.events().next().map(|_| None).ok_or(Error::NoEvents);
    }
    let mut notes = vec![
        "This is the summary that the recorder kept. Its actions' gains are estimates: a replay needs the events.".into(),
    ];
    if trace.files().len() > 1 {
        notes.push(
            "Each node was summarised alone, so waits between nodes and the job's efficiency are unknown."
                .into(),
        );
    }
    if count < trace.files().len() {
        notes.push(format!(
            "{} files hold events and no summary; report those alone.",
            trace.files().len() - count
        ));
        report.quality.complete = false;
    }
    if report.ending.kind.is_empty() {
        report.ending = ending_by_status(trace);
    }
    report.quality.notes.splice(0..0, notes);
    report.quality.assess_files(trace);
    Ok(Some(report))
}

/// How the run in `trace` ended, as far as exit statuses say. It reads no events.
pub fn ending_by_status(trace: &Trace) -> Ending {
    Ends {
        sums: &Sums::default(),
        open: &[],
        definitions: trace.definitions(),
        span: trace.span(),
        is_cut: true,
    }
    .of_run(&[])
}

/// Adds the jobs, findings and actions of another node's report. Each node's part of a job stays a job of its own.
fn merge_advice(all: &mut Report, more: &mut Report) {
    let (jobs, findings) = (all.jobs.len() as u32, all.findings.len() as u32);
    more.waits.iter_mut().for_each(|row| row.job = row.job.saturating_add(jobs));
    all.jobs.append(&mut more.jobs);
    all.findings.extend(more.findings.drain(..).map(|it| Finding { job: it.job.saturating_add(jobs), ..it }));
    for mut action in more.actions.drain(..) {
        action.findings.iter_mut().for_each(|index| *index = index.saturating_add(findings));
        all.actions.push(Action { job: action.job.saturating_add(jobs), ..action });
    }
    all.actions.sort_by_key(|action| Reverse(action.gain_ns));
    let mut order = Vec::from_iter((0..).zip(all.findings.drain(..)));
    order.sort_by_key(|(_, finding)| Reverse(finding.cost_ns));
    for action in &mut all.actions {
        action.findings =
            (0..).zip(&order).filter(|(_, (old, _))| action.findings.contains(old)).map(|it| it.0).collect();
    }
    all.findings = order.into_iter().map(|(_, finding)| finding).collect();
    // A launcher kills the ranks that outlive a failure, so a kill says least.
    let weight = |ending: &Ending| (ending.is_failure(), ending.kind != "killed");
    if weight(&more.ending) > weight(&all.ending) {
        all.ending = more.ending.clone();
    }
}

fn merge(mut all: Report, mut more: Report) -> Report {
    merge_advice(&mut all, &mut more);
    all.duration_ns = all.duration_ns.max(more.duration_ns);
    all.analysed_ns = all.analysed_ns.max(more.analysed_ns);
    all.efficiency = Efficiency::default();
    let (quality, other) = (&mut all.quality, more.quality);
    quality.complete &= other.complete;
    quality.lost_events = quality.lost_events.saturating_add(other.lost_events);
    quality.unmatched_messages = quality.unmatched_messages.saturating_add(other.unmatched_messages);
    quality.unmatched_collectives = quality.unmatched_collectives.saturating_add(other.unmatched_collectives);
    quality.estimated_overhead =
        quality.estimated_overhead.into_iter().chain(other.estimated_overhead).reduce(f64::max);
    quality.recorder_cpu_ns =
        quality.recorder_cpu_ns.into_iter().chain(other.recorder_cpu_ns).reduce(u64::saturating_add);
    quality.unexplained_waits = quality.unexplained_waits.saturating_add(other.unexplained_waits);
    quality.lost_samples = quality.lost_samples.saturating_add(other.lost_samples);
    quality.unrecorded.extend(other.unrecorded);
    unite(&mut quality.thinned, other.thinned);
    unite(&mut quality.untraced_apis, other.untraced_apis);
    unite(&mut quality.notes, other.notes);
    macro_rules! append {
        ($($table:ident by |$row:ident| $key:expr),*) => {$(
            all.$table.extend(more.$table);
            all.$table.sort_by_key(|$row| $key);
        )*};
    }
    append!(waits by |row| Reverse(row.total_ns),
        processes by |row| (row.rank.is_none(), row.rank), calls by |row| Reverse(row.total_ns),
        regions by |row| Reverse(row.total_ns), device_commands by |row| Reverse(row.device_ns),
        collectives by |row| Reverse(row.total_ns), ranges by |row| Reverse(row.total_ns),
        threads by |row| Reverse(row.on_cpu_ns), files by |row| Reverse(row.total_ns),
        file_calls by |row| Reverse(row.total_ns), devices by |row| row.rank, noise by |row| row.host.clone());
    // Both nodes of a pair count its messages.
    let mut pairs: BTreeMap<_, MessageRow> = BTreeMap::new();
    for row in all.messages.drain(..).chain(more.messages) {
        let kept = pairs.entry((row.job.clone(), row.from, row.to)).or_default();
        if (row.count, row.bytes) > (kept.count, kept.bytes) {
            *kept = row;
        }
    }
    all.messages = pairs.into_values().collect();
    for row in more.message_sizes {
        match all.message_sizes.iter_mut().find(|other| other.min_bytes == row.min_bytes) {
            Some(sum) => {
                (sum.count, sum.bytes) =
                    (sum.count.saturating_add(row.count), sum.bytes.saturating_add(row.bytes))
            }
            None => all.message_sizes.push(row),
        }
    }
    all.message_sizes.sort_by_key(|row| row.min_bytes);
    for row in more.functions {
        match all.functions.iter_mut().find(|other| (&other.name, &other.module) == (&row.name, &row.module))
        {
            Some(sum) => {
                (sum.self_ns, sum.total_ns) =
                    (sum.self_ns.saturating_add(row.self_ns), sum.total_ns.saturating_add(row.total_ns))
            }
            None => all.functions.push(row),
        }
    }
    // No node knows the spread over the job's ranks.
    all.functions.iter_mut().for_each(|row| (row.min_ns, row.mean_ns, row.max_ns) = (None, None, None));
    all.functions.sort_by_key(|row| Reverse(row.self_ns));
    merge_trees(&mut all.call_tree, more.call_tree);
    merge_trees(&mut all.off_cpu_tree, more.off_cpu_tree);
    // Its groups name findings by their places in one node's report.
    all.machine = None;
    all
}

fn merge_trees(all: &mut Vec<CallNode>, more: Vec<CallNode>) {
    let key = |node: &CallNode| (node.parent, node.function.clone());
    let mut known = BTreeMap::from_iter(all.iter().map(key).zip(0..));
    let mut places: Vec<u32> = Vec::new();
    for mut node in more {
        node.parent = node.parent.and_then(|parent| places.get(parent as usize).copied());
        let place = *known.entry(key(&node)).or_insert_with(|| {
            all.push(CallNode { total_ns: 0, ..node.clone() });
            all.len() as u32 - 1
        });
        crate::diagnosis::tallies::add(&mut all[place as usize].total_ns, node.total_ns);
        places.push(place);
    }
}

fn unite<T: PartialEq>(all: &mut Vec<T>, mut more: Vec<T>) {
    more.retain(|item| !all.contains(item));
    all.extend(more);
}
