//! Whether a browser copes with large runs: the HTML report, and the export in Perfetto's real UI.

use std::path::Path;
use std::time::Instant;

use anyhow::{Result, ensure};
use serde_json::Value;
use weft_tests::browser::{browse, fetch_perfetto, open_in_perfetto};
use weft_tests::{Cmd, Fields, target_dir};

use super::ring::{Shape, write_job};
use super::{Bench, Variant};
use crate::shell;

/// Returns the milliseconds from the start of the page's load until it is drawn, and then those of each slow step.
const USE_PAGE: &str = "
    await user.run('await new Promise(requestAnimationFrame);');
    const times = [await user.run('return performance.now();')];
    const steps = [() => user.drag('canvas', [0.3, 0.5], [0.8, 0.5]), ...['Call tree', 'Flame graph'].map((view) => () => user.click('nav a', view))];
    for (const step of steps) {
      const start = performance.now();
      await step();
      times.push(performance.now() - start);
    }
    await user.click('nav a', 'Call tree');
    return times;";

fn seconds(command: Cmd) -> Result<f64> {
    let started = Instant::now();
    shell::run(&mut command.to_std())?;
    Ok(started.elapsed().as_secs_f64())
}

fn json(command: Cmd) -> Result<Value> {
    Ok(serde_json::from_str(&shell::read(&mut command.to_std())?)?)
}

fn megabytes(file: &Path) -> Result<f64> {
    Ok(file.metadata()?.len() as f64 / 1e6)
}

pub fn page(bench: &Bench) -> Result<()> {
    let events = if bench.quick { 2_000_000 } else { 100_000_000 };
    let (job, page) = (tempfile::tempdir()?, target_dir().join("bench-page.html"));
    write_job(job.path(), Shape { functions: 4000, ..Shape::new(64, 1024, events) })?;
    let writing = seconds(Cmd::weft(["report", "-o"]).arg(&page).arg(job.path()))?;
    let size = megabytes(&page)?;
    println!(
        "1,024 ranks, {} M events, 4,000 functions: {size:.1} MB, written in {writing:.1} s",
        events / 1_000_000
    );
    let runs = (0..bench.rounds).map(|_| json(browse(&page, USE_PAGE))).collect::<Result<Vec<_>>>()?;
    let steps = ["until it is drawn", "selecting a time", "the call tree", "the flame graph"];
    let variants = steps.into_iter().enumerate().map(|(step, name)| {
        let mut times = runs.iter().map(move |run| run[step].as_f64().unwrap_or(f64::NAN) / 1e3);
        Variant::new(name, move || Ok(times.next().unwrap_or(f64::NAN)))
    });
    let times = bench.compare("The page in Chromium", "s", variants.collect())?;
    ensure!(size < 10.0 && times[0].median() < 2.0, "the page must be under 10 MB, and drawn within 2 s");
    Ok(())
}

/// Opens a run that just fits with every event, and one of 10 million calls, which has only its summary.
pub fn perfetto(bench: &Bench) -> Result<()> {
    shell::run(&mut fetch_perfetto().to_std())?;
    for (calls, fits) in [(1_600_000, true), (10_000_000, false)] {
        let (calls, fits) = if bench.quick { (calls / 100, true) } else { (calls, fits) };
        let (job, out) = (tempfile::tempdir()?, tempfile::tempdir()?);
        write_job(job.path(), Shape::new(1, 16, 3 * calls))?;
        let file = out.path().join("run.pftrace");
        let writing = seconds(Cmd::weft(["export", "-o"]).arg(&file).arg(job.path()))?;
        let started = Instant::now();
        let shown =
            json(open_in_perfetto(job.path(), &target_dir().join(format!("bench-perfetto-{calls}.png"))))?;
        let slices =
            shown["slices"].as_object().into_iter().flatten().filter_map(|(_, count)| count.as_u64());
        println!(
            "{calls} calls: {:.1} MB, written in {writing:.1} s. `weft open` shows its {} slices after {:.0} s.",
            megabytes(&file)?,
            slices.sum::<u64>(),
            started.elapsed().as_secs_f64()
        );
        let names_range = shown.rows("notes").iter().any(|note| note.to_string().contains("--from"));
        let is_right = if fits { shown["slices"]["mpi"] == calls } else { names_range };
        ensure!(is_right && shown.rows("rows").contains(&"rank 15".into()), "Perfetto shows {shown}");
    }
    Ok(())
}
