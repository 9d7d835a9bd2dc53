//! What the layer tells the recorder, as 64-bit words.
//!
//! A record names its queue and command by number and spells out its kernel's name, so it means the same
//! whichever others were lost, and whichever addresses the driver has reused.

use std::mem::MaybeUninit;

pub use weft_apis::opencl::Action;

/// The longest record.
pub const MAX_WORDS: usize = 12 + MAX_NAME_BYTES / 8;
const MAX_NAME_BYTES: usize = 1024;

macro_rules! choices {
    ($($(#[$doc:meta])* $name:ident { $($item:ident),* })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[allow(missing_docs)]
        pub enum $name {
            $($item),*
        }

        impl $name {
            fn from_byte(byte: u8) -> Option<Self> {
                [$(Self::$item),*].get(usize::from(byte)).copied()
            }
        }
    )*};
}

choices! {
    /// The host memory of a transfer.
    HostMemory { Unknown, Pageable, Pinned }
    Tag { Queue, Enqueue, Depends, AwaitQueue, Executed }
}

/// A kernel's work sizes. Unused dimensions, and a local size left to the driver, are 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct WorkSize {
    pub global: [u64; 3],
    pub local: [u64; 3],
}

/// A command, apart from its name and its place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Work {
    /// What it does.
    pub action: Action,
    /// What it moves, if that is known.
    pub bytes: Option<u64>,
    /// Where that lies on the host.
    pub memory: HostMemory,
    /// A kernel's sizes.
    pub size: Option<WorkSize>,
}

impl Work {
    /// A command that moves nothing.
    pub fn of(action: Action) -> Self {
        Self { action, bytes: Some(0), memory: HostMemory::Unknown, size: None }
    }
}

/// When a command ran.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Times {
    /// Queued, submitted, started and ended, on the device's clock.
    Device([u64; 4]),
    /// In host ticks, as the driver's callbacks saw it.
    Callback {
        /// When it was seen running.
        start: u64,
        /// When it was seen complete.
        end: u64,
        /// It was running before the callback was in place, so it started some time before `start`.
        missed_start: bool,
    },
    /// It had ended by this many host ticks.
    EndedBy(u64),
}

/// One record. Each is written with the host's ticks at the time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Record<'a> {
    /// The layer's queue number `queue` is on the device with this handle and name.
    Queue { queue: u32, device: u64, out_of_order: bool, name: &'a [u8] },
    /// A command is enqueued. Commands count from 1.
    Enqueue { queue: u32, command: u64, work: Work, blocking: bool, name: &'a [u8] },
    /// The command just enqueued, or else the call, waits for these commands.
    Depends(&'a [u64]),
    /// The call waits for the whole queue.
    AwaitQueue { queue: u32 },
    /// A command has ended. `before` and `after` are the host ticks around its enqueue call.
    Executed { queue: u32, command: u64, device: u64, before: u64, after: u64, times: Times },
}

/// A command's id in a trace. The layer counts in 64 bits, and a trace wraps around without using 0.
pub fn command_id(command: u64) -> u32 {
    (command.wrapping_sub(1) % u64::from(u32::MAX)) as u32 + 1
}

/// Not zeroed, because that would cost a tenth of an enqueue's budget.
struct Words {
    words: [MaybeUninit<u64>; MAX_WORDS],
    len: usize,
}

impl Words {
    #[inline(always)]
    fn extend(&mut self, words: impl IntoIterator<Item = u64>) {
        for (slot, word) in self.words[self.len..].iter_mut().zip(words) {
            slot.write(word);
            self.len += 1;
        }
    }

    #[inline(always)]
    fn head(&mut self, tag: Tag, flags: [u8; 3], queue: u32) {
        let low = u32::from_le_bytes([tag as u8, flags[0], flags[1], flags[2]]);
        self.extend([u64::from(low) | u64::from(queue) << 32]);
    }

    /// Ends the record with `text`, padded with zeros.
    #[inline(always)]
    fn text(&mut self, text: &[u8]) {
        let (whole, rest) = text[..text.len().min(MAX_NAME_BYTES)].as_chunks();
        self.extend(whole.iter().map(|bytes| u64::from_ne_bytes(*bytes)));
        if !rest.is_empty() {
            self.extend([u64::from_le(rest.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte)))]);
        }
    }
}

fn text(words: &[u64]) -> &[u8] {
    // SAFETY: the same memory, as a type with no alignment and no invalid values.
    let bytes = unsafe { std::slice::from_raw_parts(words.as_ptr().cast(), size_of_val(words)) };
    // Only the last word is padded.
    let padding = words.last().map_or(0, |word| word.to_le().leading_zeros() / 8);
    &bytes[..bytes.len() - padding as usize]
}

