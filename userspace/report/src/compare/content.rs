//! What a comparison says, in order, free of any format.

use weft_analysis::compare::{Change, Comparison, Difference, Scaling, ScalingPoint, SettingRow, Verdict};
use weft_analysis::units::{count, duration, percent};

use super::plots;
use crate::document::{Block, Table, WIDEST_CELL};

struct Content {
    blocks: Vec<Block>,
    /// The most rows of one list.
    rows: usize,
}

/// The blocks, with at most `rows` rows in each list.
pub(super) fn of(comparison: &Comparison, rows: usize) -> Vec<Block> {
    let mut content = Content { blocks: Vec::new(), rows };
    content.runs(comparison);
    content.setting(&comparison.groups, &comparison.setting);
    if let Some(difference) = &comparison.difference {
        content.difference(difference);
    }
    if let Some(scaling) = &comparison.scaling {
        content.scaling(scaling);
        content.overheads(scaling);
        content.regions(scaling);
    }
    content.blocks
}

/// Such as `+1.25 ms`.
pub fn signed(before: u64, after: u64) -> String {
    format!("{}{}", if after < before { '-' } else { '+' }, duration(after.abs_diff(before)))
}

/// An overhead's JSON key, as words.
pub fn words(key: &str) -> String {
    key.replace('_', " ")
}

/// Long values often differ only at their ends, so this drops the start that they share.
fn differing_parts(values: &[Option<String>]) -> Vec<String> {
    let letters: Vec<Vec<char>> = values.iter().flatten().map(|value| value.chars().collect()).collect();
    let is_long = letters.len() > 1 && letters.iter().any(|value| value.len() > WIDEST_CELL);
    let same = |&at: &usize| {
        is_long && letters.iter().all(|value| value.get(at).is_some() && value.get(at) == letters[0].get(at))
    };
    let cut = (0..).take_while(same).count().saturating_sub(12);
    let show = |value: &String| {
        if cut == 0 { value.clone() } else { "…".chars().chain(value.chars().skip(cut)).collect() }
    };
    values.iter().map(|value| value.as_ref().map_or("(none)".into(), show)).collect()
}

impl Content {
    fn section(&mut self, title: &str) {
        self.blocks.push(Block::Section(title.into()));
    }

    fn sentence(&mut self, sentence: impl Into<String>) {
        self.blocks.push(Block::Sentence(sentence.into()));
    }

    fn figure(&mut self, svg: String, caption: &str) {
        self.blocks.push(Block::Figure(svg, caption.into()));
    }

    fn table(
        &mut self,
        headers: impl IntoIterator<Item: Into<String>>,
        mut rows: Vec<Vec<String>>,
        most: usize,
    ) {
        let hidden = rows.split_off(most.min(rows.len())).len();
        self.blocks
            .push(Block::Table(Table { headers: headers.into_iter().map(Into::into).collect(), rows }));
        if hidden > 0 {
            self.sentence(format!("And {hidden} more, which --format json lists."));
        }
    }

    /// A table with a column for each point of a series.
    fn by_size(&mut self, scaling: &Scaling, first: &str, rows: Vec<Vec<String>>, last: Option<&str>) {
        let sizes = scaling.points.iter().map(|point| format!(">{}", point.size));
        let most = if last.is_some() { self.rows } else { usize::MAX };
        self.table([first.into()].into_iter().chain(sizes).chain(last.map(String::from)), rows, most);
    }

    fn runs(&mut self, comparison: &Comparison) {
        self.section("Runs");
        let rows = comparison.runs.iter().map(|run| {
            let group = comparison.groups.get(run.group).cloned().unwrap_or_default();
            vec![group, run.name.clone(), duration(run.time_ns), duration(run.duration_ns)]
        });
        self.table(["", "Trace", ">Compared", ">Recorded"], rows.collect(), usize::MAX);
        self.blocks.extend(comparison.warnings.iter().cloned().map(Block::Warning));
    }

