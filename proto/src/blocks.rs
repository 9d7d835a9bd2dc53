//! Decodes the blocks in which a traced thread has encoded its own events. The program could write anything
//! there, so every length and index is checked.

use std::ops::RangeInclusive;

use crate::columns::{MAX_TIME, take_varint};
use crate::event::{Event, Kind, MAX_FIELDS, Outcome};
use crate::ids::{Field, FrameId, FunctionId, Nanos, TeamId};
use crate::remap::Remap;
use crate::schema::{Block, EventBlocks};

const END: u64 = 0;
const END_WITH: u64 = 1;
const FIRST_TEMPLATE: u64 = 2;
const MAX_OPEN: usize = 1024;
const MAX_TEMPLATES: usize = 1 << 16;

/// A template, with the fields of its last record.
#[derive(Clone, Copy)]
struct Slot {
    kind: u8,
    varying: u8,
    durations: u8,
    fields: [u64; MAX_FIELDS],
    /// The event of all its records and what ends that, if none of its fields can change.
    fixed: Option<(Kind, Option<Ending>)>,
}

/// Converts rising ticks by the readings around them.
struct Clock {
    readings: Vec<(u64, Nanos)>,
    /// The reading that the present stretch starts from.
    from: (u64, Nanos),
    /// For how many ticks it goes on, as far as their product with `rate` fits 64 bits.
    reach: u64,
    /// Nanoseconds a tick, times 2^32.
    rate: u64,
}

impl Clock {
    #[inline(always)]
    fn time(&mut self, ticks: u64) -> Nanos {
        match ticks.wrapping_sub(self.from.0) {
            elapsed if elapsed < self.reach => self.from.1.saturating_add((elapsed * self.rate) >> 32),
            _ => self.seek(ticks),
        }
    }

    #[inline(always)]
    fn span(&self, ticks: u64) -> Nanos {
        ((u128::from(ticks) * u128::from(self.rate)) >> 32).min(MAX_TIME.into()) as Nanos
    }

    /// Moves to the stretch of `ticks`, and converts them.
    #[cold]
    fn seek(&mut self, ticks: u64) -> Nanos {
        let last = self.readings.len() - 1;
        let after = self.readings.partition_point(|reading| reading.0 <= ticks).clamp(1, last);
        let (from, to) = (self.readings[after - 1], self.readings[after]);
        let rate = (u128::from(to.1 - from.1) << 32) / u128::from(to.0 - from.0).max(1);
        (self.from, self.rate) = (from, rate.try_into().unwrap_or(u64::MAX));
        let until = if after == last { u64::MAX } else { to.0 };
        self.reach = (until - from.0).min(u64::MAX / self.rate.max(1));
        from.1.saturating_add(self.span(ticks.saturating_sub(from.0)))
    }
}

/// Yields a chunk's events.
pub(crate) struct Decoder {
    codes: Vec<u8>,
    times: Vec<u8>,
    next_code: usize,
    next_time: usize,
    /// Where the present block's codes and times end.
    ends: (usize, usize),
    ticks: u64,
    time: Nanos,
    last: Nanos,
    clock: Clock,
    templates: Vec<Slot>,
    slots: Vec<Slot>,
    pub open: Vec<Ending>,
    blocks: std::vec::IntoIter<Block>,
    is_done: bool,
}

/// What ends an open slice.
#[derive(Clone, Copy)]
pub(crate) enum Ending {
    Call(FunctionId),
    Work(TeamId),
    Task(FrameId),
}

impl Ending {
    /// That of the slice which `event` begins, if it begins one.
    #[inline(always)]
    fn of(event: &Kind) -> Option<Self> {
        match *event {
            Kind::Enter { function, .. } => Some(Self::Call(function)),
            Kind::WorkBegin { team, .. } => Some(Self::Work(team)),
            Kind::TaskBegin { body } => Some(Self::Task(body)),
            _ => None,
        }
    }

    /// Its event. A call has `outcome`.
    #[inline(always)]
    pub fn event(self, outcome: Outcome) -> Kind {
        match self {
            Self::Call(function) => Kind::Exit { function, result: 0, outcome },
            Self::Work(team) => Kind::WorkEnd { team },
            Self::Task(body) => Kind::TaskEnd { body },
        }
    }
}

impl Kind {
    /// The event that ends the slice which this one begins, if it begins one.
    #[inline(always)]
    pub fn ending(self, outcome: Outcome) -> Option<Self> {
        Ending::of(&self).map(|ending| ending.event(outcome))
    }
}

impl Decoder {
    /// Times are held within `span`. `None` if the clock's readings are missing, or there are too many templates.
    pub fn new(packed: EventBlocks, span: RangeInclusive<Nanos>) -> Option<Self> {
        let mut sum = (0u64, 0u64);
        let add = |(&ticks, &ns)| {
            sum = (sum.0.checked_add(ticks)?, sum.1.checked_add(ns)?);
            Some(sum)
        };
        let readings: Vec<_> =
            packed.clock_ticks.iter().zip(&packed.clock_ns).map(add).collect::<Option<_>>()?;
        (readings.len() >= 2 && *span.end() <= MAX_TIME && packed.templates.len() <= MAX_TEMPLATES)
            .then_some(())?;
        let templates = packed.templates.iter().map(|template| {
            let fields = std::array::from_fn(|index| template.fields.get(index).copied().unwrap_or(0));
            let (kind, varying) = (template.kind.try_into().unwrap_or(0), template.varying.try_into().ok()?);
            Some(Slot { kind, varying, durations: template.durations as u8, fields, fixed: None })
        });
        Some(Self {
            templates: templates.collect::<Option<_>>()?,
            codes: packed.codes,
            times: packed.times,
            next_code: 0,
            next_time: 0,
            ends: (0, 0),
            ticks: 0,
            time: *span.start(),
            last: *span.end(),
            clock: Clock { readings, from: (0, 0), reach: 0, rate: 0 },
            slots: Vec::new(),
            open: Vec::new(),
            blocks: packed.blocks.into_iter(),
            is_done: false,
        })
    }

