//! How fast `weft report` is, and how that grows with events and with ranks, on generated traces.

use std::fs::File;
use std::io::BufWriter;
use std::ops::Range;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Result, ensure};
use weft_proto::schema::{self, RankRun};
use weft_proto::*;

use super::{Bench, Variant};

const STEP_NS: Nanos = 100_000;
/// The events of one rank's calls in one step.
const STEP_EVENTS: u64 = 12;
const FUNCTIONS: [(&str, Role); 4] = [
    ("MPI_Irecv", Role::Start),
    ("MPI_Send", Role::PointToPoint),
    ("MPI_Wait", Role::Wait),
    ("MPI_Allreduce", Role::Collective),
];

#[derive(Clone, Copy)]
struct Shape {
    nodes: u32,
    ranks: u32,
    events: u64,
    /// How many receives each rank posts before its first step, and completes after its last.
    ahead: u32,
}

/// When a rank ends its work in a step. Rank 0 is the slow one.
fn ready(rank: u32, step: u64) -> Nanos {
    let jitter = fastrand::Rng::with_seed(step << 20 | u64::from(rank)).u64(..10_000);
    step * STEP_NS + 60_000 + jitter + if rank == 0 { 20_000 } else { 0 }
}

/// Writes a call of the function `id`, with the event that is `inside` it.
fn call(writer: &mut Writer<impl Sink>, stream: Stream, id: u32, span: Range<Nanos>, inside: Kind) {
    let (function, entry) = (FunctionId(id), Entry::PathInferred);
    writer.push(stream, span.start, Kind::Enter { function, site: FrameId(id), stack: StackId(id), entry });
    writer.push(stream, if matches!(inside, Kind::Received { .. }) { span.end } else { span.start }, inside);
    writer.push(stream, span.end, Kind::Exit { function, result: 0, outcome: Outcome::Returned });
}

/// One node's part of a ring exchange and a reduction in each step.
fn write_node(path: &Path, node: u32, shape: Shape) -> Result<()> {
    let host = schema::Host {
        name: format!("n{node}"),
        job: "bench".into(),
        job_nodes: shape.nodes,
        sample_period_ns: 5_000_000,
        ..Default::default()
    };
    let mut writer = Writer::new(FileSink::new(BufWriter::new(File::create(path)?)), host);
    writer.define(schema::WallClock { host: 1, monotonic_ns: 0, realtime_ns: 1 << 60 });
    writer.define(schema::Module { id: 1, path: "/app".into(), ..Default::default() });
    for (id, (name, role)) in (1..).zip(FUNCTIONS) {
        let locations = vec![schema::Location { function: "step".into(), file: "app.c".into(), line: id }];
        writer.define(schema::Function { id, api: Api::Mpi.into(), name: name.into(), role: role.into() });
        writer.define(schema::Frame { id, module: 1, address: id.into(), locations });
        writer.define(schema::Stack { id, parent: 0, frame: id });
    }
    let members = vec![RankRun { first: 0, count: shape.ranks, stride: 1 }];
    writer.define(schema::Communicator { id: 1, key: 1, members, ..Default::default() });
    let local = shape.ranks / shape.nodes;
    let streams: Vec<_> = (1..=local)
        .map(|id| {
            let (rank, lane) = (node * local + id - 1, Lane::Inline.into());
            writer.define(schema::Process {
                id,
                host: 1,
                pid: id,
                name: "app".into(),
                traced: true,
                rank: Some(rank),
                world_size: shape.ranks,
                lane,
                ..Default::default()
            });
            writer.define(schema::Thread { id, process: id, tid: id, ..Default::default() });
            (rank, writer.open(StreamKind::Calls, id, ProcessId(id)))
        })
        .collect();
    let steps = shape.events / STEP_EVENTS / u64::from(shape.ranks);
    let (comm, bytes) = (CommId(1), Bytes(8192));
    let neighbours =
        |rank: u32| [shape.ranks - 1, 1].map(|offset| WorldRank(((rank + offset) % shape.ranks) as i32));
    let ahead = || (1..=shape.ahead).map(|number| (RequestId(u32::MAX - number), number as i32));
    for &(rank, stream) in &streams {
        for (request, tag) in ahead() {
            call(
                &mut writer,
                stream,
                1,
                1_000..1_000,
                Kind::Post { comm, peer: neighbours(rank)[0], tag, request },
            );
        }
    }
    for step in 0..steps {
        let request = RequestId(step as u32 + 1);
        for &(rank, stream) in &streams {
            let [left, right] = neighbours(rank);
            let (own, end) = (ready(rank, step), (step + 1) * STEP_NS);
            let arrived = own.max(ready(left.0 as u32, step)) + 3_000;
            if step % 50 == 0 {
                writer.push(
                    stream,
                    own - 5_000,
                    Kind::Sample { stack: StackId(1), cpu: 0, in_kernel: false },
                );
            }
            let reduce = Kind::Collective {
                comm,
                pattern: Pattern::AllToAll,
                root: WorldRank::ANY,
                sent: Bytes(8),
                received: Bytes(8),
                request: RequestId::NONE,
            };
            let calls = [
                (own - 300..own - 100, Kind::Post { comm, peer: left, tag: 0, request }),
                (own..own + 500, Kind::Send { comm, peer: right, tag: 0, bytes, request: RequestId::NONE }),
                (own + 600..arrived, Kind::Received { request, peer: left, tag: 0, bytes }),
                (arrived + 1_000..end, reduce),
            ];
            for (id, (span, inside)) in (1..).zip(calls) {
                call(&mut writer, stream, id, span, inside);
            }
        }
        if step % 1000 == 999 {
            writer.flush((step + 1) * STEP_NS)?;
        }
    }
    let end = steps * STEP_NS;
    for &(rank, stream) in &streams {
        let [left, right] = neighbours(rank);
        for (_, tag) in ahead() {
            call(
                &mut writer,
                stream,
                2,
                end..end,
                Kind::Send { comm, peer: right, tag, bytes, request: RequestId::NONE },
            );
        }
        for (request, tag) in ahead() {
            call(
                &mut writer,
                stream,
                3,
                end + 1..end + 1,
                Kind::Received { request, peer: left, tag, bytes },
            );
        }
    }
    writer.finish(end + 2)?;
    Ok(())
}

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
    let shape = |nodes, ranks, events| Shape { nodes, ranks, events, ahead: 0 };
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
            (0..shape.nodes)
                .try_for_each(|node| write_node(&folder.path().join(format!("n{node}.weft")), node, shape))?;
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
