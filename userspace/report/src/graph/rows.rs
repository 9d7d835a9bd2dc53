//! The words for each row of an outline. Counts and times are means over the group's members.

use std::ops::Range;

use weft_analysis::graph::{Computation, Graph, Group, Node, NodeKind, Place, Profile};
use weft_analysis::names::{plain_name, short_place};

use super::outline::{Row, Step};
use crate::units;

/// What a part of a row's time went on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Part {
    OnCpu,
    Runnable,
    Blocked,
    InCall,
    Waiting,
    InRegion,
    Mixed,
}

#[derive(Default)]
pub(super) struct Shown {
    pub label: String,
    pub detail: String,
    pub count: String,
    pub time: String,
    pub share: String,
    /// Shares of the group's time.
    pub parts: Vec<(Part, f64)>,
    /// The whole story, a line at a time.
    pub tip: Vec<String>,
}

fn place(place: &Place) -> String {
    short_place(&place.function, &place.file, place.line)
}

fn mean(count: u64, over: u64) -> String {
    let over = over.max(1);
    if count.is_multiple_of(over) || count / over >= 100 {
        units::count(count / over)
    } else {
        format!("{:.1}", count as f64 / over as f64)
    }
}

fn spread(time: &Profile) -> String {
    let [min, mean, max, deviation] =
        [time.min_ns, time.mean_ns() as u64, time.max_ns, time.deviation_ns() as u64].map(units::duration);
    format!("each {mean} ± {deviation}, from {min} to {max}")
}

pub(super) fn describe(graph: &Graph, group: &Group, row: &Row) -> Shown {
    let words = Words { graph, group };
    let (count, shown) = match &row.step {
        Step::Node(id) => (Some(graph.nodes[*id].time.count), words.node(&graph.nodes[*id])),
        Step::Compute(id) => match graph.edges[*id].computation() {
            Some(edge) => (Some(edge.time.count), words.computation(*id, edge)),
            None => (None, Shown::default()),
        },
        Step::Folded(nodes) => (None, words.folded(nodes.clone(), row.ns)),
        Step::Loop(id) => {
            let cycle = &graph.loops[*id];
            let label = format!("loop × {}", mean(cycle.count, cycle.entries));
            let detail = cycle.site.as_ref().map(|site| format!("in {}", plain_name(&site.function)));
            let tip =
                vec![format!("an iteration takes {}", units::duration(cycle.total_ns / cycle.count.max(1)))];
            (
                Some(cycle.count),
                Shown { label, detail: detail.unwrap_or_default(), tip, ..Default::default() },
            )
        }
    };
    Shown {
        count: count.map(|count| mean(count, group.members)).unwrap_or_default(),
        time: words.time(row.ns),
        share: units::percent(words.share(row.ns)),
        ..shown
    }
}

struct Words<'a> {
    graph: &'a Graph,
    group: &'a Group,
}

