//! What is said about projections, whatever the format.

use weft_analysis::link::{Basis, Costs, Direction, Link};
use weft_analysis::projection::{Application, Part, Projection, Study};
use weft_proto::Nanos;

use super::TEXT_SIGNATURE;
use super::links::gb_per_s;
use crate::document::{Block, Table};
use crate::html::chart::Bar;
use crate::units::{duration, percent};

/// A change below this share of the run is not worth a remark.
const NOTABLE: f64 = 0.01;

fn speedup(run: &Projection) -> f64 {
    run.measured_ns.max(1) as f64 / run.projected_ns.max(1) as f64
}

fn difference(before: Nanos, after: Nanos) -> String {
    match after.abs_diff(before) {
        // Below what the two figures beside it can show.
        ns if ns <= before / 2000 => "none".into(),
        ns => format!("{}{}", if after < before { '-' } else { '+' }, duration(ns)),
    }
}

fn interval(run: &Projection) -> String {
    format!("{} to {}", duration(run.low_ns), duration(run.high_ns))
}

fn parts(title: &str, parts: &[Part]) -> Option<Block> {
    let row = |part: &Part| {
        let Part { measured_ns: before, projected_ns: after, .. } = *part;
        [part.name.clone(), duration(before), duration(after), difference(before, after)]
    };
    let table = Table::new([title, ">Measured", ">Projected", ">Change"], parts.iter().map(row));
    (!parts.is_empty()).then_some(Block::Table(table))
}

fn bottleneck(run: &Projection) -> Option<String> {
    let part = run.bottleneck.as_ref()?;
    Some(format!(
        "{} ({})",
        part.name,
        percent((part.projected_ns as f64 / run.projected_ns.max(1) as f64).min(1.0))
    ))
}

/// Says so where the device's gain or loss does not reach the run.
fn hidden(run: &Projection) -> Option<String> {
    let saved = |before: Nanos, after: Nanos| before as f64 - after as f64;
    let device: f64 = run.device.iter().map(|part| saved(part.measured_ns, part.projected_ns)).sum();
    let reached = saved(run.measured_ns, run.projected_ns) * device.signum();
    let (more, time) = (if device > 0.0 { "less" } else { "more" }, duration(device.abs() as Nanos));
    (device.abs() > NOTABLE * run.measured_ns as f64 && reached < device.abs() / 2.0)
        .then(|| format!("Commands take {time} {more} in all, but most of that overlaps other work."))
}

fn source(link: &Link) -> String {
    let costs = Costs::new(link, None);
    let rate = |direction: Direction| {
        let key = format!("{}.gb_per_s", direction.name());
        let own = link.values().find(|(name, _)| *name == key).map(|(_, value)| value);
        let assumed = if own.is_some_and(|value| value.basis == Basis::Assumed) { " (assumed)" } else { "" };
        let rate = format!("{} GB/s {}{assumed}", gb_per_s(&costs, direction, true), direction.name());
        own.is_none_or(|value| value.value.is_finite()).then_some(rate)
    };
    let rates: Vec<_> = [Direction::H2d, Direction::D2h].into_iter().filter_map(rate).collect();
    let rates =
        if rates.is_empty() { "no copy is large enough to show its rate".into() } else { rates.join(", ") };
    format!("The run's own link ({}): {rates}.", link.name)
}

fn one(name: &str, run: &Projection) -> Vec<Block> {
    let (before, after, factor) = (duration(run.measured_ns), duration(run.projected_ns), speedup(run));
    let verdict = match factor {
        _ if (factor - 1.0).abs() < NOTABLE / 2.0 => "about the same".into(),
        1.0.. => format!("{factor:.2} times as fast"),
        _ => format!("{:.2} times as long", factor.recip()),
    };
    let bar = |label: &str, ns: Nanos, range, text| Bar {
        label: label.into(),
        values: vec![ns as f64],
        range,
        text,
    };
    let range = Some((run.low_ns as f64, run.high_ns as f64));
    let bars = vec![
        bar("measured", run.measured_ns, None, before),
        bar("projected", run.projected_ns, range, format!("{after} ({}), {verdict}", interval(run))),
    ];
    let mut blocks = vec![
        Block::Section(format!("{TEXT_SIGNATURE}{name}: {}", run.scenario)),
        Block::Bars("Run time", bars),
    ];
    blocks.extend(parts("Each change alone", &run.changes).filter(|_| run.changes.len() > 1));
    blocks.extend(parts(&run.rank.map_or("Main thread".into(), |rank| format!("Rank {rank}")), &run.host));
    blocks.extend(parts("Device", &run.device));
    let next = bottleneck(run).map(|what| format!("Next bottleneck: {what}."));
    let lines: Vec<_> =
        [hidden(run), next, run.source_link.as_ref().map(source)].into_iter().flatten().collect();
    blocks.extend(lines.into_iter().map(Block::Sentence));
    blocks.extend(run.notes.iter().cloned().map(Block::Note));
    blocks
}

fn several(study: &Study) -> Vec<Block> {
    let applications = &study.applications;
    let total: f64 = applications.iter().map(|application| application.weight).sum();
    let runs = || applications.iter().flat_map(|it| it.projections.iter().map(move |run| (it, run)));
    let row = |(application, run): (&Application, &Projection)| {
        [
            application.name.clone(),
            percent(application.weight / total),
            run.scenario.clone(),
            duration(run.measured_ns),
            duration(run.projected_ns),
            interval(run),
            format!("{:.2}", speedup(run)),
            bottleneck(run).unwrap_or_default(),
        ]
    };
    let headers = [
        "Application",
        ">Weight",
        "Change",
        ">Measured",
        ">Projected",
        "Interval",
        ">Speed-up",
        "Next bottleneck",
    ];
    let bars = study.scores().into_iter().map(|score| Bar {
        text: format!("{:.2} ({:.2} to {:.2})", score.speedup, score.low, score.high),
        label: score.scenario,
        values: vec![score.speedup],
        range: Some((score.low, score.high)),
    });
    let today = Bar { label: "as measured".into(), values: vec![1.0], range: None, text: "1.00".into() };
    let (subject, caption) = match &applications[..] {
        [only] => (only.name.clone(), "Speed-up"),
        _ => (format!("{} applications", applications.len()), "Speed-up of the weighted mix"),
    };
    let mut blocks = vec![
        Block::Section(format!("{TEXT_SIGNATURE}{subject}")),
        Block::Table(Table::new(headers, runs().map(row))),
        Block::Bars(caption, [today].into_iter().chain(bars).collect()),
    ];
    // Only the link differs between an application's projections, so the first speaks for all.
    let firsts = || applications.iter().filter_map(|it| Some((&it.name, it.projections.first()?)));
    let sources: Vec<_> = firsts()
        .filter_map(|(name, run)| Some(format!("{name}. {}", source(run.source_link.as_ref()?))))
        .collect();
    let notes: Vec<_> = firsts()
        .flat_map(|(name, run)| run.notes.iter().map(move |note| format!("{name}. {note}")))
        .collect();
    blocks.extend(sources.into_iter().map(Block::Sentence));
    blocks.extend(notes.into_iter().map(Block::Note));
    blocks
}

pub(super) fn of(study: &Study) -> Vec<Block> {
    match &study.applications[..] {
        [Application { name, projections, .. }] if projections.len() == 1 => one(name, &projections[0]),
        _ => several(study),
    }
}
