//! When the devices were busy, and with what.

use weft_analysis::summary::{CommandRow, DeviceRow, Report};

use super::chart::{self, WIDTH};
use super::names::ShortNames;
use super::tables::grouped;
use super::{Page, share, sum, who};
use crate::units;

/// With more devices than this, a strip is the mean of several.
const MAX_STRIPS: usize = 32;
const MAX_STEPS: usize = 200;

pub(super) fn section(page: &mut Page, report: &Report, names: &ShortNames) {
    if report.device_commands.is_empty() {
        return;
    }
    page.section("Devices");
    crate::devices::account(report).into_iter().for_each(|text| _ = page.paragraph(&text));
    let mut devices: Vec<_> = report.devices.iter().filter(|device| !device.activity.is_empty()).collect();
    devices.sort_by_key(|device| (device.rank.is_none(), device.rank, device.pid));
    if !devices.is_empty() {
        let caption = format!(
            "How busy each device was through the recording. The first is called {}.",
            devices[0].name
        );
        page.figure(&strips(&devices, report.duration_ns), &caption);
    }
    page.top_rows(crate::devices::devices(report), "devices");
    page.top_rows(crate::devices::collectives(report), "collectives");
    let time = |row: &CommandRow| row.device_ns.unwrap_or(0);
    let groups = grouped(&report.device_commands, |row| (&row.name, &row.kind, &row.timing), time);
    let cells = |(rows, total): &(Vec<&CommandRow>, u64)| {
        let (first, bytes) = (rows[0], sum(rows.iter().map(|row| row.bytes)));
        let (timed, bound) = (rows.iter().any(|row| row.device_ns.is_some()), first.timing == "bound");
        let rate = (bytes > 0 && *total > 0 && !bound)
            .then(|| units::bytes((1e9 * share(bytes, *total)) as u64) + "/s");
        [
            names.get(&first.name),
            first.kind.clone(),
            units::count(sum(rows.iter().map(|row| row.count))),
            if timed {
                format!("{}{}", if bound { "at most " } else { "" }, units::duration(*total))
            } else {
                "unknown".into()
            },
            if bytes > 0 { units::bytes(bytes) } else { String::new() },
            rate.unwrap_or_default(),
        ]
    };
    page.rows(
        &["Command", "Kind", ">Count", ">Device time", ">Bytes", ">Rate"],
        groups.iter().map(cells),
        "shorter commands",
    );
}

/// The mean of the part of `device`'s activity that falls in `step` of `steps`.
fn busy(device: &DeviceRow, step: usize, steps: usize) -> f64 {
    let first = step * device.activity.len() / steps;
    let parts = &device.activity[first..((step + 1) * device.activity.len() / steps).max(first + 1)];
    parts.iter().map(|&part| f64::from(part)).filter(|part| part.is_finite()).sum::<f64>()
        / parts.len() as f64
}

fn strips(devices: &[&DeviceRow], duration_ns: u64) -> String {
    let groups = devices.chunks(devices.len().div_ceil(MAX_STRIPS));
    let (left, right, row) = (130.0, WIDTH - 90.0, if groups.len() > 8 { 16.0 } else { 40.0 });
    let (bottom, steps) = (groups.len() as f64 * row, devices[0].activity.len().min(MAX_STEPS));
    let (mut svg, width) = (chart::open_svg(WIDTH, bottom + 22.0), (right - left) / steps as f64);
    for (index, group) in groups.enumerate() {
        let (y, height) = (index as f64 * row, row - 3.0);
        let more = if group.len() > 1 { format!(" +{}", group.len() - 1) } else { String::new() };
        chart::label(
            &mut svg,
            (left - 8.0, y + height / 2.0 + 4.0),
            "end",
            &(who(group[0].rank, group[0].pid) + &more),
        );
        chart::block(&mut svg, [left, y, right - left, height], chart::WASH, &group[0].name);
        let mut outline = format!("M{left} {}", y + height);
        for step in 0..steps {
            let mean = group.iter().map(|device| busy(device, step, steps)).sum::<f64>() / group.len() as f64;
            super::put!(outline, "V{:.1}h{width:.3}", y + height * (1.0 - mean.clamp(0.0, 1.0)));
        }
        super::put!(svg, "<path d=\"{outline}V{}Z\" fill=\"{}\"/>", y + height, chart::PALETTE[0]);
        let mean = group.iter().map(|device| busy(device, 0, 1)).sum::<f64>() / group.len() as f64;
        chart::label(
            &mut svg,
            (right + 8.0, y + height / 2.0 + 4.0),
            "start",
            &format!("{} busy", units::percent(mean)),
        );
    }
    for tick in chart::ticks(0.0, duration_ns.max(1) as f64) {
        let x = left + (right - left) * tick / duration_ns.max(1) as f64;
        chart::rule(&mut svg, (x, bottom - 3.0), (x, bottom + 2.0), chart::SOFT);
        chart::label(&mut svg, (x, bottom + 15.0), "middle", &units::duration(tick as u64));
    }
    svg + "</svg>"
}
