//! A snapshot on a terminal.

use ratatui::Frame;
use ratatui::layout::{Constraint, Layout};
use ratatui::style::{Color, Stylize};
use ratatui::text::{Line, Span};
use ratatui::widgets::{Paragraph, Wrap};
use weft_live::top::{Process, Snapshot};

use super::text;

/// How many cells a process's bar has.
const BAR: usize = 12;
/// Narrower terminals get no bars.
const WIDTH_FOR_BARS: u16 = 110;
/// Narrower terminals get calls and kernels below one another.
const WIDTH_FOR_TWO_LISTS: u16 = 102;
const HOT_ROWS: usize = 4;

/// What the user has chosen to see.
#[derive(Clone, Copy, Default)]
pub struct View {
    /// How many rows are scrolled past.
    pub scroll: usize,
    /// Whether processes are grouped by stack.
    pub by_stack: bool,
}

/// Each part has a letter of its own, for terminals and readers without colour.
fn bar(process: &Process) -> Vec<Span<'static>> {
    let time = process.time.unwrap_or_default();
    let parts = [
        (time.compute, "#", Color::Green),
        (time.mpi, "m", Color::Red),
        (time.openmp, "o", Color::Yellow),
        (time.opencl, "d", Color::Blue),
    ];
    let (mut spans, mut sum, mut drawn) = (vec![Span::raw("  ")], 0.0, 0);
    for (share, letter, colour) in parts {
        sum += share;
        let end = ((sum * BAR as f64).round() as usize).clamp(drawn, BAR);
        spans.push(letter.repeat(end - drawn).fg(colour));
        drawn = end;
    }
    spans.push(Span::raw(" ".repeat(BAR - drawn)));
    spans
}

fn hottest(snapshot: &Snapshot, width: u16) -> Vec<Line<'static>> {
    let first = if snapshot.is_plain() {
        ("HOTTEST FILES", &snapshot.files)
    } else {
        ("HOTTEST CALLS", &snapshot.calls)
    };
    let lists = [first, ("HOTTEST KERNELS", &snapshot.kernels)];
    let lists = lists.into_iter().filter(|(_, rows)| !rows.is_empty()).map(|(title, rows)| {
        let rows =
            rows.iter().take(HOT_ROWS).map(|row| Span::raw(format!("{:<52}", text::hot(snapshot, row))));
        std::iter::once(format!("{title:<52}").bold()).chain(rows).collect::<Vec<_>>()
    });
    let lists: Vec<_> = lists.collect();
    if width < WIDTH_FOR_TWO_LISTS {
        return lists.into_iter().flatten().map(Line::from).collect();
    }
    let cell = |list: &Vec<Span<'static>>, row: usize| {
        list.get(row).cloned().unwrap_or_else(|| " ".repeat(52).into())
    };
    (0..lists.iter().map(Vec::len).max().unwrap_or(0))
        .map(|row| lists.iter().map(|list| cell(list, row)).collect())
        .collect()
}

/// Draws `snapshot`, and keeps `view` from scrolling past its end.
pub fn draw(frame: &mut Frame, snapshot: &Snapshot, view: &mut View) {
    let width = frame.area().width;
    // A line that is broken between words can take one more row than its length says.
    let rows_of = |line: &String| match line.chars().count().div_ceil(width.max(1).into()) {
        0 | 1 => 1,
        rows => rows + 1,
    };
    let height = |lines: &[String], most: usize| {
        Constraint::Length(lines.iter().map(rows_of).sum::<usize>().min(most) as u16)
    };
    let (verdicts, notes, hot) = (text::verdicts(snapshot), text::notes(snapshot), hottest(snapshot, width));
    let [top, verdict_area, heading, table, hot_area, note_area, keys] = Layout::vertical([
        Constraint::Length(1),
        height(&verdicts, 6),
        Constraint::Length(1),
        Constraint::Min(2),
        Constraint::Length(hot.len() as u16),
        height(&notes, 4),
        Constraint::Length(1),
    ])
    .areas(frame.area());
    let wrapped = |lines: Vec<String>| Paragraph::new(lines.join("\n")).wrap(Wrap { trim: true });

    let has_bars = width >= WIDTH_FOR_BARS;
    let stacks = if view.by_stack { text::stacks(snapshot) } else { Vec::new() };
    let count = if view.by_stack { 2 * stacks.len() } else { snapshot.processes.len() };
    view.scroll = view.scroll.min(count.saturating_sub(table.height.into()));
    let row = |index: usize| match stacks.get(index / 2) {
        Some([heading, _]) if index.is_multiple_of(2) => Line::from(heading.clone()).bold(),
        Some([_, stack]) => Line::from(format!("    {stack}")),
        None => {
            let process = &snapshot.processes[index];
            let mut line = Line::from(text::align(&text::figures(snapshot, process)));
            line.extend(if has_bars { bar(process) } else { Vec::new() });
            line.push_span(format!("  {}", text::doing(snapshot, process)));
            line
        }
    };
    let titles = match (view.by_stack, has_bars) {
        (true, _) => "BY STACK".into(),
        (_, true) => format!("{}  {:BAR$}  NOW", text::align(&text::columns(snapshot)), "TIME"),
        (_, false) => format!("{}  NOW", text::align(&text::columns(snapshot))),
    };
    frame.render_widget(Line::from(format!("weft top   {}", text::headline(snapshot))).bold(), top);
    frame.render_widget(wrapped(verdicts).yellow(), verdict_area);
    frame.render_widget(Line::from(titles).reversed(), heading);
    frame.render_widget(
        Paragraph::new((view.scroll..count).take(table.height.into()).map(row).collect::<Vec<_>>()),
        table,
    );
    frame.render_widget(Paragraph::new(hot), hot_area);
    frame.render_widget(wrapped(notes).dim(), note_area);
    let help = format!(
        "q quit   s {}   ↑↓ scroll   watched for {} s",
        if view.by_stack { "ranks" } else { "stacks" },
        snapshot.watched_ns / 1_000_000_000
    );
    frame.render_widget(Line::from(help).dim(), keys);
}
