//! The activity graph: a model of a program whose size follows its structure, not its run time.
//!
//! A node is a communication call at one call path, and an edge is what a thread does between two nodes.
//! `tracker` grows one graph a thread, and `links` adds messages and waits. `resolve` turns that into the
//! `state` that a checkpoint holds, and `merge` groups the threads of any number of those, and finds `loops`.

mod clock;
mod components;
mod flow;
mod links;
mod loops;
mod merge;
mod online;
mod profile;
mod resolve;
mod state;
#[cfg(test)]
mod tests;
mod tracker;
mod view;

use std::path::PathBuf;

use weft_proto::{HostId, Nanos, Trace};

pub use online::Online;
pub use profile::Profile;
pub use state::{Command, NodeKind, Place, Sampled, Split, Team};
pub use view::{CausalPath, Computation, Edge, EdgeKind, Graph, Group, Loop, Node, Wait};

/// The name of the checkpoints that hold a [`state::State`].
const CHECKPOINT: &str = "graph/1";

/// Why a trace gives no graph.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum Error {
    #[error(
        "the model in {0} is damaged, or was written by a newer weft.\nCopy the file again, or upgrade weft."
    )]
    Unreadable(PathBuf),
    #[error(
        "{0} holds no events for that time, only a model of the whole run.\n\
         Leave --from and --to out, or record without --no-trace and --max-size."
    )]
    NoEvents(PathBuf),
}

/// Sees nothing, for a model that serves the graph alone.
struct Nobody;

impl weft_model::Observer for Nobody {}

/// Follows the events of the hosts that are not `modelled`.
fn follow(trace: &Trace, modelled: &[HostId]) -> (tracker::Tracker, state::State) {
    let (definitions, (from, to)) = (trace.definitions(), trace.span());
    let mut driver = online::Driver::new(weft_model::Model::for_trace(trace), from);
    for event in trace.events().filter(|event| !modelled.contains(&event.host)) {
        driver.push(&event, definitions, &mut Nobody);
    }
    driver.finish(to, definitions, &mut Nobody);
    let state = driver.tracker.state(definitions, to - from, from > trace.whole_span().0);
    (driver.tracker, state)
}

/// When the first call of the [main loop](Graph::main_loop) in the selected events begins, and its last ends.
pub fn main_loop_span(trace: &Trace) -> Option<(Nanos, Nanos)> {
    let ((tracker, state), mut spans) = (follow(trace, &[]), Vec::new());
    let graph = merge::merge_with(
        &[state],
        |_| true,
        |flow, ids| {
            let nodes = ids.iter().zip(&tracker.flows[flow as usize].nodes);
            spans.extend(nodes.filter_map(|(id, node)| id.zip(node.span)));
        },
    );
    let nodes = &graph.main_loop()?.nodes;
    let inside = spans.into_iter().filter(|(id, _)| nodes.contains(id));
    inside.map(|(_, span)| span).reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)))
}

impl Graph {
    /// The graph of the selected part of `trace`, from its events, or from its checkpoints where the events
    /// do not cover the run.
    pub fn of(trace: &Trace) -> Result<Self, Error> {
        let (selection, (_, to)) = (trace.selection(), trace.span());
        // A model knows its threads' ranks, and nothing else to choose them by.
        let is_chosen = selection.ranks.is_empty() && !trace.selects_all_processes();
        let is_cut = selection.from.is_some() || selection.to.is_some() || is_chosen;
        let (mut states, mut modelled) = (Vec::new(), Vec::new());
        for file in trace.files().iter().filter(|file| !file.checkpoints.is_empty()) {
            let events_until = file.ending.map_or(0, |end| end.events_until_ns);
            if is_cut && to > trace.definitions().shift(file.host).apply(events_until) {
                return Err(Error::NoEvents(file.path.clone()));
            } else if !is_cut {
                let state =
                    file.checkpoints.get(CHECKPOINT).and_then(|saved| state::State::read(&saved.state));
                states.push(state.ok_or_else(|| Error::Unreadable(file.path.clone()))?);
                modelled.push(file.host);
            }
        }
        if modelled.len() < trace.files().len() {
            states.push(follow(trace, &modelled).1);
        }
        let selected = |rank: Option<u32>| {
            selection.ranks.is_empty()
                || rank.is_some_and(|rank| selection.ranks.iter().any(|r| r.contains(&rank)))
        };
        let mut graph = merge::merge(&states, selected);
        if !modelled.is_empty() && trace.files().len() > 1 {
            graph.notes.push(
                "Each node's recorder made its own model, so messages and waits between nodes are missing."
                    .into(),
            );
        }
        for file in trace.files().iter().filter(|file| !file.is_whole()) {
            graph.notes.push(format!("{} is cut short or damaged.", file.path.display()));
        }
        graph.notes.extend(trace.unreadable().iter().map(|error| error.to_string().replace('\n', " ")));
        Ok(graph)
    }
}