    fn setting(&mut self, groups: &[String], setting: &[SettingRow]) {
        self.section("Setting");
        if setting.is_empty() {
            return self.sentence("The program, libraries, variables, binding and hosts are the same.");
        }
        let rows = setting.iter().map(|row| [vec![row.name.clone()], differing_parts(&row.values)].concat());
        // Another MPI brings dozens of libraries, which must not push the binding and hosts off the list.
        let (mut libraries, mut shown) = (0, Vec::new());
        for row in rows {
            libraries += usize::from(row[0].starts_with("library "));
            shown.extend((!row[0].starts_with("library ") || libraries <= self.rows).then_some(row));
        }
        self.table([""].into_iter().chain(groups.iter().map(String::as_str)), shown, usize::MAX);
        if libraries > self.rows {
            self.sentence(format!(
                "And {} more libraries, which --format json lists.",
                libraries - self.rows
            ));
        }
    }

    fn difference(&mut self, difference: &Difference) {
        let Difference { before_ns, after_ns, change, noise_ns, disturbance_ns, .. } = *difference;
        let times = format!("{} → {}", duration(before_ns), duration(after_ns));
        let (by, noise) = (percent(change.abs()), duration(noise_ns));
        self.section("Run time");
        let is_scatter = before_ns.abs_diff(after_ns) <= noise_ns;
        self.sentence(match difference.verdict {
            Verdict::Unchanged => format!("No change: {times} is within the noise of {noise}."),
            Verdict::Slower => format!("Slower: {times} (+{by})."),
            Verdict::Faster => format!("Faster: {times} (-{by})."),
            Verdict::Disturbed if is_scatter => {
                format!("Inconclusive: {times}, but the repeats scatter so much that a change must exceed {noise}.")
            }
            Verdict::Disturbed => format!("Inconclusive: {times}, which the machine's load can explain."),
        });
        if disturbance_ns.unsigned_abs() > noise_ns || difference.verdict == Verdict::Disturbed && !is_scatter
        {
            let (side, longer) =
                (if disturbance_ns > 0 { "after" } else { "before" }, disturbance_ns.unsigned_abs());
            let warning =
                format!("Other programs kept \"{side}\" from a CPU for {} longer.", duration(longer));
            self.blocks.push(Block::Warning(warning));
        }
        let lists = [
            ("Functions", &difference.functions),
            ("Calls", &difference.calls),
            ("Regions", &difference.regions),
            ("Kernels and transfers", &difference.kernels),
            ("Findings", &difference.findings),
        ];
        if lists.iter().all(|(_, changes)| changes.is_empty()) {
            self.sentence("No function, call, region, kernel or finding changed beyond the noise.");
        }
        for (title, changes) in lists.into_iter().filter(|(_, changes)| !changes.is_empty()) {
            self.section(title);
            self.changes(changes);
        }
    }

    fn changes(&mut self, changes: &[Change]) {
        let row = |change: &Change| {
            let Change { before_ns, after_ns, .. } = *change;
            let share = match (before_ns, after_ns) {
                (0, 0) => String::new(),
                (0, _) => "new".into(),
                (_, 0) => "gone".into(),
                _ if after_ns / before_ns >= 10 => format!("×{}", count(after_ns / before_ns)),
                _ => format!("{:+.0}%", 100.0 * (after_ns as f64 / before_ns as f64 - 1.0)),
            };
            let counts =
                change.before_count.zip(change.after_count).filter(|(before, after)| before != after);
            let notes = [
                (!change.certain).then(|| "uncertain: few samples".into()),
                counts.map(|(before, after)| format!("{} → {} times", count(before), count(after))),
                (!change.callers.is_empty()).then(|| format!("called from {}", change.callers.join(" ← "))),
            ];
            let notes = notes.into_iter().flatten().collect::<Vec<_>>().join("; ");
            vec![
                change.name.clone(),
                duration(before_ns),
                duration(after_ns),
                signed(before_ns, after_ns),
                share,
                notes,
            ]
        };
        self.figure(plots::changes(changes), "The largest changes, summed over threads and ranks.");
        self.table(
            ["", ">Before", ">After", ">Change", ">", ""],
            changes.iter().map(row).collect(),
            self.rows,
        );
    }

