//! Damage costs only the chunks that it touches and is always owned up to. What cannot be read is refused.

use proptest::prelude::*;
use prost::Message;
use weft_proto::schema::{ChunkHeader, ChunkKind, DefinitionSet, Name, Stack};
use weft_proto::*;

use crate::{bytes_of, events, holds_events, open, recording, sealed, seeded};

fn is_loss(event: &Event) -> bool {
    matches!(event.kind, Kind::Lost { .. })
}

fn without(chunks: &[Chunk], index: usize) -> Vec<Chunk> {
    [&chunks[..index], &chunks[index + 1..]].concat()
}

#[test]
fn a_file_cut_anywhere_gives_every_whole_chunk() {
    let chunks = recording();
    let bytes = bytes_of(&chunks);
    let ends: Vec<_> = (1..=chunks.len()).map(|count| bytes_of(&chunks[..count]).len()).collect();
    for length in 0..bytes.len() {
        let whole = ends.partition_point(|&end| end <= length);
        match Trace::from_bytes([bytes[..length].to_vec()]) {
            Ok(trace) => {
                let expected = 20 * chunks[..whole].iter().filter(|chunk| holds_events(chunk)).count();
                let intact = |event: &Event| event.kind == Kind::Moved { bytes: Bytes(event.time) };
                assert_eq!(trace.events().filter(intact).count(), expected, "cut at {length}");
                assert!(trace.files()[0].ending.is_none() && !trace.files()[0].is_whole());
            }
            Err(Error::Empty(_)) => assert_eq!(length, 0),
            Err(Error::Unrecoverable(_)) => assert!(whole < 2, "the host's definition is whole at {length}"),
            Err(other) => panic!("cut at {length}: {other}"),
        }
    }
}

#[test]
fn a_flipped_bit_anywhere_costs_only_its_chunk() {
    let chunks = recording();
    let (bytes, all) = (bytes_of(&chunks), events(&open(&chunks).unwrap()));
    for at in 0..bytes.len() {
        let hit = (0..chunks.len()).rfind(|&index| bytes_of(&chunks[..index]).len() <= at);
        let expected =
            hit.map_or(Ok(all.clone()), |index| open(&without(&chunks, index)).map(|rest| events(&rest)));
        for bit in 0..8 {
            let mut flipped = bytes.clone();
            flipped[at] ^= 1 << bit;
            let Ok(trace) = Trace::from_bytes([flipped]) else {
                assert!(expected.is_err(), "byte {at} is not in the host's definition");
                continue;
            };
            let kept: Vec<_> = trace.events().filter(|event| !is_loss(event)).collect();
            assert_eq!(&kept, expected.as_ref().unwrap(), "bit {bit} of byte {at}");
            assert_eq!(trace.files()[0].is_whole(), hit.is_none(), "bit {bit} of byte {at}");
        }
    }
}

#[test]
fn a_damaged_chunk_reads_as_a_loss_that_covers_it() {
    let chunks = recording();
    let index = chunks.iter().position(|chunk| holds_events(chunk) && chunk.header.sequence == 1).unwrap();
    let ChunkHeader { first_ns, span_ns, stream_id, .. } = chunks[index].header;
    let (header, body) = (bytes_of(&chunks[..index]).len() + 15, bytes_of(&chunks[..=index]).len() - 1);
    for at in [header, body] {
        let mut bytes = bytes_of(&chunks);
        bytes[at] ^= 1;
        let trace = Trace::from_bytes([bytes]).unwrap();
        let losses: Vec<_> = trace.events().filter(is_loss).collect();
        let [Event { time, thread, kind: Kind::Lost { span_ns: lost_ns, .. }, .. }] = losses[..] else {
            panic!("{losses:?} after damage to byte {at}");
        };
        assert_eq!(thread, ThreadId(stream_id));
        assert!(time - lost_ns <= first_ns && time >= first_ns + span_ns);
        assert_eq!(trace.files()[0].damaged_chunks(), 1);
    }
}

#[test]
fn what_is_no_trace_is_refused_with_its_cause() {
    let folder = tempfile::tempdir().unwrap();
    let error = |name: &str, bytes: Option<&[u8]>| {
        let path = folder.path().join(name);
        bytes.inspect(|bytes| std::fs::write(&path, bytes).unwrap());
        Trace::open(&[path]).err().unwrap()
    };
    assert!(matches!(error("", None), Error::NoFiles(_)));
    assert!(matches!(error("missing", None), Error::Io { .. }));
    assert!(matches!(error("empty", Some(b"")), Error::Empty(_)));
    for foreign in [&b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0"[..], b"{\"schema\": 1}", b"\x89PNG\r\n\x1a\n", b"x"]
    {
        assert!(matches!(error("foreign", Some(foreign)), Error::Foreign(_)));
    }
}

#[test]
fn a_bad_file_in_a_folder_is_named_and_the_others_are_read() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("a.weft"), bytes_of(&recording())).unwrap();
    std::fs::write(folder.path().join("b.weft"), "").unwrap();
    let trace = Trace::open(&[folder.path()]).unwrap();
    assert_eq!(trace.events().count(), 160);
    assert!(matches!(trace.unreadable(), [Error::Empty(path)] if path.ends_with("b.weft")));
}

