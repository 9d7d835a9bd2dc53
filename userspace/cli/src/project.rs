//! `weft project`.

use std::collections::HashSet;
use std::io::{IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, bail};
use weft_analysis::link::Link;
use weft_analysis::projection::{Change, Projector, Study};
use weft_analysis::replay::Network;
use weft_export::perfetto;
use weft_proto::Trace;
use weft_report::html::Page;
use weft_report::{projection, safe};

use crate::export::{self, destination};
use crate::input::{Input, parse_duration};
use crate::link::{find, parse_bytes};
use crate::progress;

/// Say how long a run would take with another link, device or network, without a function, or balanced
///
/// Examples:
///   weft project run.weft --link nvlink2-x3
///   weft project run.weft --without rebuild_tables --ideal-network
///   weft project run.weft --balance forces
///   weft project run.weft --link pcie5 --device-speedup 2 --format perfetto -o faster.pftrace
///   weft project a.weft b.weft --weights 3,1 --link pcie4,pcie5,nvlink-c2c --format html -o links.html
#[derive(clap::Args)]
#[command(verbatim_doc_comment)]
pub struct Args {
    #[command(flatten)]
    input: Input,
    /// Put host-device copies on this link: a name from `weft link list`, or a link file. Several are compared
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    link: Vec<PathBuf>,
    /// The link that the run was recorded on [default: fitted to the trace's own copies]
    #[arg(long, value_name = "LINK", requires = "link")]
    source: Option<PathBuf>,
    /// Run kernels, and copies within the device, this many times faster
    #[arg(long, value_name = "FACTOR", value_parser = parse_factor)]
    device_speedup: Option<f64>,
    /// Deliver MPI messages at once
    #[arg(long, conflicts_with = "network")]
    ideal_network: bool,
    /// Deliver MPI messages on this network (such as 2us,25GB/s or 1.5us,200Gbit/s)
    #[arg(long, value_name = "LATENCY,BANDWIDTH", value_parser = parse_network)]
    network: Option<Network>,
    /// Take away the time spent in this function or kernel. It may be repeated
    #[arg(long, value_name = "FUNCTION")]
    without: Vec<String>,
    /// Share the work evenly between the ranks, or else between the threads: all of it, or that in this function
    #[arg(long, value_name = "FUNCTION", num_args = 0..=1)]
    balance: Option<Option<String>>,
    /// Each application's share of the machine's time, in their order [default: equal]
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = parse_factor)]
    weights: Vec<f64>,
    #[arg(long, value_enum, default_value_t = Format::Text)]
    format: Format,
    /// Where to write it, in place of standard output. It replaces only earlier output of this format
    #[arg(short, long, value_name = "OUT")]
    output: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Format {
    Text,
    Json,
    /// One page, with a chart
    Html,
    /// The projected timeline, of one application on one link
    Perfetto,
}

fn parse_factor(text: &str) -> Result<f64, String> {
    let factor = text.trim().trim_end_matches(['x', '×']).parse().ok();
    factor
        .filter(|factor| (1e-6..=1e9).contains(factor))
        .ok_or_else(|| "give a number above 0, such as 2.5".into())
}

fn parse_network(text: &str) -> Result<Network, String> {
    let form =
        || "write a latency and a bandwidth with their units, like 2us,25GB/s or 1.5us,200Gbit/s".to_owned();
    let (latency, bandwidth) = text.split_once(',').ok_or_else(form)?;
    let (latency, bandwidth) = (latency.trim().replace(['µ', 'μ'], "u"), bandwidth.trim());
    // A bare number would be taken for seconds or for bytes a second, which nobody means.
    let is_bare = |text: &str| text.parse::<f64>().is_ok_and(|number| number != 0.0);
    let bits = ["bit/s", "bits/s", "b/s", "bps", "bit"].iter().find_map(|unit| bandwidth.strip_suffix(unit));
    let rate = parse_bytes(bits.unwrap_or(bandwidth.trim_end_matches("/s")));
    match (parse_duration(&latency), rate) {
        (Ok(delay), Ok(rate @ 1..)) if !is_bare(&latency) && !is_bare(bandwidth) => Ok(Network {
            latency_ns: delay.as_nanos() as f64,
            bytes_per_s: rate as f64 / if bits.is_some() { 8.0 } else { 1.0 },
        }),
        _ => Err(form()),
    }
}

/// Each argument is an application, unless all are the nodes of one job.
fn applications(files: &[PathBuf]) -> Vec<&[PathBuf]> {
    let nodes_of_one_job = || {
        // A pipe can be read only once.
        files.iter().all(|file| file.is_file() || file.is_dir()).then_some(())?;
        let trace = Trace::open(files).ok()?;
        let mut names = HashSet::new();
        let mut hosts = trace.files().iter().map(|file| &trace.definitions().hosts[file.host]);
        Some(hosts.all(|host| !host.job.is_empty() && names.insert(&host.name)))
    };
    if files.len() > 1 && nodes_of_one_job() == Some(true) { vec![files] } else { files.chunks(1).collect() }
}

