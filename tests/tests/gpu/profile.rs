//! Writes traces in the format of the PyTorch profiler. Times are in microseconds.

use std::path::PathBuf;

use serde_json::{Value, json};
use weft_tests::*;

const BASE: u64 = 1_700_000_000_000_000;

#[derive(Default)]
pub struct Profile {
    pub rank: u64,
    pub events: Vec<Value>,
}

impl Profile {
    fn add(
        &mut self,
        category: &str,
        name: &str,
        (pid, tid): (u64, u64),
        (start, length): (u64, u64),
        args: Value,
    ) {
        let (ts, dur) = (BASE + start, length);
        self.events.push(json!({"ph": "X", "cat": category, "name": name, "pid": pid, "tid": tid, "ts": ts, "dur": dur, "args": args}));
    }

    /// Adds a slice of the main thread, and returns its correlation id.
    pub fn host(&mut self, category: &str, name: &str, span: (u64, u64)) -> usize {
        let (pid, correlation) = (100 + self.rank, self.events.len() + 1);
        self.add(category, name, (pid, pid), span, json!({"correlation": correlation}));
        correlation
    }

    pub fn call(&mut self, name: &str, span: (u64, u64)) -> usize {
        self.host("cuda_runtime", name, span)
    }

    pub fn command(
        &mut self,
        category: &str,
        name: &str,
        correlation: usize,
        stream: u64,
        span: (u64, u64),
        mut args: Value,
    ) {
        [args["device"], args["stream"], args["correlation"]] = [json!(0), json!(stream), json!(correlation)];
        self.add(category, name, (0, stream), span, args);
    }

    /// A kernel whose launch takes 5 µs.
    pub fn kernel(&mut self, name: &str, launched: u64, stream: u64, span: (u64, u64)) {
        let correlation = self.call("cudaLaunchKernel", (launched, 5));
        let group = json!({"Process Group Name": "0", "Process Group Ranks": "[0, 1]", "Collective name": "allreduce"});
        self.command(
            "kernel",
            name,
            correlation,
            stream,
            span,
            if name.starts_with("nccl") { group } else { json!({}) },
        );
    }

    pub fn text(&self) -> String {
        let distributed = json!({"rank": self.rank, "world_size": 2});
        json!({"deviceProperties": [{"id": 0, "name": "Test GPU"}], "distributedInfo": distributed, "traceEvents": self.events})
            .to_string()
    }

    /// Imports the profiles from a folder, and returns the trace.
    pub fn import(lab: &Lab, profiles: &[Self]) -> PathBuf {
        let (folder, trace) = (lab.fresh_path("profiles"), lab.fresh_path("weft"));
        std::fs::create_dir(&folder).unwrap();
        for profile in profiles {
            std::fs::write(folder.join(format!("{}.pt.trace.json", profile.rank)), profile.text()).unwrap();
        }
        lab.run(Cmd::weft(["import", "-o"]).arg(&trace).arg(folder)).ok();
        trace
    }
}
