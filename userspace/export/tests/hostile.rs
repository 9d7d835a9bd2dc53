//! Traces that are well framed and make no sense. Nothing that reads a trace may panic on one, or let a
//! name from one act as anything but text.

#[allow(dead_code)]
#[path = "../../../tests/golden/scene.rs"]
mod scene;

use std::io::sink;

use fastrand::Rng;
use prost::Message;
use prost::encoding::encode_varint;
use weft_analysis::Rules;
use weft_proto::schema::{ChunkHeader, ChunkKind, Column, EventColumns, RankRun};
use weft_proto::*;

const NAMES: [&str; 5] = ["", "<script>\x1b[2J", "\0\n\"'\\", "../../x", "é\u{202e}𝄞"];

/// Mostly small, so that ids hit definitions, and else at the edge of some type.
fn number(rng: &mut Rng) -> u64 {
    let edges = [u64::MAX, u64::MAX - 1, i64::MAX as u64, 1 << 63, 1 << 61, u32::MAX.into(), 1 << 31];
    match rng.u8(..10) {
        0 | 1 => edges[rng.usize(..edges.len())],
        2 => rng.u64(..20_000),
        3 => rng.u64(..24),
        _ => rng.u64(..4),
    }
}

fn spoil_definitions(b: &mut Builder, rng: &mut Rng) {
    let all = &mut b.definitions;
    for _ in 0..rng.usize(..8) {
        let (value, name, index) =
            (number(rng), String::from(NAMES[rng.usize(..NAMES.len())]), rng.usize(..));
        fn any<T>(rows: &mut [T], index: usize) -> &mut T {
            &mut rows[index % rows.len()]
        }
        match rng.u8(..22) {
            0 => any(&mut all.processes, index).rank = Some(value as u32),
            1 => any(&mut all.processes, index).rank = None,
            2 => any(&mut all.processes, index).world_size = value as u32,
            3 => any(&mut all.processes, index).pid = value as u32,
            4 => any(&mut all.processes, index).host = value as u32,
            5 => any(&mut all.processes, index).name = name,
            6 => any(&mut all.processes, index).job = name,
            7 => any(&mut all.processes, index).joined_late = true,
            8 => any(&mut all.threads, index).process = value as u32,
            9 => any(&mut all.threads, index).tid = value as u32,
            10 => any(&mut all.functions, index).role = rng.i32(0..22),
            11 => any(&mut all.functions, index).api = rng.i32(0..7),
            12 => any(&mut all.functions, index).name = name,
            13 => any(&mut all.frames, index)
                .locations
                .iter_mut()
                .for_each(|it| (it.function, it.file) = (name.clone(), name.clone())),
            14 => {
                any(&mut all.communicators, index).members =
                    vec![RankRun { first: value as u32, count: rng.u32(..5), stride: rng.i32(-1..2) }]
            }
            15 => any(&mut all.communicators, index).remote = RankRun::pack(&[value as u32]),
            16 => (all.fits[0].drift, all.fits[0].host_ns) = ([f64::NAN, -1.0, 1e300][index % 3], value),
            17 => {
                (all.thinnings[0].from_ns, all.thinnings[0].to_ns, all.thinnings[0].sampled) =
                    (value, number(rng), rng.bool())
            }
            18 => {
                (all.thinnings[0].process, all.thinnings[0].reason, all.notices[0].text) =
                    (value as u32, name.clone(), name)
            }
            19 => (all.wall_clocks[0].realtime_ns, all.wall_clocks[0].monotonic_ns) = (value, number(rng)),
            20 => {
                (b.host.sample_period_ns, b.host.probe_cost_ns, b.host.job_nodes) =
                    (value, value, value as u32)
            }
            _ => (b.host.cpus, b.host.mode, b.host.command) = (vec![value as u32], rng.i32(0..4), vec![name]),
        }
    }
}

