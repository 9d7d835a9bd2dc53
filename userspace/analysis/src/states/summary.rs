//! One row of named spans for each rank, in a bounded number of spans.

use std::sync::{Mutex, PoisonError};

use weft_proto::{Nanos, ProcessId};

use super::States;
use super::intervals::Track;
use super::state::{Category, State};
use crate::diagnosis::activity::{Activity, add_to};
use crate::diagnosis::paths::Paths;
use crate::names::kernel_name;
use crate::{Error, parallel};

/// The spans that a window is expected to have.
const WINDOW_SPANS: usize = 5;
/// With the whole run in sight, a window is then wide enough to show how its time is split.
const MAX_WINDOWS: usize = 250;
/// A name with less than one part in this many of a window is shown only as its category.
const WINDOW_PARTS: u64 = 16;
/// An interruption or a system call that is shorter than this does not break a span, whose name would then be unreadable.
const BRIEF_NS: Nanos = 200_000;

/// A time in which a row did one thing.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct Span {
    pub from: Nanos,
    pub to: Nanos,
    /// An index into [`SummaryRow::names`].
    pub name: usize,
    /// It is the sum of shorter spans within one window, so only its length is measured and not its place.
    pub is_sum: bool,
}

/// What a rank, a thread or a device did.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SummaryRow {
    /// Such as `rank 3`.
    pub label: String,
    /// Its process.
    pub process: ProcessId,
    /// Such as `solve`, `late_sender` or `transfer: MPI_Recv`.
    pub names: Vec<(Category, String)>,
    /// In time order, with no overlap.
    pub spans: Vec<Span>,
    /// If it had too many spans, those shorter than this are summed by name in windows of this length.
    pub window_ns: Option<Nanos>,
}

/// Joins a row's neighbouring spans of one name, and sums the short ones within each window.
struct Spans {
    window_ns: Nanos,
    done: Vec<Span>,
    /// The latest, which may yet grow.
    last: Option<Span>,
    /// The start of the open window, and the time of each name in it.
    start: Nanos,
    sums: Vec<(usize, Nanos)>,
}

impl Spans {
    fn new(window_ns: Nanos) -> Self {
        Self { window_ns, done: Vec::new(), last: None, start: 0, sums: Vec::new() }
    }

    #[inline]
    fn add(&mut self, span: Span, names: &[(Category, String)]) {
        match &mut self.last {
            Some(last) if (last.name, last.to) == (span.name, span.from) => last.to = span.to,
            last => last.replace(span).into_iter().for_each(|ended| self.place(ended, names)),
        }
    }

    fn place(&mut self, span: Span, names: &[(Category, String)]) {
        let length = span.to - span.from;
        if length >= self.window_ns || span.from - self.start >= self.window_ns {
            self.close_window(names);
        }
        if length >= self.window_ns {
            return self.done.push(span);
        }
        self.start = if self.sums.is_empty() { span.from } else { self.start };
        add_to(&mut self.sums, span.name, length);
    }

    /// The first names are those of the categories.
    fn close_window(&mut self, names: &[(Category, String)]) {
        let (whole, mut shown) = (self.sums.iter().map(|(_, ns)| ns).sum::<Nanos>(), Vec::new());
        for (name, ns) in self.sums.drain(..) {
            let category = names[name].0;
            add_to(
                &mut shown,
                (category, if ns >= whole / WINDOW_PARTS { name } else { category as usize }),
                ns,
            );
        }
        shown.sort_unstable();
        let mut from = self.start;
        for ((_, name), ns) in shown {
            self.done.push(Span { from, to: from + ns, name, is_sum: true });
            from += ns;
        }
    }

    fn finish(mut self, names: &[(Category, String)]) -> Vec<Span> {
        self.last.take().into_iter().for_each(|last| self.place(last, names));
        self.close_window(names);
        self.done
    }
}

fn is_interruption(state: State, category: Category) -> bool {
    let is_syscall = matches!(state, State::Active { activity: Activity::Kernel(_), .. });
    category == Category::Preempted || is_syscall && category == Category::Computation
}

fn name_of(state: State, paths: &mut Paths) -> String {
    let definitions = paths.definitions;
    match (state, state.subject(definitions)) {
        (State::Active { activity: Activity::Compute { .. }, stack }, _) if stack.is_some() => {
            let node = paths.of(stack);
            kernel_name(&paths.functions[paths.innermost_kernel(node)].name)
        }
        (State::Active { activity: Activity::Compute { .. }, .. }, Some(phase)) => {
            format!("computation: {phase}")
        }
        (State::Waiting { .. }, _) | (_, None) => state.name(definitions).into(),
        (_, Some(subject)) => format!("{}: {}", state.name(definitions), kernel_name(subject)),
    }
}

impl States<'_> {
    /// The summary rows, with about `most_spans` among them at most.
    pub fn summary(&self, most_spans: usize) -> Result<Vec<SummaryRow>, Error> {
        let (rows, (first, last)) = (self.summary_rows(), self.trace.span());
        let paths = Mutex::new(Paths::of_profile(&self.profile, self.trace.definitions()));
        let most = (most_spans / rows.len().max(1)).max(WINDOW_SPANS);
        let window_ns = ((last - first) / (most / WINDOW_SPANS).min(MAX_WINDOWS) as u64).max(1);
        let rows = parallel::map(rows.len(), parallel::cores(), |index| {
            let row = &rows[index];
            let (names, spans, is_summed) = self.spans(row.tracks[0], &paths, most, window_ns);
            let window_ns = is_summed.then_some(window_ns);
            SummaryRow { label: row.label.clone(), process: row.process, names, spans, window_ns }
        });
        self.check().map(|()| rows)
    }

    /// The names and spans of `track`, and whether there were more than `most`, which have been summed.
    fn spans(
        &self,
        track: Track,
        paths: &Mutex<Paths>,
        most: usize,
        window_ns: Nanos,
    ) -> (Vec<(Category, String)>, Vec<Span>, bool) {
        let mut names = Vec::from_iter(Category::ALL.iter().map(|&it| (it, it.name().to_owned())));
        let (mut exact, mut summed, mut of_states) = (Spans::new(0), Spans::new(window_ns), Vec::new());
        let mut before = None;
        self.walk(track, |(from, to, state), states| {
            for &new in &states[of_states.len()..] {
                let name = name_of(new, &mut paths.lock().unwrap_or_else(PoisonError::into_inner));
                let name = (new.category(self.trace.definitions()), name);
                of_states.push(names.iter().position(|it| *it == name).unwrap_or_else(|| {
                    names.push(name);
                    names.len() - 1
                }));
            }
            let is_brief = to - from < BRIEF_NS && is_interruption(states[state], names[of_states[state]].0);
            let name = before
                .filter(|&name: &usize| is_brief && names[name].0 != Category::Waiting)
                .unwrap_or(of_states[state]);
            before = Some(name);
            let span = Span { from, to, name, is_sum: false };
            summed.add(span, &names);
            if exact.done.len() < most {
                exact.add(span, &names);
            }
        });
        let is_summed = exact.done.len() >= most;
        let spans = if is_summed { summed } else { exact }.finish(&names);
        (names, spans, is_summed)
    }
}