/// A valid message of `size` bytes, all in a field that no reader knows. Only its `noise` does not compress.
fn bomb(kind: ChunkKind, size: usize, noise: u32, claimed: usize) -> Chunk {
    let mut raw = Vec::new();
    prost::encoding::encode_key(1000, prost::encoding::WireType::LengthDelimited, &mut raw);
    let length = size - raw.len() - prost::length_delimiter_len(size);
    prost::encode_length_delimiter(length, &mut raw).unwrap();
    raw.extend((0..noise / 4).flat_map(|i| crc32fast::hash(i.to_string().as_bytes()).to_le_bytes()));
    raw.resize(size, 0);
    let header = ChunkHeader { kind: kind.into(), raw_size: claimed as u32, host: 1, ..Default::default() };
    sealed(header, zstd::bulk::compress(&raw, 1).unwrap())
}

#[test]
fn a_chunk_past_the_size_limits_is_not_unpacked() {
    let damaged = |chunk| {
        let mut chunks = recording();
        chunks.insert(3, chunk);
        let trace = open(&chunks).unwrap();
        assert_eq!(trace.events().filter(|event| !is_loss(event)).count(), 160);
        trace.files()[0].damaged_chunks()
    };
    for (kind, limit, noise) in
        [(ChunkKind::Events, 1 << 20, 0), (ChunkKind::Definitions, MAX_RAW_BYTES, 1 << 20)]
    {
        assert_eq!(damaged(bomb(kind, limit, noise, limit)), 0, "{kind:?}");
        assert_eq!(damaged(bomb(kind, limit + 1, noise, limit + 1)), 1, "{kind:?}");
        assert_eq!(damaged(bomb(kind, limit, noise, 100)), 1, "{kind:?}");
    }
}

#[test]
fn the_writer_keeps_to_the_limit_on_compression() {
    let name = Name { id: 1, text: "x".repeat(2 << 20) };
    assert_eq!(Chunk::of(ChunkKind::Definitions, &name).message(), Some(name));
}

#[test]
fn a_body_past_the_limit_is_not_read() {
    let mut chunks = recording();
    chunks.insert(3, sealed(ChunkHeader { kind: 99, ..Default::default() }, vec![0; MAX_BODY_BYTES + 1]));
    let trace = open(&chunks).unwrap();
    assert!(trace.files()[0].skipped_bytes > MAX_BODY_BYTES as u64);
    assert_eq!(trace.events().count(), 160);
}

#[test]
fn deep_cyclic_and_far_flung_definitions_stay_bounded() {
    let chain = (1..=5000).map(|id| Stack { id, parent: id - 1, frame: 0 });
    let cycle = [(1, 5000), (5001, 5001)].map(|(id, parent)| Stack { id, parent, frame: 0 });
    let names = vec![Name { id: u32::MAX, text: "far".into() }];
    let set = DefinitionSet { stacks: chain.chain(cycle).collect(), names, ..Default::default() };
    let mut chunks = recording();
    chunks.insert(2, Chunk::of(ChunkKind::Definitions, &set));
    // Protobuf's groups nest without a schema, so only a limit on depth stops this.
    let header = ChunkHeader { kind: ChunkKind::Definitions.into(), ..Default::default() };
    chunks.insert(2, sealed(header, [0x83, 0x7f].repeat(1 << 19)));
    let trace = open(&chunks).unwrap();
    let definitions = trace.definitions();
    assert_eq!(definitions.frames_of(StackId(5000)).count(), MAX_STACK_DEPTH);
    assert_eq!(definitions.frames_of(StackId(1)).count(), 1);
    assert_eq!((definitions.names.bound(), trace.files()[0].damaged_chunks()), (1, 1));
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn junk_between_chunks_costs_nothing(
        at in any::<prop::sample::Index>(),
        junk in prop::collection::vec(prop_oneof![Just(b"\xf7wfc".to_vec()), any::<Vec<u8>>()], 1..5),
    ) {
        let (chunks, junk) = (recording(), junk.concat());
        let mut bytes = bytes_of(&chunks);
        let at = bytes_of(&chunks[..at.index(chunks.len())]).len();
        bytes.splice(at..at, junk.iter().copied());
        let trace = Trace::from_bytes([bytes]).unwrap();
        prop_assert_eq!(events(&trace), events(&open(&chunks).unwrap()));
        prop_assert_eq!(trace.files()[0].skipped_bytes, junk.len() as u64);
    }

    /// Checksums stop accidents but not intent, so these edits get right ones and reach the decoders.
    #[test]
    fn edits_behind_right_checksums_never_panic(
        edits in prop::collection::vec((any::<[prop::sample::Index; 2]>(), any::<u8>(), any::<bool>()), 1..8),
    ) {
        let mut chunks = recording();
        for ([chunk, at], byte, in_header) in edits {
            let chunk = chunk.get_mut(&mut chunks);
            let unpacked = zstd::bulk::decompress(&chunk.body, 1 << 16).ok();
            let mut body = unpacked.unwrap_or_else(|| chunk.body.clone());
            let mut header = chunk.header.encode_to_vec();
            let edited = if in_header { &mut header } else { &mut body };
            if !edited.is_empty() {
                *at.get_mut(edited) = byte;
            }
            let header = ChunkHeader::decode(&header[..]).unwrap_or(chunk.header);
            *chunk = sealed(ChunkHeader { raw_size: 0, ..header }, body);
        }
        if let Ok(trace) = open(&chunks) {
            let (from, to) = trace.span();
            let threads = trace.definitions().threads.bound();
            prop_assert!(trace.events().all(|event| (from..=to).contains(&event.time) && event.thread.index() < threads));
        }
        let mut live = Live::default();
        for chunk in chunks {
            live.push(chunk);
            while live.next_event().is_some() {}
        }
    }
}
