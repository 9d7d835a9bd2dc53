//! The whole run in a bounded size: a picture of each row through time, and a profile of any part of that.

use std::hash::BuildHasher;
use std::sync::{Mutex, PoisonError};

use rustc_hash::{FxBuildHasher, FxHashMap};
use serde::Serialize;
use weft_proto::Nanos;

use super::States;
use super::intervals::Track;
use super::prune::prune;
use super::rows::Row;
use super::state::{Category, State};
use super::tree::Tree;
use crate::diagnosis::paths::Paths;
use crate::{Error, parallel};

/// About how many cells the picture has, and how many entries all rows' courses have, at most.
const MAX_CELLS: usize = 1 << 19;
const COLUMNS: std::ops::RangeInclusive<usize> = 512..=16_384;
const MIN_COLUMN_NS: Nanos = 10_000;
/// A course is no finer than one part in this many of a column.
const COLUMN_STEPS: u64 = 200;

/// A run by row and column, where each column is an equal part of its time.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Overview {
    /// When the first column begins, counted from the start of the whole trace.
    pub start_ns: Nanos,
    /// The length of a column.
    pub column_ns: Nanos,
    /// How many there are.
    pub columns: usize,
    /// Ranks, threads and devices.
    pub rows: Vec<OverviewRow>,
    /// The call tree. A node follows its parent.
    pub nodes: Vec<Node>,
    /// The ways in which time is spent: each a category, and its name or that of a kind of wait.
    pub states: Vec<(Category, &'static str)>,
    /// What the rows' time is split into: each a node and a state.
    pub parts: Vec<(usize, usize)>,
    /// See [`States::caveats`].
    pub caveats: Vec<String>,
}

/// A function on a call path. Names in square brackets stand for time that has no function.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct Node {
    pub parent: Option<usize>,
    pub function: String,
}

/// A thread, a process, a block of processes, or a device of each.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct OverviewRow {
    /// Such as `rank 3`.
    pub label: String,
    /// Rows with one value here are one process's.
    pub process: u32,
    /// That process's pid.
    pub pid: u32,
    /// And its rank.
    pub rank: Option<u32>,
    /// How many processes it stands for, from that one on.
    pub processes: u32,
    /// Rows with one value here are one job's.
    pub job: usize,
    /// It shows devices, and not threads.
    pub is_device: bool,
    /// It gathers the threads that were too brief for rows of their own.
    pub is_brief: bool,
    /// For each category, the percentage of each column that it fills, or nothing if it fills none.
    pub shares: Vec<Vec<u8>>,
    /// The time of each part, over all columns.
    pub totals: Vec<(usize, Nanos)>,
    /// A column, a part and its time there, in steps. What rounding leaves over is carried to the part's next column,
    /// so its sum over any range of columns is off by less than one step.
    pub course: Vec<(u32, u32, u64)>,
    /// The length of a step.
    pub step_ns: Nanos,
}

/// A column, a state or a part, and its time there.
type Cell = (u32, u32, Nanos);