    pub fn is_done(&self) -> bool {
        self.is_done
    }

    #[cold]
    fn next_block(&mut self, remap: &Remap) -> Option<()> {
        ((self.next_code, self.next_time) == self.ends).then_some(())?;
        let Some(block) = self.blocks.next() else {
            self.is_done = true;
            return None;
        };
        (block.open.len() <= MAX_OPEN && block.templates.len() <= MAX_TEMPLATES).then_some(())?;
        self.ends = (self.ends.0 + block.code_bytes as usize, self.ends.1 + block.time_bytes as usize);
        let slot = |index: &u32| self.templates.get(*index as usize).copied();
        self.slots = block.templates.iter().map(slot).collect::<Option<_>>()?;
        for slot in self.slots.iter_mut().filter(|slot| slot.varying | slot.durations == 0) {
            slot.fixed = Kind::load(slot.kind, &slot.fields, remap).map(|kind| (kind, Ending::of(&kind)));
        }
        let ending = |slot: Slot| Ending::of(&Kind::load(slot.kind, &slot.fields, remap)?);
        self.open = block.open.iter().map(|index| ending(slot(index)?)).collect::<Option<_>>()?;
        self.ticks = block.start;
        self.time = self.clock.time(block.start).min(self.last).max(self.time);
        Some(())
    }

    /// Writes the next events' times and kinds into `events`, and returns how many. If those are fewer, it has no more.
    pub fn fill(&mut self, events: &mut [Event], remap: &Remap) -> usize {
        let mut count = 0;
        while count < events.len() {
            let outcome = match self.next_code < self.ends.0 {
                true => self.fill_from_block(events, &mut count, remap),
                false => self.next_block(remap),
            };
            if outcome.is_none() {
                break;
            }
        }
        count
    }

    /// The same from `count` on, as far as the present block goes. `None` if that is damaged.
    #[inline(always)]
    fn fill_from_block(&mut self, events: &mut [Event], count: &mut usize, remap: &Remap) -> Option<()> {
        let mut codes = self.codes.get(self.next_code..self.ends.0)?;
        let mut times = self.times.get(self.next_time..self.ends.1)?;
        let (mut ticks, mut time, last, slots) = (self.ticks, self.time, self.last, &mut self.slots[..]);
        while let Some(event) = events.get_mut(*count).filter(|_| !codes.is_empty()) {
            let head = varint(&mut codes)?;
            if head & 1 != 0 {
                ticks = ticks.checked_add(varint(&mut times)?)?;
                time = self.clock.time(ticks).min(last).max(time);
            }
            event.time = time;
            let ending = match slots.get_mut((head >> 1).wrapping_sub(FIRST_TEMPLATE) as usize) {
                Some(Slot { fixed: Some((kind, ending)), .. }) => {
                    event.kind = *kind;
                    *ending
                }
                Some(slot) => {
                    let mut varying = slot.varying;
                    while varying != 0 {
                        let field = &mut slot.fields[varying.trailing_zeros() as usize % MAX_FIELDS];
                        *field = field.wrapping_add(unzigzag(varint(&mut codes)?));
                        varying &= varying - 1;
                    }
                    if !slot.load(&mut event.kind, time, &self.clock, remap) {
                        continue;
                    }
                    Ending::of(&event.kind)
                }
                None if head >> 1 == END => {
                    event.kind = self.open.pop()?.event(Outcome::Returned);
                    None
                }
                None if head >> 1 == END_WITH => {
                    std::hint::cold_path();
                    let (code, stored) = (unzigzag(varint(&mut codes)?), varint(&mut codes)?);
                    event.kind = self.open.pop()?.event(Outcome::Returned);
                    if let Kind::Exit { result, outcome, .. } = &mut event.kind {
                        (*result, *outcome) = (code as i32, Field::load(stored, remap));
                    }
                    None
                }
                None => return None,
            };
            if let Some(ending) = ending {
                (self.open.len() < MAX_OPEN).then_some(())?;
                self.open.push(ending);
            }
            *count += 1;
        }
        (self.next_code, self.next_time) = (self.ends.0 - codes.len(), self.ends.1 - times.len());
        (self.ticks, self.time) = (ticks, time);
        Some(())
    }
}

impl Slot {
    /// Puts the event of its last record, which is at `time`, in `kind`. Returns whether its kind is known.
    #[inline(never)]
    fn load(&self, kind: &mut Kind, time: Nanos, clock: &Clock, remap: &Remap) -> bool {
        let in_ns = |index: usize| match self.durations >> index & 1 {
            0 => self.fields[index],
            _ => clock.span(self.fields[index]).min(time),
        };
        let fields = if self.durations == 0 { &self.fields } else { &std::array::from_fn(in_ns) };
        kind.load_from(self.kind, fields, remap)
    }
}

/// Takes a varint from the start of `bytes`.
#[inline(always)]
fn varint(bytes: &mut &[u8]) -> Option<u64> {
    let value;
    (value, *bytes) = match **bytes {
        [only @ ..128, ref rest @ ..] => (only.into(), rest),
        [low, high @ ..128, ref rest @ ..] => (u64::from(low & 127) | u64::from(high) << 7, rest),
        _ => {
            let mut length = 0;
            (take_varint(bytes, &mut length)?, bytes.get(length..)?)
        }
    };
    Some(value)
}

#[inline(always)]
fn unzigzag(value: u64) -> u64 {
    (value >> 1) ^ (value & 1).wrapping_neg()
}
