//! Plain programs with a planted cause, each of which can be recorded in three ways.

use serde_json::Value;

use crate::{Cmd, Fields, Lab, Output, Report, Workload, root, target_dir};

/// How a program is recorded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    /// As the recorder's command.
    Launched,
    /// With `--pid`.
    Attached,
    /// With `--all`.
    Anonymous,
    /// With `--all` and `--detail`.
    Detailed,
}

impl Way {
    /// Every way.
    pub const ALL: [Self; 4] = [Self::Launched, Self::Attached, Self::Anonymous, Self::Detailed];
}

/// A program, and the kinds of finding that name its cause.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub struct Sleeper {
    pub cause: &'static str,
    pub kinds: &'static [&'static str],
}

/// What was seen of one run.
pub struct Seen {
    /// The whole report.
    pub report: Report,
    /// The findings on the program itself, in their order.
    pub findings: Vec<Value>,
    /// What the program measured.
    pub waited_ns: f64,
    /// Its processes.
    pub pids: Vec<u64>,
}

impl Sleeper {
    /// Every one.
    pub const ALL: [Self; 10] = [
        Self { cause: "mutex", kinds: &["lock_contention"] },
        Self { cause: "rwlock", kinds: &["lock_contention"] },
        Self { cause: "producer", kinds: &["pipe_wait"] },
        Self { cause: "consumer", kinds: &["pipe_wait"] },
        Self { cause: "server", kinds: &["socket_wait"] },
        Self { cause: "tcp", kinds: &["socket_wait"] },
        Self { cause: "queue", kinds: &["condition_wait"] },
        Self { cause: "fsync", kinds: &["io_stall"] },
        Self { cause: "starvation", kinds: &["cpu_starved", "shared_core", "oversubscription"] },
        Self { cause: "gil", kinds: &["gil_wait"] },
    ];

    /// Its command. Its journal lies in the build folder, since the temporary one may be in memory.
    pub fn cmd(self, is_healthy: bool) -> Cmd {
        let program = match self.cause {
            "gil" => Cmd::new("/usr/bin/python3").arg(root().join("tests/workloads/system/gil.py")),
            cause => Workload::new("system/planted.c").named("weft-sleeper").cmd().arg(cause),
        };
        program.args(is_healthy.then_some("healthy")).env("JOURNAL", target_dir().join("journal.dat"))
    }

    fn record(self, lab: &Lab, way: Way, is_healthy: bool) -> (Output, Report) {
        if way == Way::Launched {
            let run = lab.record_with(&[], self.cmd(is_healthy));
            return (run.output().clone(), run.report());
        }
        let mut program = lab.start(self.cmd(is_healthy).env("GATES", "start"));
        let pid = program.wait_at_gate("start", 1)[0];
        let mut run = match way {
            Way::Attached => lab.attach(pid, &[]),
            Way::Anonymous => lab.watch(&["--all"]),
            _ => lab.watch(&["--all", "--detail", &pid.to_string()]),
        };
        lab.open_gate("start");
        let output = program.wait().ok();
        lab.close_gate("start");
        if way == Way::Attached {
            run.finish().ok()
        } else {
            run.stop()
        };
        (output, run.report())
    }

    /// Records it, or its healthy twin.
    pub fn see(self, lab: &Lab, way: Way, is_healthy: bool) -> Seen {
        let (output, report) = self.record(lab, way, is_healthy);
        let facts = output.facts("waited");
        let pids = Vec::from_iter(facts.iter().map(|fact| fact.int("pid")));
        let is_its = |job: &Value| job.rows("pids").iter().any(|pid| is_among(pid, &pids, &report));
        let own =
            report.rows("findings").iter().filter(|it| is_its(&report.rows("jobs")[it.int("job") as usize]));
        let (findings, waited_ns) =
            (own.cloned().collect(), facts.iter().map(|fact| fact.float("waited")).sum());
        Seen { report, findings, waited_ns, pids }
    }
}

/// Whether `pid` is one of `pids`, or a helper of theirs, which has the name of the tests' own program.
fn is_among(pid: &Value, pids: &[u64], report: &Report) -> bool {
    pid.as_u64().is_some_and(|pid| pids.contains(&pid) || report.process(pid)["name"] == "weft-sleeper")
}
