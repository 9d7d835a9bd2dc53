//! Packs a stream's events into delta-coded columns, and unpacks them.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::event::{Event, Kind, MAX_FIELDS, Store};
use crate::ids::Nanos;
use crate::phrase::{ANNOUNCEMENT, FIRST_PHRASE, MAX_PHRASE_EVENTS, MAX_PHRASES, Phrase};
use crate::remap::Remap;
use crate::schema::{Column, EventColumns};

const SAME_TIME: u8 = 128;
const KINDS: usize = 128;

const VARINT_BYTES: usize = 10;

/// Writes `value` at the start of `room`, and returns its length.
#[inline(always)]
fn write_varint(room: &mut [u8], mut value: u64) -> usize {
    // A time's delta has two to four bytes at random, so a loop over them would be mispredicted.
    if let Ok(small @ 128..0x1000_0000) = u32::try_from(value) {
        let last = small.ilog2() / 7;
        let spread = small & 0x7f | small << 1 & 0x7f00 | small << 2 & 0x7f_0000 | small << 3 & 0x7f00_0000;
        room[..4].copy_from_slice(&(spread | 0x80_8080 >> (24 - 8 * last)).to_le_bytes());
        return last as usize + 1;
    }
    let mut last = 0;
    while value >= 128 {
        room[last] = value as u8 | 128;
        (last, value) = (last + 1, value >> 7);
    }
    room[last] = value as u8;
    last + 1
}

/// Appends what `write` puts into a room of `bytes`, of which it returns the length.
#[inline(always)]
fn append(out: &mut Vec<u8>, bytes: usize, write: impl FnOnce(&mut [u8]) -> usize) {
    let start = out.len();
    out.extend_from_slice(&[0; VARINT_BYTES * (MAX_FIELDS + 1)][..bytes]);
    let length = write(&mut out[start..]);
    out.truncate(start + length);
}

#[inline(always)]
pub(crate) fn take_varint(bytes: &[u8], at: &mut usize) -> Option<u64> {
    if let Some(&byte @ ..128) = bytes.get(*at) {
        *at += 1;
        return Some(byte.into());
    }
    if let Some(&[low, high @ ..128]) = bytes.get(*at..*at + 2) {
        *at += 2;
        return Some(u64::from(low & 127) | u64::from(high) << 7);
    }
    let mut value = 0;
    for shift in (0..64).step_by(7) {
        let byte = *bytes.get(*at)?;
        *at += 1;
        value |= u64::from(byte & 127) << shift;
        if byte < 128 {
            return Some(value);
        }
    }
    None
}

struct ColumnEncoder {
    column: Column,
    previous: [u64; MAX_FIELDS],
}

/// The events of the chunk that a stream is filling.
pub(crate) struct Encoder {
    packed: EventColumns,
    columns: Vec<ColumnEncoder>,
    /// Each kind's place in `columns`. Those that have none are past its end.
    places: [u8; KINDS],
    count: usize,
    /// Unique among the chunks that have phrases, and no phrase's in the others.
    serial: u64,
    phrases: u8,
    pub first: Nanos,
    pub last: Nanos,
}

/// An event on its way into an encoder.
struct Timed<'a>(&'a mut Encoder, u8);

impl Encoder {
    pub fn new() -> Self {
        Self {
            packed: EventColumns::default(),
            columns: Vec::new(),
            places: [u8::MAX; KINDS],
            count: 0,
            serial: u64::MAX,
            phrases: 0,
            first: 0,
            last: 0,
        }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.count
    }

    /// Stores the next event's time, and returns the flag for its kind. A time before the stream's last is
    /// moved up to it: clocks read on two CPUs can differ slightly.
    #[inline(always)]
    fn put_time(&mut self, time: Nanos) -> u8 {
        let time = time.max(self.last);
        let delta = time - std::mem::replace(&mut self.last, time);
        if self.packed.kinds.is_empty() {
            self.first = time;
        } else if delta != 0 {
            self.packed.time_low.push(delta as u8);
            append(&mut self.packed.time_high, VARINT_BYTES, |room| write_varint(room, delta >> 8));
            return 0;
        }
        SAME_TIME
    }

