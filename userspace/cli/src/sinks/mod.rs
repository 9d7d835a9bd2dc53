//! Where a recording goes: a plain file, the online model, or the flight recorder.

mod background;
mod catalog;
mod dump;
mod flight;
mod modelled;
mod open_calls;
mod slots;
#[cfg(test)]
mod tests;
mod window;

use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Context;
use weft_proto::{Chunk, FileSink, Nanos, Sink};

use crate::input::parse_duration;
use background::Background;
use flight::{Creator, Flight};
use modelled::Modelled;

/// The least `--max-size`: the model alone needs about half of it.
const MIN_SIZE: u64 = 100_000;

/// How much of a recording to keep.
#[derive(clap::Args, Clone, Default)]
#[group(id = "sinks")]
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
}

/// Takes a recording. Its files are complete once it has taken the closing chunk.
pub struct Output {
    route: Route,
    creator: Arc<Mutex<Option<Creator>>>,
}

enum Route {
    Plain(FileSink<File>),
    Processed(Background),
}

/// Starts writing to `file`, which is empty and is called `path`.
pub fn open(file: File, path: &Path, options: &Options) -> anyhow::Result<Output> {
    let creator = Arc::new(Mutex::new(None));
    if options.is_plain() {
        return Ok(Output { route: Route::Plain(FileSink::new(file)), creator });
    }
    anyhow::ensure!(
        file.metadata().is_ok_and(|file| file.is_file()),
        "{} is not a regular file, and --no-trace, --max-size and --flight rewrite their output in place.\n\
         Give -o a file's path.",
        path.display()
    );
    let nanos = |time: Duration| Nanos::try_from(time.as_nanos()).unwrap_or(Nanos::MAX);
    let stage = match options.flight {
        Some(window) => {
            let limits = flight::Limits {
                window: nanos(window),
                trigger: options.trigger.map(nanos),
                bytes: options.max_size.unwrap_or(flight::DEFAULT_BYTES),
            };
            let flight = Flight::new(file, path, limits, creator.clone());
            let signal = signal_hook::flag::register(signal_hook::consts::SIGUSR1, flight.request());
            signal.context("cannot listen for SIGUSR1")?;
            Background::start(flight)
        }
        None => Background::start(Modelled::new(file, options.max_size)),
    };
    Ok(Output { route: Route::Processed(stage.context("cannot start a thread for the output")?), creator })
}

impl Output {
    /// Says how to create the files of a flight recorder's second and later dumps.
    pub fn create_files_with(&mut self, create: impl FnMut(&Path) -> io::Result<File> + Send + 'static) {
        if let Ok(mut creator) = self.creator.lock() {
            *creator = Some(Box::new(create));
        }
    }

    /// Lines for the closing summary, on what the files hold. None for a plain trace.
    pub fn summary(&self) -> Vec<String> {
        match &self.route {
            Route::Plain(_) => Vec::new(),
            Route::Processed(stage) => stage.summary().to_vec(),
        }
    }
}

impl Sink for Output {
    fn accept(&mut self, chunk: Chunk) -> io::Result<()> {
        match &mut self.route {
            Route::Plain(file) => file.accept(chunk),
            Route::Processed(stage) => stage.accept(chunk),
        }
    }
}

/// Tells the user something at once. A job that outlives its terminal must not fail over that.
fn announce(text: &str) {
    use io::Write;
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
