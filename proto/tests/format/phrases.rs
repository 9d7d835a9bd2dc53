//! A phrase reads as its events, however it was stored.

use proptest::prelude::*;
use prost::Message;
use weft_proto::schema::{ChunkHeader, ChunkKind, Column, EventColumns};
use weft_proto::*;

use crate::{bytes_of, open, sealed, seeded, writer};

#[path = "../../../tests/golden/phrases.rs"]
mod golden;

/// Writes each list of events as a phrase, on the streams in turn. Equal lists share one.
fn write(said: &[(Nanos, Vec<Kind>)], threads: u32, flush_every: usize) -> Vec<Chunk> {
    let ((mut writer, streams), mut phrases) = (writer(threads), Vec::<(&[Kind], Phrase)>::new());
    for (turn, (time, kinds)) in said.iter().enumerate() {
        let known = phrases.iter().position(|(other, _)| other == kinds).unwrap_or(phrases.len());
        phrases.extend((known == phrases.len()).then(|| (&kinds[..], Phrase::new(kinds))));
        writer.say(streams[turn % streams.len()], *time, &mut phrases[known].1);
        if (turn + 1) % flush_every == 0 {
            writer.flush(*time).unwrap();
        }
    }
    writer.finish(said.last().map_or(0, |(time, _)| *time)).unwrap()
}

fn assert_reads_as(trace: &Trace, said: &[(Nanos, Vec<Kind>)]) {
    let expected = said.iter().flat_map(|(time, kinds)| kinds.iter().map(|kind| (*time, *kind)));
    assert_eq!(
        Vec::from_iter(trace.events().map(|event| (event.time, event.kind))),
        Vec::from_iter(expected)
    );
    assert!(trace.files()[0].is_whole());
}

#[test]
fn the_golden_file_of_format_2_reads_as_it_did_when_it_was_written() {
    assert_reads_as(&Trace::from_bytes([golden::GOLDEN.to_vec()]).unwrap(), &golden::said());
    assert_reads_as(
        &Trace::from_bytes([bytes_of(&write(&golden::said(), 1, 500))]).unwrap(),
        &golden::said(),
    );
}

proptest! {
    #![proptest_config(seeded(64))]

    #[test]
    fn phrases_of_any_length_read_back_across_chunks_and_streams(
        turns in prop::collection::vec((1..1000u64, 0..90u64), 1..400),
        threads in 1..3u32,
        flush_every in 1..400usize,
    ) {
        let event = |number: u64, index| match number {
            5 => Kind::Lost { count: 2, span_ns: 0 },
            _ => Kind::Lock { lock: number * 16 + index },
        };
        let phrase = |number: u64| (0..number % 11).map(|index| event(number, index)).collect();
        let times = turns.iter().scan(0, |time, (step, _)| { *time += step; Some(*time) });
        let said: Vec<_> = times.zip(turns.iter().map(|(_, number)| phrase(*number))).collect();
        let trace = open(&write(&said, threads, flush_every)).unwrap();
        assert_reads_as(&trace, &said);
        let losses = turns.iter().filter(|(_, number)| *number == 5).count() as u64;
        prop_assert_eq!(trace.files()[0].lost_events, 10 * losses);
    }
}

/// The kinds that are read from a chunk of these `kinds`, whose announcements have these `lengths`.
fn read(kinds: &[u8], lengths: &[u8]) -> (Vec<Kind>, bool) {
    let column = |kind, values: &[u8]| Column { kind, fields: 1, values: values.into() };
    let columns = vec![column(0, lengths), column(25, &[1, 14, 0, 0])];
    let body =
        EventColumns { kinds: kinds.iter().map(|kind| kind + 128).collect(), columns, ..Default::default() };
    let (kind, stream) = (ChunkKind::Events.into(), StreamKind::Calls.into());
    let header = ChunkHeader { kind, stream, stream_id: 1, host: 1, ..Default::default() };
    let mut chunks = writer(1).0.finish(1).unwrap();
    chunks.insert(chunks.len() - 1, sealed(header, body.encode_to_vec()));
    let trace = open(&chunks).unwrap();
    (trace.events().map(|event| event.kind).collect(), trace.files()[0].is_whole())
}

/// The first of these is also the example in docs/format.md.
#[test]
fn a_phrase_that_is_unknown_or_past_the_limits_is_damage() {
    let (lock, lost) = (Kind::Lock { lock: 7 }, Kind::Lost { count: 0, span_ns: 0 });
    assert_eq!(read(&[0, 25, 25, 64], &[1, 4]), (vec![lock; 4], true));
    assert_eq!(read(&[0, 25, 65], &[1, 2]), (vec![lock, lost], false));
    assert_eq!(read(&[0, 25], &[1, 18]), (vec![lost], false));
    assert_eq!(read(&[0; 65], &[0; 65]), (vec![lost], false));
}
