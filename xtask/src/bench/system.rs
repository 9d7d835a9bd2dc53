//! Plain programs: whether the first finding is true, and what recording the whole system costs a busy machine.

use std::time::Instant;

use anyhow::{Result, ensure};
use weft_tests::{Cmd, Fields, Lab, Sleeper, Way, workload_source};

use super::measure::Samples;
use super::{Bench, Variant};

/// What `--all` takes, as perf names it.
const PERF_EVENTS: &str = "sched:sched_switch,sched:sched_waking,sched:sched_wakeup_new,sched:sched_process_fork,\
    sched:sched_process_exec,sched:sched_process_exit,raw_syscalls:sys_enter,raw_syscalls:sys_exit,\
    irq:irq_handler_entry,irq:irq_handler_exit,irq:softirq_entry,irq:softirq_exit,cpu-clock/freq=199/";

pub fn sleeps(bench: &Bench) -> Result<()> {
    let (lab, mut wrong) = (Lab::new(), Vec::new());
    println!("\nThe first finding's cost against the program's own wait, median of {} rounds.", bench.rounds);
    println!("  {:10}  {:9}  first   error   worst  twins with no finding", "cause", "way");
    for sleeper in Sleeper::ALL.into_iter().take(if bench.quick { 1 } else { usize::MAX }) {
        for way in Way::ALL {
            let (mut errors, mut quiet) = (Samples::default(), 0);
            for _ in 0..bench.rounds {
                let seen = sleeper.see(&lab, way, false);
                match seen.findings.first().filter(|it| sleeper.kinds.contains(&it.text("kind"))) {
                    Some(first) => errors.0.push(100.0 * (first.float("cost_ns") / seen.waited_ns - 1.0)),
                    None => wrong.push(format!("{} {way:?}: {:?}", sleeper.cause, seen.findings.first())),
                }
                match &sleeper.see(&lab, way, true).findings[..] {
                    [] => quiet += 1,
                    [first, ..] => {
                        eprintln!("    healthy: {}, {}", first["title"], first["causes"][0]["text"])
                    }
                }
            }
            let worst =
                errors.0.iter().copied().max_by(|a, b| a.abs().total_cmp(&b.abs())).unwrap_or(f64::NAN);
            let median = if errors.0.is_empty() { f64::NAN } else { errors.median() };
            let [first, quiet] = [errors.0.len(), quiet].map(|count| format!("{count}/{}", bench.rounds));
            println!(
                "  {:10}  {:9}  {first:>5}  {median:+5.1}%  {worst:+5.1}%  {quiet:>21}",
                sleeper.cause,
                format!("{way:?}")
            );
        }
    }
    ensure!(wrong.is_empty(), "{} runs had another first finding, such as {}", wrong.len(), wrong[0]);
    Ok(())
}

/// A queue of steps keeps every CPU busy, so the recorder's own time is taken from them too.
pub fn all(bench: &Bench) -> Result<()> {
    let (lab, repeats) = (Lab::new(), if bench.quick { 1 } else { 16 });
    let loads = [
        ("Compiling", format!("cc -O2 -g -c -o /dev/null {}", workload_source("system/planted.c").display())),
        ("A pipeline", "seq 500000 | gzip | gunzip | md5sum".into()),
    ];
    for (title, step) in loads {
        let script = format!("seq $(({repeats} * $(nproc))) | xargs -P $(nproc) -I STEP sh -c '{step}'");
        let time = || {
            let began = Instant::now();
            lab.run(Cmd::shell(&script)).ok();
            began.elapsed().as_secs_f64()
        };
        let variants = vec![
            Variant::new("untraced", || Ok(time())),
            Variant::new("weft record --all", || {
                let mut recording = lab.watch(&["--all"]);
                let seconds = time();
                recording.stop().ok();
                std::fs::remove_file(&recording.path)?;
                Ok(seconds)
            }),
            Variant::new("perf record -a", || {
                let perf = Cmd::new("perf").args([
                    "record",
                    "-a",
                    "-B",
                    "-N",
                    "-o",
                    "perf.data",
                    "-e",
                    PERF_EVENTS,
                    "--",
                ]);
                let mut perf = lab.start(perf.wrap(Cmd::shell("echo begun && read line")));
                perf.wait_for("begun");
                let seconds = time();
                perf.send("\n");
                perf.wait().ok();
                std::fs::remove_file(lab.path("perf.data"))?;
                Ok(seconds)
            }),
        ];
        bench.compare(&format!("{title} on every CPU"), "s", variants)?;
    }
    Ok(())
}
