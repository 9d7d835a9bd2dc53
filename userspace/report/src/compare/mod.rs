//! Presents a comparison of runs. Text and HTML show the same content.

mod content;
mod plots;

use weft_analysis::compare::Comparison;

use crate::document::{self, Limit, Table};
use crate::fit;
use crate::html::Page;

/// The most rows of one list in the terminal. JSON has them all.
const TEXT_ROWS: usize = 10;
const HTML_ROWS: usize = 100;

/// Aligned columns for a terminal. A header that starts with `>` is right-aligned, and cells are made safe.
pub fn columns(headers: &[impl AsRef<str>], rows: &[Vec<String>]) -> String {
    Table::new(headers, rows.to_vec()).text("", Limit::Cell(usize::MAX))
}

/// `comparison` for a terminal.
pub fn text(comparison: &Comparison) -> String {
    document::text(content::of(comparison, TEXT_ROWS))
}

/// `comparison` as one offline page.
pub fn html(comparison: &Comparison) -> String {
    let names: Vec<_> = comparison.runs.iter().map(|run| run.name.as_str()).collect();
    document::html(
        Page::new("weft compare", &fit(&names.join(", "), 200)),
        content::of(comparison, HTML_ROWS),
    )
}

#[cfg(test)]
mod tests {
    use weft_analysis::compare::{Options, Run, compare};
    use weft_analysis::{Rules, analyse};
    use weft_proto::{Builder, Kind};

    use super::*;

    #[test]
    fn names_from_traces_stay_text() {
        let name = "<script>\x1b[2J";
        let run = |samples: u64| {
            let mut builder = Builder::default();
            (builder.host.sample_period_ns, builder.host.name) = (1000, format!("{name}{samples}"));
            let (thread, frame) = (builder.process(name, None), builder.frame(name, name, 1));
            let stack = builder.stack(&[frame]);
            (1..=samples).for_each(|at| {
                builder.event(at * 1000, thread, Kind::Sample { stack, cpu: 0, in_kernel: false })
            });
            let trace = builder.build();
            Run::new(name, &trace, analyse(&trace, &Rules::default()).unwrap())
        };
        let comparison = compare(vec![run(100), run(200)], Options::default());
        let (text, html) = (text(&comparison), html(&comparison));
        assert!(
            text.contains("Functions") && text.contains("<script>\\u{1b}[2J") && !text.contains('\x1b'),
            "{text}"
        );
        assert!(html.contains("&lt;script&gt;") && !html.contains("<script") && !html.contains('\x1b'));
    }
}