    #[inline(always)]
    pub fn push(&mut self, time: Nanos, kind: Kind) {
        let flag = self.put_time(time);
        kind.store(&mut Timed(self, flag));
        self.count += 1;
    }

    /// Adds the events of `phrase` if the chunk has a name for it, and returns whether it has.
    #[inline(always)]
    pub fn repeat(&mut self, time: Nanos, phrase: &Phrase) -> bool {
        if phrase.chunk != self.serial {
            return false;
        }
        let flag = self.put_time(time);
        self.packed.kinds.push(phrase.code | flag);
        self.count += phrase.kinds.len();
        true
    }

    /// Names `phrase`, if a name is left. Its events must come next.
    pub fn announce(&mut self, time: Nanos, phrase: &mut Phrase) {
        static SERIALS: AtomicU64 = AtomicU64::new(1);
        if self.phrases == MAX_PHRASES || !phrase.can_be_named() {
            return;
        }
        if self.phrases == 0 {
            self.serial = SERIALS.fetch_add(1, Ordering::Relaxed);
        }
        (phrase.chunk, phrase.code) = (self.serial, FIRST_PHRASE + self.phrases);
        self.phrases += 1;
        let flag = self.put_time(time);
        Timed(self, flag).store(ANNOUNCEMENT, [phrase.kinds.len() as u64]);
    }

    #[inline(always)]
    fn column(&mut self, code: u8, fields: usize) -> &mut ColumnEncoder {
        let place = usize::from(self.places[usize::from(code) % KINDS]);
        if place < self.columns.len() { &mut self.columns[place] } else { self.add_column(code, fields) }
    }

    #[cold]
    fn add_column(&mut self, code: u8, fields: usize) -> &mut ColumnEncoder {
        let column = Column { kind: code.into(), fields: fields as u32, values: Vec::new() };
        self.places[usize::from(code)] = self.columns.len() as u8;
        self.columns.push_mut(ColumnEncoder { column, previous: [0; MAX_FIELDS] })
    }

    pub fn take(&mut self) -> EventColumns {
        let full = std::mem::replace(self, Self { last: self.last, ..Self::new() });
        EventColumns {
            columns: full.columns.into_iter().map(|encoder| encoder.column).collect(),
            ..full.packed
        }
    }
}

impl Store for Timed<'_> {
    #[inline(always)]
    fn store<const N: usize>(&mut self, code: u8, fields: [u64; N]) {
        const { assert!(N <= MAX_FIELDS) };
        let Self(encoder, flag) = self;
        encoder.packed.kinds.push(code | *flag);
        let ColumnEncoder { column, previous } = encoder.column(code, N);
        let mut mask = 0;
        for (i, field) in fields.iter().enumerate() {
            mask |= u64::from(*field != previous[i]) << i;
        }
        append(&mut column.values, VARINT_BYTES * (N + 1), |room| {
            let mut length = write_varint(room, mask);
            for (field, previous) in fields.into_iter().zip(previous) {
                let delta = field.wrapping_sub(std::mem::replace(previous, field)) as i64;
                if delta != 0 {
                    length += write_varint(&mut room[length..], ((delta << 1) ^ (delta >> 63)) as u64);
                }
            }
            length
        });
    }
}

struct ColumnDecoder {
    values: Vec<u8>,
    at: usize,
    previous: [u64; MAX_FIELDS],
}

impl ColumnDecoder {
    /// The next event's fields, as far as any kind has a use for them.
    #[inline(always)]
    fn next(&mut self) -> Option<&[u64; MAX_FIELDS]> {
        let mut mask = u32::try_from(take_varint(&self.values, &mut self.at)?).ok()?;
        while mask != 0 {
            let zigzag = take_varint(&self.values, &mut self.at)?;
            if let Some(field) = self.previous.get_mut(mask.trailing_zeros() as usize) {
                *field = field.wrapping_add((zigzag >> 1) ^ (zigzag & 1).wrapping_neg());
            }
            mask &= mask - 1;
        }
        Some(&self.previous)
    }
}

