//! One row for each rank above all the details, which says what that rank was doing.

use std::io::{self, Write};

use weft_analysis::states::{Category, States, SummaryRow};
use weft_analysis::units;
use weft_proto::Nanos;

use super::Canvas;
use super::tracks::Row;

/// About the most slices that all rows have. They take a fifth of what a browser can load.
const MOST_SPANS: usize = 600_000;

#[derive(Default)]
pub(super) struct Summary {
    rows: Vec<SummaryRow>,
    /// What the reader must know of them.
    notes: Vec<String>,
}

impl Summary {
    pub fn of(states: &States) -> Result<Self, weft_analysis::Error> {
        let (rows, mut notes) = (states.summary(MOST_SPANS)?, states.caveats());
        if let Some(window) = rows.iter().find_map(|row| row.window_ns).map(units::duration) {
            notes.push(format!("Short slices below are summed by name over each {window}, so their order there is not the real one."));
        }
        if let count @ 1.. = states.threads_without_summary() {
            notes.push(format!(
                "Brief or surplus threads have no summary row ({count}). Only a timeline's details show them."
            ));
        }
        Ok(Self { rows, notes })
    }
}

pub(super) fn draw(
    canvas: &mut Canvas,
    Summary { rows, notes }: &Summary,
    out: &mut impl Write,
) -> io::Result<()> {
    canvas.order_processes();
    for (place, row) in (0..).zip(rows) {
        let track = canvas.summary_row(place, row.process, &row.label);
        let label = |(category, name): &(Category, String)| {
            canvas.packets.label(&format!("summary: {}", category.name()), name)
        };
        let labels = Vec::from_iter(row.names.iter().map(label));
        let window = row.window_ns.map(units::duration).unwrap_or_default();
        for span in &row.spans {
            if span.is_sum {
                canvas.packets.text("summed over", &window);
            }
            canvas.packets.slice(track, (span.from, span.to), labels[span.name]);
            canvas.packets.drain_batch(out)?;
        }
    }
    notes.iter().for_each(|note| notice(canvas, note));
    Ok(())
}

fn notice(canvas: &mut Canvas, text: &str) {
    let (track, label) = (canvas.lane(Row::Notice, canvas.span), canvas.packets.label("weft", text));
    canvas.packets.slice(track, canvas.span, label);
}

/// Says that the details are left out and how to get those of `range`, and returns the same for the terminal.
pub(super) fn draw_notice(canvas: &mut Canvas, (from, to): (Nanos, Nanos)) -> String {
    let unit = 10u64.pow((to.saturating_sub(from) / 10).max(1).ilog10());
    let seconds = |time: Nanos| (time.saturating_sub(canvas.trace.whole_span().0) / unit * unit) as f64 / 1e9;
    let range = format!("--from {}s --to {}s", seconds(from), seconds(to.max(from + unit)));
    notice(
        canvas,
        &format!(
            "Too large for a browser, so only the summary is here. For calls and arrows, export a range, such as {range}"
        ),
    );
    format!(
        "this timeline is too large for a browser, so it has only the summary rows.\n\
         For the details, choose a range such as {range}, or fewer --ranks. `weft export --full` writes them all."
    )
}
