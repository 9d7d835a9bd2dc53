//! Adds up the samples of the program's own code by source line, and by loop.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use weft_model::Scope;
use weft_proto::schema::Location;
use weft_proto::*;

use super::mix::Mix;
use crate::diagnosis::callers::is_system;
use crate::diagnosis::profile::{Profile, sample_period};
use crate::diagnosis::tallies::add;
use crate::summary::LineRow;

const MAX_LINES: usize = 500;
const MAX_LOOPS: usize = 100;

/// The innermost of `places`, in the module `id`, that is a line of the program's own.
fn own<'a>(places: &'a [Location], id: ModuleId, definitions: &Definitions) -> Option<&'a Location> {
    places.iter().find(|at| at.line != 0 && !is_system(id, &at.file, definitions))
}

/// The line that a sample of `stack` counts for, and whether it was in a library that this line calls.
fn line_of(stack: StackId, definitions: &Definitions) -> Option<(&Location, bool)> {
    definitions.frames_of(stack).enumerate().find_map(|(depth, frame)| {
        let module = definitions.frames[frame].module_id();
        Some((own(definitions.sampled_locations(frame), module, definitions)?, depth > 0))
    })
}

/// The line of the innermost loop that a sample of `stack` is in.
pub(crate) fn loop_of(stack: StackId, definitions: &Definitions) -> Option<&Location> {
    let frame = definitions.stacks[stack].frame_id();
    own(
        &definitions.instructions.get(&frame)?.loop_locations,
        definitions.frames[frame].module_id(),
        definitions,
    )
}

#[derive(Default)]
struct Sums<'a>(BTreeMap<(&'a str, u32, &'a str), (LineRow, Mix)>);

impl<'a> Sums<'a> {
    fn of(&mut self, at: &'a Location) -> &mut (LineRow, Mix) {
        self.0.entry((&at.file, at.line, &at.function)).or_default()
    }

    fn rows(self, most: usize) -> Vec<LineRow> {
        let mut sums = Vec::from_iter(self.0);
        sums.sort_by_key(|(_, (row, _))| Reverse(row.self_ns));
        let row = |((file, line, function), (row, mix)): ((&str, u32, &str), (LineRow, Mix))| {
            let (bound, instructions) = (mix.bound(), mix.instructions());
            LineRow { function: function.into(), file: file.into(), line, bound, instructions, ..row }
        };
        sums.into_iter().take(most).map(row).collect()
    }
}

/// The lines and the loops, hottest first.
pub(crate) fn tables(profile: &Profile, definitions: &Definitions) -> [Vec<LineRow>; 2] {
    let (mut lines, mut loops) = (Sums::default(), Sums::default());
    let in_runtime = |stack| {
        let frame = &definitions.frames[definitions.stacks[stack].frame_id()];
        definitions.modules[frame.module_id()].runtime() != Api::Unknown
    };
    for (&(thread, scope), stacks) in &profile.samples {
        // Where calls went unseen, only the stack tells the program's code from a runtime's.
        let is_own =
            |stack| matches!(scope, Scope::Code { .. }) || scope == Scope::Unknown && !in_runtime(stack);
        for (&stack, &counts) in stacks.iter().filter(|(stack, _)| is_own(**stack)) {
            let ns = counts.0.saturating_mul(sample_period(thread, definitions));
            let book = |(row, mix): &mut (LineRow, Mix), in_library: bool| {
                add(&mut row.self_ns, ns);
                add(&mut row.library_ns, if in_library { ns } else { 0 });
                mix.add(stack, counts, definitions);
            };
            line_of(stack, definitions)
                .into_iter()
                .for_each(|(at, in_library)| book(lines.of(at), in_library));
            loop_of(stack, definitions).into_iter().for_each(|at| book(loops.of(at), false));
        }
    }
    [lines.rows(MAX_LINES), loops.rows(MAX_LOOPS)]
}