impl States<'_> {
    /// The overview of the run.
    pub fn overview(&self) -> Result<Overview, Error> {
        let (rows, (first, last)) = (self.overview_rows(), self.trace.span());
        let tracks: usize = rows.iter().map(|row| row.tracks.len()).sum();
        let columns = (MAX_CELLS / rows.len().max(tracks / 4).max(1)).clamp(*COLUMNS.start(), *COLUMNS.end());
        let column_ns = (last - first).div_ceil(columns as u64).max(MIN_COLUMN_NS);
        let columns = (last - first).div_ceil(column_ns) as usize;
        let start_ns = first.saturating_sub(self.trace.whole_span().0);
        let mut overview =
            Overview { start_ns, column_ns, columns, caveats: self.caveats(), ..Default::default() };
        let tree = Mutex::new(Tree::new(Paths::of_profile(&self.profile, self.trace.definitions())));
        overview.rows = parallel::map(rows.len(), parallel::cores(), |index| {
            self.row(&rows[index], &overview, &tree, MAX_CELLS / rows.len())
        });
        prune(&mut overview, &tree.into_inner().unwrap_or_else(PoisonError::into_inner));
        self.check().map(|()| overview)
    }

    /// The states of `track`, and the time of each in each column.
    fn cells(&self, track: Track, column_ns: Nanos) -> (Vec<State>, Vec<Cell>) {
        let first = self.trace.span().0;
        let (mut cells, mut column, mut column_end) = (Vec::<Cell>::new(), 0, 0);
        // For each state, its latest cell.
        let mut latest = Vec::new();
        let states = self.walk(track, |(mut from, to, state), states| {
            latest.resize(states.len(), usize::MAX);
            while from < to {
                if from >= column_end {
                    column = (from - first) / column_ns;
                    column_end = (first + column * column_ns).saturating_add(column_ns);
                }
                let ns = to.min(column_end) - from;
                match cells.get_mut(latest[state]).filter(|cell| cell.0 == column as u32) {
                    Some(cell) => cell.2 += ns,
                    None => {
                        latest[state] = cells.len();
                        cells.push((column as u32, state as u32, ns));
                    }
                }
                from += ns;
            }
        });
        (states, cells)
    }

    fn row(&self, row: &Row, grid: &Overview, tree: &Mutex<Tree>, most_cells: usize) -> OverviewRow {
        let definitions = self.trace.definitions();
        let mut by_category = vec![vec![0.0; grid.columns]; Category::ALL.len()];
        // By part: its total, and its time in each column.
        let mut parts = FxHashMap::<usize, (f64, Vec<(u32, f64)>)>::default();
        for &track in &row.tracks {
            let (states, cells) = self.cells(track, grid.column_ns);
            let mut totals = vec![0; states.len()];
            cells.iter().for_each(|&(_, state, ns)| totals[state as usize] += ns);
            let splits =
                tree.lock().unwrap_or_else(PoisonError::into_inner).split(self, track, &states, &totals);
            let categories = Vec::from_iter(states.iter().map(|state| state.category(definitions)));
            for (column, state, ns) in cells {
                by_category[categories[state as usize] as usize][column as usize] += ns as f64;
                for &(part, share) in &splits[state as usize] {
                    let (total, course) = parts.entry(part).or_default();
                    *total += share * ns as f64;
                    course.push((column, share * ns as f64));
                }
            }
        }
        let whole: f64 = by_category.iter().flatten().sum();
        let is_sparse = parts.values().map(|(_, course)| course.len()).sum::<usize>() <= most_cells;
        let step_ns =
            (grid.column_ns / COLUMN_STEPS).max(if is_sparse { 1 } else { whole as u64 / most_cells as u64 });
        let totals = Vec::from_iter(parts.iter().map(|(&part, (total, _))| (part, total.round() as Nanos)));
        let course = parts.into_iter().flat_map(|(part, (total, course))| {
            // Rows start from different remainders, so that their errors cancel.
            let remainder = FxBuildHasher.hash_one((&row.label, total.to_bits())) % step_ns;
            in_steps(course, step_ns, remainder).map(move |(column, steps)| (column, part as u32, steps))
        });
        OverviewRow {
            label: row.label.clone(),
            process: row.process.0,
            pid: definitions.processes[row.process].pid,
            rank: definitions.processes[row.process].rank,
            processes: row.processes,
            job: row.job,
            is_brief: row.is_brief,
            is_device: row.is_device(),
            shares: percentages(&by_category, grid.column_ns),
            totals,
            course: course.collect(),
            step_ns,
        }
    }
}

/// The columns in which the sum of `course` passes a multiple of `step_ns`, and how many it passes.
fn in_steps(
    mut course: Vec<(u32, f64)>,
    step_ns: Nanos,
    remainder: Nanos,
) -> impl Iterator<Item = (u32, u64)> {
    course.sort_by_key(|(column, _)| *column);
    let mut carried = remainder as f64;
    course.into_iter().filter_map(move |(column, ns)| {
        let steps = ((carried + ns) / step_ns as f64).floor();
        carried += ns - steps * step_ns as f64;
        (steps >= 1.0).then_some((column, steps as u64))
    })
}

/// A full column is one in which as many threads lived as ever did.
fn percentages(by_category: &[Vec<f64>], column_ns: Nanos) -> Vec<Vec<u8>> {
    let sums = (0..by_category[0].len()).map(|column| by_category.iter().map(|it| it[column]).sum());
    let full = sums.fold(column_ns as f64, f64::max);
    let shares = |times: &Vec<f64>| {
        let shares = Vec::from_iter(times.iter().map(|ns| (100.0 * ns / full).round() as u8));
        if shares.iter().all(|&share| share == 0) { Vec::new() } else { shares }
    };
    by_category.iter().map(shares).collect()
}