/// Yields a chunk's events.
pub(crate) struct Decoder {
    packed: EventColumns,
    columns: Vec<ColumnDecoder>,
    places: [u8; KINDS],
    next: usize,
    next_low: usize,
    next_high: usize,
    time: Nanos,
    /// The events of all phrases, and where each phrase is among them.
    phrase_events: Vec<Kind>,
    phrases: Vec<Range<usize>>,
    /// How many events the last phrase has yet to get.
    announced: u64,
    /// What is left of the phrase that is being repeated.
    repeating: Range<usize>,
}

/// Leaves room to add and subtract times without overflow.
pub(crate) const MAX_TIME: Nanos = 1 << 61;

impl Decoder {
    pub fn new(mut packed: EventColumns, first: Nanos) -> Self {
        let mut places = [u8::MAX; KINDS];
        let mut columns = Vec::new();
        for column in std::mem::take(&mut packed.columns).into_iter().take(KINDS) {
            if let Some(place) = places.get_mut(column.kind as usize) {
                *place = columns.len() as u8;
                columns.push(ColumnDecoder { values: column.values, at: 0, previous: [0; MAX_FIELDS] });
            }
        }
        let (next, next_low, next_high, phrase_events, phrases, announced, repeating) = Default::default();
        Self {
            packed,
            columns,
            places,
            next,
            next_low,
            next_high,
            time: first,
            phrase_events,
            phrases,
            announced,
            repeating,
        }
    }

    /// Whether every event has been read. If not after `read` gave `None`, the columns are inconsistent.
    pub fn is_done(&self) -> bool {
        self.next == self.packed.kinds.len()
    }

    /// Writes the next events' times and kinds into `events`, and returns how many. If those are fewer, it has no more.
    pub fn fill(&mut self, events: &mut [Event], remap: &Remap) -> usize {
        for (count, event) in events.iter_mut().enumerate() {
            let Some(time) = self.read(&mut event.kind, remap) else { return count };
            event.time = time;
        }
        events.len()
    }

    /// Puts the next event in `kind`, and returns its time.
    #[inline(always)]
    fn read(&mut self, kind: &mut Kind, remap: &Remap) -> Option<Nanos> {
        loop {
            if let Some(index) = self.repeating.next() {
                *kind = self.phrase_events[index];
                return Some(self.time);
            }
            let byte = *self.packed.kinds.get(self.next)?;
            if byte & SAME_TIME == 0 {
                let low = *self.packed.time_low.get(self.next_low)?;
                self.next_low += 1;
                let high = take_varint(&self.packed.time_high, &mut self.next_high)?;
                self.time = self.time.checked_add(high << 8 | u64::from(low))?;
            }
            if self.time > MAX_TIME {
                return None;
            }
            let code = byte & !SAME_TIME;
            if let Some(phrase) = self.phrases.get(usize::from(code.wrapping_sub(FIRST_PHRASE))) {
                (self.repeating, self.next) = (phrase.clone(), self.next + 1);
                continue;
            }
            let fields = self.columns.get_mut(usize::from(self.places[usize::from(code)]))?.next()?;
            let (is_known, first) = (kind.load_from(code, fields, remap), fields[0]);
            if code == ANNOUNCEMENT || self.announced > 0 {
                self.extend_phrase(code, first, is_known.then_some(*kind))?;
            }
            self.next += 1;
            if is_known {
                return Some(self.time);
            }
        }
    }

    /// Begins a phrase or adds to it, unless it is past the limits.
    #[cold]
    fn extend_phrase(&mut self, code: u8, first_field: u64, kind: Option<Kind>) -> Option<()> {
        if code == ANNOUNCEMENT {
            (self.phrases.len() < MAX_PHRASES.into() && first_field <= MAX_PHRASE_EVENTS as u64)
                .then_some(())?;
            self.phrases.push(self.phrase_events.len()..self.phrase_events.len());
            self.announced = first_field;
        } else {
            self.phrase_events.extend(kind);
            self.phrases.last_mut()?.end = self.phrase_events.len();
            self.announced -= 1;
        }
        Some(())
    }
}
