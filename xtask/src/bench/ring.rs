//! Generates the trace of a ring exchange with a reduction in each step, at any size.

use std::fs::File;
use std::io::BufWriter;
use std::ops::Range;
use std::path::Path;

use anyhow::Result;
use weft_proto::schema::{self, RankRun};
use weft_proto::*;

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
pub struct Shape {
    pub nodes: u32,
    pub ranks: u32,
    pub events: u64,
    /// How many receives each rank posts before its first step, and completes after its last.
    pub ahead: u32,
    /// If it has any, every step is sampled, in one of this many functions, which form a binary call tree.
    pub functions: u32,
}

impl Shape {
    pub fn new(nodes: u32, ranks: u32, events: u64) -> Self {
        Self { nodes, ranks, events, ahead: 0, functions: 0 }
    }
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
        sample_period_ns: if shape.functions > 0 { STEP_NS } else { 50 * STEP_NS },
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
    let calls = FUNCTIONS.len() as u32;
    for (number, id) in (1..=shape.functions).map(|number| (number, calls + number)) {
        let function =
            format!("physics::Module{}<double, 3>::update_{number}(Mesh const&, int)", number % 50);
        let locations =
            vec![schema::Location { function, file: format!("module{}.cpp", number % 50), line: id }];
        writer.define(schema::Frame { id, module: 1, address: id.into(), locations });
        writer.define(schema::Stack {
            id,
            parent: if number > 1 { calls + number / 2 } else { 1 },
            frame: id,
        });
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
    let mut random = fastrand::Rng::with_seed(node.into());
    for step in 0..steps {
        let request = RequestId(step as u32 + 1);
        for &(rank, stream) in &streams {
            let [left, right] = neighbours(rank);
            let (own, end) = (ready(rank, step), (step + 1) * STEP_NS);
            let arrived = own.max(ready(left.0 as u32, step)) + 3_000;
            if step % 50 == 0 || shape.functions > 0 {
                let stack =
                    StackId(if shape.functions > 0 { calls + random.u32(1..=shape.functions) } else { 1 });
                writer.push(stream, own - 5_000, Kind::Sample { stack, cpu: 0, in_kernel: false });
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

/// Writes a file for each node.
pub fn write_job(folder: &Path, shape: Shape) -> Result<()> {
    (0..shape.nodes).try_for_each(|node| write_node(&folder.join(format!("n{node}.weft")), node, shape))
}