/// Events of any kind, with any fields, in any stream.
fn nonsense(rng: &mut Rng) -> Chunk {
    let mut packed = EventColumns::default();
    let mut columns = std::collections::BTreeMap::<u8, ([u64; 8], Vec<u8>)>::new();
    let count = rng.u64(1..60);
    for _ in 0..count {
        let kind = if rng.bool() { rng.u8(1..3) } else { rng.u8(1..50) };
        packed.kinds.push(kind);
        packed.time_low.push(if rng.bool() { 0 } else { rng.u8(..) });
        packed.time_high.push(0);
        let (previous, values) = columns.entry(kind).or_default();
        encode_varint(255, values);
        for field in previous {
            let value = number(rng);
            let delta = value.wrapping_sub(std::mem::replace(field, value)) as i64;
            encode_varint(((delta << 1) ^ (delta >> 63)) as u64, values);
        }
    }
    packed.columns = columns
        .into_iter()
        .map(|(kind, (_, values))| Column { kind: kind.into(), fields: 8, values })
        .collect();
    let body = packed.encode_to_vec();
    let header = ChunkHeader {
        kind: ChunkKind::Events.into(),
        body_crc: crc32fast::hash(&body),
        stream: rng.i32(0..7),
        stream_id: rng.u32(..6),
        host: if rng.u8(..20) == 0 { 0 } else { 1 },
        first_ns: if rng.u8(..10) == 0 { number(rng) } else { rng.u64(..12_000) },
        span_ns: count * 255,
        ..Default::default()
    };
    Chunk { header, body }
}

/// The scene with spoiled definitions, repeated and misplaced events, nonsense, and perhaps damage.
fn file(rng: &mut Rng, host: usize) -> Vec<u8> {
    let mut b = scene::scene();
    let events: Vec<_> = b.build().events().collect();
    b.host.name = format!("{host}{}", NAMES[rng.usize(..NAMES.len())]);
    b.definitions
        .processes
        .iter_mut()
        .filter_map(|process| process.rank.as_mut())
        .for_each(|rank| *rank ^= host as u32);
    for _ in 0..rng.usize(..20) {
        let event = events[rng.usize(..events.len())];
        b.event(if rng.bool() { event.time } else { rng.u64(..12_000) }, ThreadId(rng.u32(..5)), event.kind);
    }
    spoil_definitions(&mut b, rng);
    let mut bytes = b.to_bytes();
    (0..rng.usize(..5)).for_each(|_| nonsense(rng).frame(&mut bytes));
    let at = rng.usize(..bytes.len());
    match rng.u8(..6) {
        0 => bytes.truncate(at),
        1 => bytes[at] ^= 1 << rng.u8(..8),
        _ => {}
    }
    bytes
}

fn read_everything(seed: u64, rules: &Rules) -> bool {
    let rng = &mut Rng::with_seed(seed);
    let files: Vec<_> = (0..rng.usize(1..3)).map(|host| file(rng, host)).collect();
    let Ok(mut trace) = Trace::from_bytes(files) else { return false };
    let mut selection = Selection::default();
    if rng.u8(..4) == 0 {
        selection = Selection {
            from: Some(rng.u64(..7000)),
            to: Some(rng.u64(7000..13_000)),
            ranks: vec![0..=rng.u32(..2)],
        };
    }
    if weft_model::align::align(&mut trace, selection).is_err() {
        return false;
    }
    weft_export::perfetto::write(&trace, sink()).unwrap();
    weft_export::pprof::write(&trace, sink()).unwrap();
    let folder = tempfile::tempdir().unwrap();
    weft_export::parquet::write(&trace, folder.path()).unwrap();
    match weft_export::otf2::write(&trace, folder.path()) {
        Ok(_) | Err(weft_export::Error::NoCalls) => {}
        Err(error) => panic!("{error}"),
    }
    let report = weft_analysis::analyse(&trace, rules).unwrap();
    let overview = weft_analysis::states::States::of(&trace, |_| {}).unwrap().overview().unwrap();
    let mut extras = weft_report::html::Extras::default();
    extras.overview = Some(&overview);
    let html = weft_report::html::report_with(&report, extras);
    assert!(html.matches("<script").count() == 2 && !html.contains(['\x1b', '\0', '\u{202e}']));
    let screen = weft_report::text::Screen { width: 100, height: None };
    assert!(!weft_report::text::report(&report, screen).contains(['\x1b', '\0', '\u{202e}']));
    true
}

/// `WEFT_SEEDS=100000` searches for longer.
#[test]
fn no_trace_makes_a_reader_panic() {
    let seeds = std::env::var("WEFT_SEEDS").map_or(200, |seeds| seeds.parse().unwrap());
    let rules = Rules::default();
    let outcomes: Vec<_> =
        (0..seeds).map(|seed| std::panic::catch_unwind(|| read_everything(seed, &rules)).ok()).collect();
    let failed: Vec<_> =
        (0..).zip(&outcomes).filter(|(_, outcome)| outcome.is_none()).map(|(seed, _)| seed).collect();
    assert_eq!(failed, [0u64; 0], "these seeds panic");
    assert!(
        outcomes.iter().filter(|read| **read == Some(true)).count() * 2 > outcomes.len(),
        "most must be readable"
    );
}