impl Args {
    /// One for each link.
    fn changes(&self) -> anyhow::Result<Vec<Change>> {
        let change = Change {
            link: None,
            source: find(self.source.as_deref())?,
            device_speedup: self.device_speedup,
            network: self.network.or(self.ideal_network.then_some(Network::IDEAL)),
            without: self.without.clone(),
        };
        if self.link.is_empty() {
            return Ok(vec![change]);
        }
        self.link.iter().map(|name| Ok(Change { link: Some(Link::find(name)?), ..change.clone() })).collect()
    }

    fn projector<'a>(&self, trace: &'a Trace) -> anyhow::Result<Projector<'a>> {
        let projector = Projector::new(trace)?;
        if !self.link.is_empty() && self.source.is_none() && !projector.can_fit_link() {
            bail!(
                "most of its copies' time is in sizes that it copies only once, and a first copy is mostly page faults.\n\
                 Name its link with --source, such as a file from `weft link measure`."
            );
        }
        Ok(match &self.balance {
            Some(function) => projector.balanced(function.as_deref())?,
            None => projector,
        })
    }

    fn export(&self, files: &[PathBuf], change: &Change) -> anyhow::Result<()> {
        let trace = self.input.cut.open(files)?;
        let (mut study, path) = (Study::default(), self.output.as_deref().unwrap_or(Path::new("-")));
        let written = progress::shown(|| {
            let projector = self.projector(&trace)?;
            study.add(&files[0].to_string_lossy(), 1.0, vec![projector.project(change)?]);
            let timeline = projector.timeline(change)?;
            destination::file(path, perfetto::is_export, |out| perfetto::write(&timeline, out))
        })?;
        eprint!("{}", projection::text(&study));
        export::warn(&trace, &written);
        Ok(())
    }

    fn write(&self, text: &str) -> anyhow::Result<()> {
        let Some(path) = self.output.as_deref().filter(|path| *path != Path::new("-")) else {
            return Ok(std::io::stdout().write_all(text.as_bytes())?);
        };
        let is_earlier: fn(&[u8]) -> bool = match self.format {
            Format::Html => |head| head.starts_with(Page::SIGNATURE.as_bytes()),
            Format::Json => |head| head.starts_with(projection::JSON_SIGNATURE.as_bytes()),
            _ => |head| head.starts_with(projection::TEXT_SIGNATURE.as_bytes()),
        };
        destination::file(path, is_earlier, |out| out.write_all(text.as_bytes()).and_then(|()| out.flush()))
    }
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let (changes, applications) = (args.changes()?, applications(&args.input.files));
    if !args.weights.is_empty() && args.weights.len() != applications.len() {
        let (weights, applications) = (args.weights.len(), applications.len());
        bail!(
            "there are {weights} weights for {applications} applications.\nGive --weights one number for each."
        );
    }
    if args.format == Format::Html && args.output.is_none() && std::io::stdout().is_terminal() {
        bail!("a page is no use in a terminal.\nAdd -o projection.html.");
    }
    if args.format == Format::Perfetto {
        let ([files], [change]) = (&applications[..], &changes[..]) else {
            bail!("a timeline shows one projection.\nGive one application and at most one --link.");
        };
        return args.export(files, change).map(|()| ExitCode::SUCCESS);
    }
    let mut study = Study::default();
    for (index, files) in applications.into_iter().enumerate() {
        let name = files[0].to_string_lossy();
        let trace = args.input.cut.open(files)?;
        let project =
            |projector: Projector| changes.iter().map(|change| Ok(projector.project(change)?)).collect();
        let projections = progress::shown(|| args.projector(&trace).and_then(project))
            .with_context(|| format!("{} cannot be projected", safe(&name)))?;
        study.add(&name, args.weights.get(index).copied().unwrap_or(1.0), projections);
    }
    args.write(&match args.format {
        Format::Json => projection::json(&study),
        Format::Html => projection::html(&study),
        _ => projection::text(&study),
    })?;
    Ok(ExitCode::SUCCESS)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_network_needs_its_units_and_tells_bits_from_bytes() {
        let read = |text| parse_network(text).map(|network| (network.latency_ns, network.bytes_per_s));
        for text in ["1.5us,25GB/s", "1.5µs, 200Gbit/s", "1500ns,200Gb/s", "1500ns,25G"] {
            assert_eq!(read(text), Ok((1500.0, 25e9)), "{text}");
        }
        assert_eq!(read("0,1MB/s"), Ok((0.0, 1e6)));
        assert!(
            ["2us", "2,25GB/s", "2us,25", "2us,0GB/s", "fast,wide"]
                .into_iter()
                .all(|text| read(text).is_err())
        );
    }
}
