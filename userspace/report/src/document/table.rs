//! A table, and its layout for a terminal.

use crate::{fit, safe};

/// The narrowest that a first column is made, to fit its line.
const MIN_FIRST_COLUMN: usize = 12;

/// What is done about long cells in a terminal.
#[derive(Clone, Copy)]
pub(crate) enum Limit {
    /// Every cell is cut to this width.
    Cell(usize),
    /// The first column is a name, which gives way until the line has this width.
    Line(usize),
}

pub(crate) struct Table {
    /// One that starts with `>` heads a column of figures, which is right-aligned.
    pub headers: Vec<String>,
    pub rows: Vec<Vec<String>>,
}

impl Table {
    pub fn new(
        headers: impl IntoIterator<Item: AsRef<str>>,
        rows: impl IntoIterator<Item: IntoIterator<Item = String>>,
    ) -> Self {
        let rows = rows.into_iter().map(Vec::from_iter).collect();
        Self { headers: headers.into_iter().map(|header| header.as_ref().into()).collect(), rows }
    }

    /// Its lines, with every cell made safe. A column with nothing in it is left out.
    pub fn lines(&self, limit: Limit) -> Vec<String> {
        let titles = self.headers.iter().map(|header| header.trim_start_matches('>').into()).collect();
        let rows = || std::iter::once(&titles).chain(&self.rows);
        let widest =
            |column: usize| rows().filter_map(|row| Some(safe(row.get(column)?).chars().count())).max();
        let mut widths: Vec<_> = (0..self.headers.len()).map(|column| widest(column).unwrap_or(0)).collect();
        match (limit, &mut widths[..]) {
            (Limit::Cell(most), all) => all.iter_mut().for_each(|width| *width = most.min(*width)),
            (Limit::Line(line), [first, others @ ..]) => {
                let room = line.saturating_sub(others.iter().map(|width| width + 2).sum());
                *first = room.min(*first).max(MIN_FIRST_COLUMN);
            }
            (Limit::Line(_), []) => {}
        }
        let line = |row: &Vec<String>| {
            let cells = row.iter().zip(&self.headers).zip(&widths).filter(|(_, width)| **width > 0);
            let padded = cells.map(|((cell, header), &width)| match header.starts_with('>') {
                true => format!("{:>width$}  ", fit(cell, width)),
                false => format!("{:width$}  ", fit(cell, width)),
            });
            padded.collect::<String>().trim_end().to_owned()
        };
        rows().map(line).collect()
    }

    /// The same as one text, with `indent` before each line.
    pub fn text(&self, indent: &str, limit: Limit) -> String {
        self.lines(limit).iter().map(|line| format!("{indent}{line}\n")).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_keep_right_and_names_give_way() {
        let rows = [["a_rather_long_\x1bname", "", "7"], ["b", "", "1,000"]].map(|row| row.map(String::from));
        let table = Table::new(["Name", "", ">n"], rows);
        assert_eq!(table.lines(Limit::Cell(8)), ["Name          n", "a_rathe…      7", "b         1,000"]);
        assert_eq!(table.lines(Limit::Line(25))[1], "a_rather_long_\\…      7");
    }
}
