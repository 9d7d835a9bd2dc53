//! Links, and how well their model predicts.

use weft_analysis::link::{Costs, Direction, Link, Validation};

use crate::document::{CELL, Table};
use crate::safe;

pub(super) fn gb_per_s(costs: &Costs, direction: Direction, pinned: bool) -> String {
    let rate = costs.gb_per_s(direction, pinned);
    format!("{rate:.*}", if rate < 1.0 { 3 } else { 1 })
}

/// A table of the rates that large copies reach on each link.
pub fn links(links: &[Link]) -> String {
    let row = |link: &Link| {
        let costs = Costs::new(link, None);
        let kinds = [
            (Direction::H2d, true),
            (Direction::D2h, true),
            (Direction::H2d, false),
            (Direction::D2h, false),
        ];
        let rates = kinds.map(|(direction, pinned)| gb_per_s(&costs, direction, pinned));
        [link.name.clone()].into_iter().chain(rates).chain([link.description.clone()])
    };
    let headers = ["Link", ">Pinned h2d", ">d2h", ">Pageable h2d", ">d2h", ""];
    let assumed = links.iter().any(|link| link.values().all(|(key, _)| !key.ends_with("staging_gb_per_s")));
    let caveat = if assumed { " Pageable rates assume a host that stages at 10 GB/s." } else { "" };
    format!(
        "{}Rates are GB/s, for large copies.{caveat}\n",
        Table::new(headers, links.iter().map(row)).text("", CELL)
    )
}

/// The errors, then every input of the model.
pub fn validation(Validation { source, target, accuracy }: &Validation) -> String {
    let percent = |share: f64| format!("{:.1}%", 100.0 * share);
    let errors = accuracy.iter().map(|it| {
        let figures = [it.rows.to_string(), percent(it.time_weighted_error), percent(it.mean_relative_error)];
        [it.memory.into(), it.direction.into()].into_iter().chain(figures)
    });
    let errors =
        Table::new(["Memory", "Direction", ">Rows", ">Time-weighted error", ">Mean relative error"], errors);
    let inputs = [source, target].into_iter().flat_map(|link| {
        link.values().map(|(key, it)| {
            [link.name.clone(), key.into(), it.value.to_string(), it.basis.name().into(), it.note.clone()]
        })
    });
    let inputs = Table::new(["Machine", "Input", ">Value", "Basis", ""], inputs);
    let (from, to) = (safe(&source.name), safe(&target.name));
    format!(
        "Copies on {to}, predicted from those on {from}\n\n{}\n{}",
        errors.text("  ", CELL),
        inputs.text("  ", CELL)
    )
}
