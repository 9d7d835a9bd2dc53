//! What a verb says, as blocks that can be rendered for a terminal or as a page.

mod table;

pub(crate) use self::table::{Limit, Table};
use crate::html::{Page, chart};
use crate::safe;

/// The widest cell of a table in a terminal.
pub(crate) const WIDEST_CELL: usize = 72;
pub(crate) const CELL: Limit = Limit::Cell(WIDEST_CELL);
const BAR_WIDTH: f64 = 40.0;

pub(crate) enum Block {
    Section(String),
    Sentence(String),
    /// What the reader should know of a result, and what they must not miss.
    Note(String),
    Warning(String),
    Table(Table),
    /// A caption, and bars of one value each.
    Bars(&'static str, Vec<chart::Bar>),
    /// SVG and its caption. A terminal does not show it.
    Figure(String, String),
}

fn bars(caption: &str, bars: Vec<chart::Bar>) -> Table {
    let longest = bars.iter().map(|bar| bar.values[0]).fold(f64::MIN_POSITIVE, f64::max);
    let row = |bar: chart::Bar| {
        [bar.label, "█".repeat((bar.values[0] / longest * BAR_WIDTH).round() as usize), bar.text]
    };
    Table::new(["", caption, ""], bars.into_iter().map(row))
}

/// `blocks` for a terminal. Sections and tables stand apart from what is around them.
pub(crate) fn text(blocks: Vec<Block>) -> String {
    let (mut text, mut follows_heading, mut follows_table) = (String::new(), true, false);
    for block in blocks {
        let (is_heading, is_table) =
            (matches!(block, Block::Section(_)), matches!(block, Block::Table(_) | Block::Bars(..)));
        let lines = match block {
            Block::Section(title) => format!("{}\n", safe(&title)),
            Block::Sentence(sentence) => format!("  {}\n", safe(&sentence)),
            Block::Note(note) => format!("  Note: {}\n", safe(&note)),
            Block::Warning(warning) => format!("  Warning: {}\n", safe(&warning)),
            Block::Table(table) => table.text("  ", CELL),
            Block::Bars(caption, values) => bars(caption, values).text("  ", CELL),
            Block::Figure(..) => continue,
        };
        let stands_apart = is_heading || follows_table || is_table && !follows_heading;
        text += if stands_apart && !text.is_empty() { "\n" } else { "" };
        text += &lines;
        (follows_heading, follows_table) = (is_heading, is_table);
    }
    text
}

/// `blocks` as the body of `page`.
pub(crate) fn html(mut page: Page, blocks: Vec<Block>) -> String {
    for block in blocks {
        match block {
            Block::Section(title) => page.section(&title),
            Block::Sentence(sentence) => page.paragraph(&sentence),
            Block::Note(text) | Block::Warning(text) => page.warning(&text),
            Block::Table(table) => {
                page.table(&Vec::from_iter(table.headers.iter().map(String::as_str)), table.rows)
            }
            Block::Bars(caption, bars) => page.figure(&chart::bars(&[], &bars), caption),
            Block::Figure(svg, caption) => page.figure(&svg, &caption),
        };
    }
    page.finish()
}
