//! The flags that say how much of a recording to keep, and the output that they lead to.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;
use std::time::Duration;

use anyhow::Context;
use weft_live::{Hooks, Keep, Limits, Output};
use weft_proto::nanos;

use super::destination;
use crate::input::parse_duration;

/// The least `--max-size`: the model alone needs about half of it.
const MIN_SIZE: u64 = 100_000;

/// How much of a recording to keep.
#[derive(clap::Args, Clone, Default)]
#[group(id = "keep")]
pub struct Options {
    /// Keep no events, only the activity graph and the report's totals, whose size does not grow with time
    #[arg(long, conflicts_with_all = ["max_size", "flight"])]
    no_trace: bool,
    /// Past this size (such as 2G), go on as with --no-trace. With --flight, the most memory to use
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    max_size: Option<u64>,
    /// Keep only the last TIME (such as 30s), and write it on SIGUSR1, on --trigger and at the end
    #[arg(long, value_name = "TIME", value_parser = parse_span)]
    flight: Option<Duration>,
    /// Write the flight recording when a call lasts longer than this
    #[arg(long, value_name = "TIME", value_parser = parse_span, requires = "flight")]
    trigger: Option<Duration>,
}

impl Options {
    /// Whether every event goes straight to the file.
    pub fn is_plain(&self) -> bool {
        !self.no_trace && self.max_size.is_none() && self.flight.is_none()
    }

    /// Whether events stay in memory until they are asked for.
    pub fn is_flight(&self) -> bool {
        self.flight.is_some()
    }

    fn keep(&self) -> Keep {
        match (self.flight, self.max_size) {
            (Some(window), bytes) => Keep::Flight(Limits {
                window: nanos(window),
                trigger: self.trigger.map(nanos),
                bytes: bytes.unwrap_or(Limits::DEFAULT_BYTES),
            }),
            (None, Some(bytes)) => Keep::UpTo(bytes),
            (None, None) if self.no_trace => Keep::Summary,
            (None, None) => Keep::All,
        }
    }

    /// Starts writing to `file`, which is empty and is called `path`.
    pub fn open(&self, file: File, path: &Path) -> anyhow::Result<Output> {
        let mut hooks = Hooks::default();
        hooks.create = destination::create_new;
        hooks.announce = announce;
        if self.is_flight() {
            signal_hook::flag::register(signal_hook::consts::SIGUSR1, hooks.dump_request.clone())
                .context("cannot listen for SIGUSR1")?;
        }
        Ok(Output::open(file, path, self.keep(), hooks)?)
    }
}

/// Tells the user something at once. A job that outlives its terminal must not fail over that.
fn announce(text: &str) {
    let _ = writeln!(io::stderr(), "weft: {text}");
}

fn parse_span(text: &str) -> Result<Duration, String> {
    let span = parse_duration(text)?;
    if span.is_zero() {
        Err("this must be longer than zero; write it like 500ms or 30s".into())
    } else {
        Ok(span)
    }
}

fn parse_size(text: &str) -> Result<u64, String> {
    let text = text.trim().to_ascii_lowercase();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let unit = unit.strip_suffix('b').unwrap_or(unit);
    let (unit, base) =
        unit.strip_suffix('i').filter(|unit| !unit.is_empty()).map_or((unit, 1e3), |u| (u, 1024.0));
    let power = ["", "k", "m", "g", "t"].iter().position(|known| *known == unit);
    match number.trim().parse::<f64>().ok().zip(power).map(|(n, power)| n * f64::powi(base, power as i32)) {
        Some(bytes) if bytes >= MIN_SIZE as f64 => Ok(bytes as u64),
        Some(_) => Err("this is too small to hold anything; give at least 100k".into()),
        None => Err("this is not a size; write it like 500M or 2G".into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_people_write_them() {
        let sizes = ["2G", "2gb", " 1.5 M ", "1MiB", "1Mi", "100000", "100000B"]
            .map(|text| parse_size(text).unwrap());
        assert_eq!(sizes, [2_000_000_000, 2_000_000_000, 1_500_000, 1 << 20, 1 << 20, 100_000, 100_000]);
        assert!(
            ["", "G", "-2G", "2X", "2", "nan", "inf", "2i", "2é"]
                .iter()
                .all(|text| parse_size(text).is_err())
        );
    }
}
