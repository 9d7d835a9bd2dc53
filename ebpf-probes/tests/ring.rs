//! Seeded property tests of the shared ring, whose writer is a program that weft does not trust.

use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use fastrand::Rng;
use weft_ebpf_probes::layout::{ENTER, LOST, PAD};
use weft_ebpf_probes::raw::{self, Head, Record, Repeat};
use weft_ebpf_probes::ring::{Consumer, Corrupt, HEADER_BYTES, Producer};

const DATA_BYTES: usize = 4096;
const WORDS: usize = (HEADER_BYTES + DATA_BYTES) / 8;
/// It lies after the ring, and must never be read or changed.
const FENCE: u64 = 0xfe7c_e000_fe7c_e000;

#[repr(C, align(4096))]
struct Memory([AtomicU64; 2 * WORDS]);

fn with_ring(work: impl FnOnce(&[AtomicU64], Producer, Consumer)) {
    let memory =
        Box::new(Memory(std::array::from_fn(|at| AtomicU64::new(if at < WORDS { 0 } else { FENCE }))));
    let start = NonNull::from(&memory.0).cast();
    // SAFETY: the memory is zeroed, aligned and large enough, and outlives both sides.
    let (producer, consumer) =
        unsafe { (Producer::new(start, DATA_BYTES), Consumer::new(start, DATA_BYTES)) };
    work(&memory.0[..WORDS], producer, consumer);
    assert!(memory.0[WORDS..].iter().all(|word| word.load(Relaxed) == FENCE));
}

/// Reads one round. Whatever the ring holds, that is whole records, and no more than fit in it.
fn drain(consumer: &mut Consumer, random: &mut Rng, mut visit: impl FnMut(Record)) -> Result<(), Corrupt> {
    assert!((0.0..=1.0).contains(&consumer.begin()?));
    let (mut batch, mut total) = (Vec::new(), 0);
    loop {
        consumer.take(&mut batch, random.usize(1..200))?;
        total += batch.len();
        assert!(total <= DATA_BYTES / 8 && !batch.contains(&FENCE));
        let mut rest = &batch[..];
        if rest.is_empty() {
            return Ok(());
        }
        while !rest.is_empty() {
            if Repeat::parse(rest[0]).is_some() {
                rest = &rest[1..];
                continue;
            }
            let record = Record::parse(rest).expect("a whole record");
            rest = &rest[record.head.words.into()..];
            visit(record);
        }
    }
}

fn body(serial: u64) -> Vec<u64> {
    (0..serial * 7919 % 90).map(|word| serial ^ word).collect()
}

#[test]
fn each_record_is_kept_intact_and_in_order_or_counted_as_lost() {
    let mut all_lost = 0;
    for seed in 0..300 {
        let mut random = Rng::with_seed(seed);
        with_ring(|_, mut producer, mut consumer| {
            let (mut made, mut next) = (0, 0);
            for _ in 0..50 {
                for _ in 0..random.usize(..16) {
                    producer.write(Head::new(ENTER, 0, 0), made, &body(made));
                    made += 1;
                }
                let check = |record: Record| match record.head.kind {
                    LOST => {
                        assert_eq!(record.word(1), next, "seed {seed}");
                        next += record.word(0);
                        all_lost += record.word(0);
                    }
                    _ => {
                        assert_eq!((record.time, record.body), (next, &*body(next)), "seed {seed}");
                        next += 1;
                    }
                };
                drain(&mut consumer, &mut random, check).unwrap();
                assert_eq!(next + consumer.header().dropped.load(Relaxed), made, "seed {seed}");
            }
        });
    }
    assert!(all_lost > 0);
}

#[test]
fn an_overwritten_ring_gives_whole_records_or_is_called_corrupt() {
    let (mut corrupt, mut records) = (0, 0);
    for seed in 0..5000 {
        let mut random = Rng::with_seed(seed);
        with_ring(|memory, mut producer, mut consumer| {
            for serial in 0..100 {
                producer.write(Head::new(ENTER, 0, 0), serial, &body(serial));
                for _ in 0..random.usize(..4) {
                    let garbage = match random.u8(..4) {
                        0 => random.u64(..),
                        1 => random.u64(..2 * WORDS as u64),
                        2 => Head::new(PAD, 0, 0).pack(),
                        _ => Head { words: random.u16(..40), ..Head::unpack(random.u64(..)) }.pack(),
                    };
                    // The positions come first, and deserve more than their share.
                    let place =
                        if random.u8(..40) == 0 { 16 * random.usize(..2) } else { random.usize(..WORDS) };
                    memory[place].store(garbage, Relaxed);
                }
                // A count that the program has set is its own to overflow.
                consumer.header().dropped.fetch_and(u32::MAX.into(), Relaxed);
                let read = |record: Record| {
                    assert!(raw::block(record.body, serial as usize % 4).len() <= 8 * record.body.len());
                    records += 1;
                };
                if drain(&mut consumer, &mut random, read).is_err() {
                    corrupt += 1;
                    break;
                }
            }
        });
    }
    assert!(corrupt > 500 && records > 50_000, "{corrupt} corrupt rings, {records} records");
}