impl<'a> Record<'a> {
    /// Gives the record's words to `write`. What exceeds [`MAX_WORDS`] is cut.
    #[inline(always)]
    pub fn encode<T>(&self, write: impl FnOnce(&[u64]) -> T) -> T {
        let mut out = Words { words: [MaybeUninit::uninit(); MAX_WORDS], len: 0 };
        match *self {
            Self::Queue { queue, device, out_of_order, name } => {
                out.head(Tag::Queue, [out_of_order.into(), 0, 0], queue);
                out.extend([device]);
                out.text(name);
            }
            Self::Enqueue { queue, command, work, blocking, name } => {
                let flags = u8::from(blocking) | u8::from(work.size.is_some()) << 1;
                out.head(Tag::Enqueue, [work.action as u8, work.memory as u8, flags], queue);
                out.extend([command, work.bytes.unwrap_or(u64::MAX)]);
                if let Some(size) = work.size {
                    out.extend(size.global);
                    out.extend(size.local);
                }
                out.text(name);
            }
            Self::Depends(commands) => {
                out.head(Tag::Depends, [0; 3], 0);
                out.extend(commands.iter().copied());
            }
            Self::AwaitQueue { queue } => out.head(Tag::AwaitQueue, [0; 3], queue),
            Self::Executed { queue, command, device, before, after, times } => {
                let (form, times) = match times {
                    Times::Device(times) => (0, times),
                    Times::Callback { start, end, missed_start } => (1, [start, end, missed_start.into(), 0]),
                    Times::EndedBy(end) => (2, [end, 0, 0, 0]),
                };
                out.head(Tag::Executed, [form, 0, 0], queue);
                out.extend([command, device, before, after]);
                out.extend(times);
            }
        }
        // SAFETY: `extend` has written the first `len` words.
        write(unsafe { std::slice::from_raw_parts(out.words.as_ptr().cast(), out.len) })
    }

    /// Reads a record. The traced program can write anything, so this gives `None` for nonsense.
    #[inline]
    pub fn decode(words: &'a [u64]) -> Option<Self> {
        let (&head, rest) = words.split_first()?;
        let ([tag, first, second, third], queue) = ((head as u32).to_le_bytes(), (head >> 32) as u32);
        Some(match (Tag::from_byte(tag)?, rest) {
            (Tag::Queue, &[device, ref name @ ..]) => {
                Self::Queue { queue, device, out_of_order: first != 0, name: text(name) }
            }
            (Tag::Enqueue, &[command, bytes, ref rest @ ..]) => {
                let (size, name) = match *rest {
                    _ if third & 2 == 0 => (None, rest),
                    [x, y, z, a, b, c, ref name @ ..] => {
                        (Some(WorkSize { global: [x, y, z], local: [a, b, c] }), name)
                    }
                    _ => return None,
                };
                let (action, memory) =
                    (*Action::ALL.get(usize::from(first))?, HostMemory::from_byte(second)?);
                let work = Work { action, bytes: (bytes != u64::MAX).then_some(bytes), memory, size };
                Self::Enqueue { queue, command, work, blocking: third & 1 != 0, name: text(name) }
            }
            (Tag::Depends, commands) => Self::Depends(commands),
            (Tag::AwaitQueue, []) => Self::AwaitQueue { queue },
            (Tag::Executed, &[command, device, before, after, a, b, c, d]) => {
                let times = match first {
                    0 => Times::Device([a, b, c, d]),
                    1 => Times::Callback { start: a, end: b, missed_start: c != 0 },
                    2 => Times::EndedBy(a),
                    _ => return None,
                };
                Self::Executed { queue, command, device, before, after, times }
            }
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn kernel(name: &[u8]) -> Record<'_> {
        let size = Some(WorkSize { global: [64, 2, 0], local: [8, 1, 0] });
        let work = Work { size, ..Work::of(Action::Kernel) };
        Record::Enqueue { queue: 2, command: 1 << 40, work, blocking: false, name }
    }

    #[test]
    fn every_record_reads_back() {
        let read = Work { action: Action::Read, bytes: None, memory: HostMemory::Pinned, size: None };
        let executed =
            |times| Record::Executed { queue: 1, command: 2, device: 3, before: 4, after: 5, times };
        for record in [
            Record::Queue { queue: u32::MAX, device: 77, out_of_order: true, name: b"exactly8" },
            kernel(b"saxpy_kernel"),
            Record::Enqueue { queue: 1, command: 9, work: read, blocking: true, name: b"" },
            Record::Depends(&[3, 4]),
            Record::AwaitQueue { queue: 5 },
            executed(Times::Device([6, 7, 8, 9])),
            executed(Times::Callback { start: 6, end: 7, missed_start: true }),
            executed(Times::EndedBy(6)),
        ] {
            record.encode(|words| assert_eq!(Record::decode(words), Some(record)));
        }
    }

    #[test]
    fn a_huge_name_is_cut() {
        kernel(&[b'k'; 5000]).encode(|words| assert_eq!(Record::decode(words), Some(kernel(&[b'k'; 1024]))));
    }

    #[test]
    fn a_cut_or_foreign_record_is_refused() {
        kernel(b"")
            .encode(|words| (0..words.len()).for_each(|n| assert_eq!(Record::decode(&words[..n]), None)));
        assert_eq!(Record::decode(&[0xff, 1, 2]), None);
    }
}