impl Words<'_> {
    fn share(&self, ns: u64) -> f64 {
        (ns as f64 / self.group.total_ns.max(1) as f64).min(1.0)
    }

    fn time(&self, ns: u64) -> String {
        units::duration(ns / self.group.members)
    }

    fn node(&self, node: &Node) -> Shown {
        let mut tip: Vec<_> =
            node.path.iter().rev().take(8).map(|at| format!("from {}", place(at))).collect();
        tip.insert(0, format!("{}: {}", node.name, spread(&node.time)));
        let mut detail = node.site.as_ref().map(place).unwrap_or_default();
        // The calls of a wrapper differ only in its callers.
        let is_twin = |other: &Node| other.site == node.site && other.path != node.path;
        if let [.., caller, _] = &node.path[..]
            && self.graph.nodes.iter().any(|other| other.group == node.group && is_twin(other))
        {
            detail = format!("{detail} ← {}", plain_name(&caller.function));
        }
        if let Some(team) = &node.team {
            tip.push(format!("{} threads; their shares: {}", team.threads, spread(&team.work)));
            detail = format!("{} threads, {detail}", team.threads);
        }
        for command in &node.commands {
            let (count, bytes) =
                (mean(command.count, self.group.members), units::bytes(command.bytes / self.group.members));
            tip.push(format!(
                "{count} × {} {}, {bytes}; on the device: {}",
                command.kind,
                command.name,
                spread(&command.device)
            ));
        }
        let longest = node.commands.iter().max_by_key(|command| command.device.total_ns);
        let name = longest.map(|command| &command.name).filter(|name| !name.is_empty()).unwrap_or(&node.name);
        if let Some(command) = longest.filter(|command| command.device.count > 0) {
            detail = format!("{} on the device, {detail}", self.time(command.device.total_ns));
        }
        for wait in &node.waits {
            tip.push(format!("{}: {}", wait.kind, self.time(wait.cost_ns)));
            for path in &wait.paths {
                let who = if path.ranks.is_empty() { "a thread".into() } else { units::ranks(&path.ranks) };
                let edges: Vec<_> = path.edges.iter().map(|&edge| &self.graph.edges[edge]).collect();
                let nodes =
                    edges.first().map(|edge| edge.from).into_iter().chain(edges.iter().map(|edge| edge.to));
                let names: Vec<_> = nodes.map(|node| plain_name(&self.graph.nodes[node].name)).collect();
                tip.push(format!("  {} for {who}, on {}", self.time(path.cost_ns), names.join(" → ")));
            }
        }
        // A region's waits are summed over its team, so they are no part of this thread's time.
        let waits = node.waits.iter().filter(|wait| !wait.kind.starts_with("omp_"));
        let waiting = waits.map(|wait| wait.cost_ns).fold(0, u64::saturating_add).min(node.own_ns);
        let (label, part) = match node.kind {
            NodeKind::Region => (format!("parallel {}", plain_name(name)), Part::InRegion),
            NodeKind::Return => (format!("end of {}", plain_name(name)), Part::InCall),
            _ if name != &node.name => (format!("kernel {name}"), Part::InCall),
            _ => (plain_name(name), Part::InCall),
        };
        let parts = vec![(part, self.share(node.own_ns - waiting)), (Part::Waiting, self.share(waiting))];
        Shown { label, detail, parts, tip, ..Default::default() }
    }

    fn computation(&self, id: usize, edge: &Computation) -> Shown {
        let [from, to] =
            [self.graph.edges[id].from, self.graph.edges[id].to].map(|node| &self.graph.nodes[node].name);
        let mut tip = vec![format!("from {from} to {to}: {}", spread(&edge.time))];
        let split = edge.split.unwrap_or_default();
        let known = [
            (Part::OnCpu, split.on_cpu_ns),
            (Part::Runnable, split.runnable_ns),
            (Part::Blocked, split.blocked_ns),
        ];
        let rest = known.iter().fold(edge.time.total_ns, |rest, (_, ns)| rest.saturating_sub(*ns));
        if edge.split.is_some() {
            let [on_cpu, runnable, blocked] = known.map(|(_, ns)| self.time(ns));
            tip.push(format!("on a CPU {on_cpu}, runnable {runnable}, blocked {blocked}"));
        }
        if edge.polls > 0 {
            tip.push(format!(
                "{} failed polls took {}",
                mean(edge.polls, self.group.members),
                self.time(edge.poll_ns)
            ));
        }
        tip.extend(
            edge.functions
                .iter()
                .map(|row| format!("{} of {} samples in {}", row.samples, edge.samples, row.function)),
        );
        let half = edge.time.total_ns / 2;
        let (label, detail) = match edge.functions.first() {
            _ if edge.poll_ns > half => ("polling", String::new()),
            _ if split.blocked_ns > half => ("blocked", String::new()),
            Some(hottest) if hottest.samples >= 2 => ("compute", plain_name(&hottest.function)),
            _ => ("compute", String::new()),
        };
        let parts =
            known.into_iter().chain([(Part::Mixed, rest)]).map(|(part, ns)| (part, self.share(ns))).collect();
        Shown { label: label.into(), detail, parts, tip, ..Default::default() }
    }

    fn folded(&self, nodes: Range<usize>, ns: u64) -> Shown {
        let mut nodes: Vec<_> = self.graph.nodes[nodes].iter().collect();
        nodes.sort_by_key(|node| std::cmp::Reverse(node.own_ns));
        let mut callers: Vec<String> = Vec::new();
        for caller in nodes.iter().take(20).filter_map(|node| Some(plain_name(&node.site.as_ref()?.function)))
        {
            if !callers.contains(&caller) {
                callers.push(caller);
            }
        }
        let line =
            |node: &&Node| format!("{} {}", node.name, node.site.as_ref().map(place).unwrap_or_default());
        Shown {
            label: if let [node] = nodes[..] {
                format!("loop of {}", plain_name(&node.name))
            } else {
                format!("{} call sites", nodes.len())
            },
            detail: callers.join(", "),
            parts: vec![(Part::Mixed, self.share(ns))],
            tip: nodes.iter().take(12).map(line).collect(),
            ..Default::default()
        }
    }
}