    fn scaling(&mut self, scaling: &Scaling) {
        self.section(if scaling.weak { "Weak scaling" } else { "Scaling" });
        let row = |name: &str, cell: &dyn Fn(&ScalingPoint) -> Option<String>| {
            let cells: Vec<_> = scaling.points.iter().map(cell).collect();
            let shown = cells.iter().map(|cell| cell.clone().unwrap_or("-".into()));
            cells.iter().any(Option::is_some).then(|| [name.into()].into_iter().chain(shown).collect())
        };
        let share = |name: &str, value: fn(&ScalingPoint) -> Option<f64>| {
            row(name, &|point| value(point).map(percent))
        };
        let rows = [
            row("Time", &|point| Some(duration(point.time_ns))),
            row("Speed-up", &|point| Some(format!("{:.2}", point.speedup))),
            row("Ideal", &|point| Some(format!("{:.2}", point.ideal_speedup))),
            share("Global efficiency", |point| point.global_efficiency),
            share("├ Computation scaling", |point| point.computation_scaling),
            share("└ Parallel efficiency", |point| point.efficiency.parallel),
            share("   Load balance", |point| point.efficiency.load_balance),
            share("   Communication", |point| point.efficiency.communication),
            share("   Thread efficiency", |point| point.efficiency.thread),
        ];
        self.by_size(scaling, "", rows.into_iter().flatten().collect(), None);
        self.figure(plots::speedup(scaling), "Speed-up over the smallest run.");
        self.figure(
            plots::efficiency(scaling),
            "POP efficiencies. Global is parallel efficiency times computation scaling.",
        );
    }

    fn overheads(&mut self, scaling: &Scaling) {
        let shares: Option<Vec<_>> =
            scaling.points.iter().map(|point| Some(point.overheads?.named())).collect();
        let Some(shares @ [first, .., last]) = shares.as_deref() else { return };
        self.section("Overheads");
        self.sentence(match first.iter().position(|(key, _)| Some(*key) == scaling.growing.as_deref()) {
            Some(at) => {
                let (from, to) = (percent(first[at].1), percent(last[at].1));
                format!(
                    "What grows most is {}: from {from} to {to} of all threads' time.",
                    words(first[at].0)
                )
            }
            None => "No overhead grows.".into(),
        });
        let present =
            (0..first.len()).filter(|&at| at < 4 || shares.iter().any(|point| point[at].1 >= 0.0005));
        let row = |at: usize| {
            [words(first[at].0)].into_iter().chain(shares.iter().map(|of| percent(of[at].1))).collect()
        };
        self.by_size(scaling, "", present.map(row).collect(), None);
        self.figure(plots::overheads(scaling), "Where all threads' time went.");
    }

    fn regions(&mut self, scaling: &Scaling) {
        if scaling.regions.is_empty() {
            return;
        }
        self.section("Region scaling");
        let is_fitted = scaling.regions.iter().any(|region| region.fit.is_some());
        let rows = scaling.regions.iter().map(|region| {
            let times = region.times_ns.iter().map(|time| time.map_or("-".into(), duration));
            let fit = region.fit.map(|fit| {
                let terms = [(fit.serial, ""), (fit.parallel, "/p"), (fit.overhead, "·p")];
                let terms = terms.iter().filter(|(size, _)| *size >= 1.0);
                terms
                    .map(|(size, unit)| format!("{}{unit}", duration(*size as u64)))
                    .collect::<Vec<_>>()
                    .join(" + ")
            });
            [region.name.clone()].into_iter().chain(times).chain([fit.unwrap_or_default()]).collect()
        });
        self.by_size(scaling, "", rows.collect(), Some(if is_fitted { "Fitted to p workers" } else { "" }));
        for region in scaling.regions.iter().take(plots::REGIONS) {
            self.figure(plots::region(scaling, region), &region.name);
        }
    }
}
