//! How fast `weft report` is, and how that grows with events and with ranks, on generated traces.

use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Result, ensure};

use super::ring::{Shape, write_job};
use super::{Bench, Variant};

/// Runs `weft report`, checks its answer, and returns its seconds and its peak memory in MB.
fn report(folder: &Path) -> Result<(f64, f64)> {
    let (output, started) = (folder.join("report.json"), Instant::now());
    let mut command = Command::new(weft_tests::weft_binary());
    let pid = command.arg("report").arg(folder).arg("-o").arg(&output).stdin(Stdio::null()).spawn()?.id();
    // SAFETY: `rusage` is plain integers, and the call writes only to the two values that it is given.
    let (status, usage) = unsafe {
        let (mut status, mut usage) = (-1, std::mem::zeroed::<libc::rusage>());
        libc::wait4(pid as i32, &mut status, 0, &mut usage);
        (status, usage)
    };
    let seconds = started.elapsed().as_secs_f64();
    ensure!(status == 0, "weft report failed");
    let report: serde_json::Value = serde_json::from_slice(&std::fs::read(output)?)?;
    let right =
        report["quality"]["unmatched_messages"] == 0 && report["findings"][0]["causes"][0]["rank"] == 0;
    ensure!(right, "the report does not blame rank 0: {}", report["findings"][0]);
    Ok((seconds, usage.ru_maxrss as f64 / 1000.0))
}

/// Digests the files one after the other, and says what that took.
fn digest(folder: &Path, nodes: u32) -> Result<()> {
    let (mut command, started) = (Command::new(weft_tests::weft_binary()), Instant::now());
    ensure!(
        command.arg("digest").arg(folder).stderr(Stdio::null()).status()?.success(),
        "weft digest failed"
    );
    let [trace, digest] = ["n0.weft", "n0.weft.digest"].map(|name| folder.join(name).metadata());
    println!(
        "A node's digest: {:.0} ms, and {} kB for a file of {} kB",
        started.elapsed().as_secs_f64() * 1e3 / f64::from(nodes),
        digest?.len() / 1000,
        trace?.len() / 1000
    );
    Ok(())
}

pub fn run(bench: &Bench) -> Result<()> {
    let most = if bench.quick { 2_000_000 } else { 100_000_000 };
    let shape = Shape::new;
    let posting = |ahead: u64| Shape { ahead: ahead as u32, ..shape(1, 2, 100 * ahead) };
    let series = [
        ("Growth with events, on 16 ranks", false, vec![shape(1, 16, most / 10), shape(1, 16, most)]),
        (
            "Growth with ranks, for the same steps",
            false,
            vec![shape(6, 102, most / 1024 * 102), shape(64, 1024, most)],
        ),
        (
            "Growth with receives posted ahead, and steps",
            false,
            vec![posting(most / 10_000), posting(most / 1000)],
        ),
        ("From digests", true, vec![shape(256, 16_384, most)]),
    ];
    let name = |shape: Shape| {
        let ahead = if shape.ahead > 0 { format!(", {} ahead", shape.ahead) } else { String::new() };
        format!("{} ranks, {:.1} M events{ahead}", shape.ranks, shape.events as f64 / 1e6)
    };
    for (title, is_digested, shapes) in series {
        let folders = shapes.iter().map(|_| tempfile::tempdir()).collect::<Result<Vec<_>, _>>()?;
        let mut peaks = vec![0.0f64; shapes.len()];
        let mut variants = Vec::new();
        for ((&shape, folder), peak) in shapes.iter().zip(&folders).zip(&mut peaks) {
            write_job(folder.path(), shape)?;
            if is_digested {
                digest(folder.path(), shape.nodes)?;
            }
            variants.push(Variant::new(name(shape), move || {
                let (seconds, megabytes) = report(folder.path())?;
                *peak = peak.max(megabytes);
                Ok(seconds)
            }));
        }
        let times = bench.compare(title, "s", variants)?;
        for ((shape, seconds), peak) in shapes.into_iter().zip(times).zip(peaks) {
            println!(
                "{}: {:.2} M events/s, at most {peak:.0} MB",
                name(shape),
                shape.events as f64 / 1e6 / seconds.median()
            );
        }
    }
    Ok(())
}
