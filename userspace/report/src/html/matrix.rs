//! Who sent how much to whom.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use weft_analysis::summary::{MessageRow, MessageSizes, Report};

use super::chart::{self, WIDTH};
use super::{Page, put, share, sum};
use crate::units;

/// With more ranks than this, a cell stands for a block of them.
const MAX_CELLS: u64 = 64;

pub(super) fn section(page: &mut Page, report: &Report) {
    let Some(highest) = report.messages.iter().map(|row| row.from.max(row.to)).max() else { return };
    let ranks =
        u64::from(report.processes.iter().filter_map(|process| process.rank).fold(highest, u32::max)) + 1;
    let block = ranks.div_ceil(MAX_CELLS).next_power_of_two();
    let mut cells = BTreeMap::<_, [u64; 2]>::new();
    for row in &report.messages {
        let cell = cells.entry([row.from, row.to].map(|rank| u64::from(rank) / block)).or_default();
        *cell = [cell[0].saturating_add(row.bytes), cell[1].saturating_add(row.count)];
    }
    let matrix = Matrix { ranks, block, side: (ranks as f64 * 64.0).clamp(160.0, 384.0), cells };
    let mut svg = chart::open_svg(WIDTH, matrix.side + 92.0);
    matrix.draw(&mut svg, 70.0, 0, "Bytes", units::bytes);
    matrix.draw(&mut svg, matrix.side + 200.0, 1, "Messages", units::count);
    let blocks = if block > 1 {
        format!(" A cell sums {block} senders and {block} receivers.")
    } else {
        String::new()
    };
    let caption = format!("Point-to-point traffic, from the rank on the left to the one on top.{blocks}");
    page.section("Messages").figure(&(svg + "</svg>"), &caption);

    let mut pairs: Vec<_> = report.messages.iter().collect();
    pairs.sort_by_key(|row| Reverse((row.bytes, row.count)));
    let cells = |row: &&MessageRow| {
        let sized = row.count.saturating_sub(row.unknown_sizes);
        let mean = row.bytes.checked_div(sized).map_or("unknown".into(), units::bytes);
        let least = if row.unknown_sizes > 0 { "at least " } else { "" };
        [
            format!("rank {} to rank {}", row.from, row.to),
            units::count(row.count),
            format!("{least}{}", units::bytes(row.bytes)),
            mean,
        ]
    };
    page.rows(&["Pair", ">Messages", ">Bytes", ">Mean size"], pairs.iter().map(cells), "lighter pairs");
    sizes(page, report);
}

struct Matrix {
    ranks: u64,
    block: u64,
    side: f64,
    /// Bytes and messages, by the sender's and the receiver's block.
    cells: BTreeMap<[u64; 2], [u64; 2]>,
}

impl Matrix {
    fn draw(&self, svg: &mut String, left: f64, measure: usize, title: &str, unit: fn(u64) -> String) {
        let (count, top) = (self.ranks.div_ceil(self.block), 44.0);
        let size = self.side / count as f64;
        let most = self.cells.values().map(|cell| cell[measure]).max().unwrap_or(0).max(1);
        // The square root keeps light traffic visible beside heavy.
        let colour = |part: f64| chart::shade(0.1 + 0.9 * part.sqrt());
        let name = |index: u64| match (index * self.block, ((index + 1) * self.block).min(self.ranks) - 1) {
            (first, last) if first == last => format!("rank {first}"),
            (first, last) => format!("ranks {first}-{last}"),
        };
        chart::label(svg, (left + self.side / 2.0, 14.0), "middle", title);
        chart::block(svg, [left, top, self.side, self.side], chart::WASH, "none");
        for (&[from, to], cell) in &self.cells {
            let tip = format!("{} to {}: {}", name(from), name(to), unit(cell[measure]));
            let area = [left + to as f64 * size, top + from as f64 * size, size, size];
            chart::block(svg, area, &colour(cell[measure] as f64 / most as f64), &tip);
            if size >= 60.0 {
                let ink = if cell[measure] > most / 3 { "#fff" } else { "inherit" };
                put!(*svg, "<g fill=\"{ink}\">");
                chart::label(
                    svg,
                    (area[0] + size / 2.0, area[1] + size / 2.0 + 4.0),
                    "middle",
                    &unit(cell[measure]),
                );
                svg.push_str("</g>");
            }
        }
        for index in (0..count).step_by(count.div_ceil(8) as usize) {
            let (middle, rank) = ((index as f64 + 0.5) * size, (index * self.block).to_string());
            chart::label(svg, (left + middle, top - 6.0), "middle", &rank);
            chart::label(svg, (left - 6.0, top + middle + 4.0), "end", &rank);
        }
        let (y, step) = (top + self.side + 12.0, self.side / 16.0);
        for index in 0..16 {
            let part = (f64::from(index) / 15.0).powi(2);
            chart::block(
                svg,
                [left + f64::from(index) * step, y, step + 0.3, 9.0],
                &colour(part),
                &unit((part * most as f64) as u64),
            );
        }
        for (place, anchor, value) in [(0.0, "start", 0), (0.5, "middle", most / 4), (1.0, "end", most)] {
            chart::label(svg, (left + place * self.side, y + 24.0), anchor, &unit(value));
        }
    }
}

fn sizes(page: &mut Page, report: &Report) {
    let all = sum(report.message_sizes.iter().map(|row| row.count));
    let bar = |row: &MessageSizes| chart::Bar {
        label: row.range(),
        values: vec![row.count as f64],
        range: None,
        text: format!(
            "{} ({}), {}",
            units::count(row.count),
            units::percent(share(row.count, all)),
            units::bytes(row.bytes)
        ),
    };
    if all > 0 {
        let bars = Vec::from_iter(report.message_sizes.iter().map(bar));
        page.heading("Message sizes")
            .figure(&chart::bars(&[], &bars), "How many messages had each size, and their bytes.");
    }
}
