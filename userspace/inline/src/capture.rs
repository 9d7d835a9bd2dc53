//! Copies the memory that a function's row asks for, as the BPF programs do.

use weft_apis::{Abi, Count, Function, Item, Read};
use weft_ebpf_probes::layout::MAX_NUMBERED_WORDS;
use weft_ebpf_probes::raw::block_head;

use crate::arch::Args;
use crate::repeat::Fingerprint;

/// Pointers below this are null, or a marker such as `MPI_STATUS_IGNORE`.
const FIRST_ADDRESS: u64 = 4096;
/// Four such blocks fit a record. The decoder takes the rest of a longer one as unknown.
const MAX_BLOCK_BYTES: usize = 120 << 10;

/// A block to copy.
#[derive(Clone, Copy)]
pub struct Block {
    pub pointer: u8,
    item_bytes: u8,
    count: Count,
}

/// What to copy for one function.
#[derive(Default)]
pub struct Plan {
    pub at_entry: Vec<Block>,
    pub at_exit: Vec<Block>,
    /// The statuses, at their largest.
    pub statuses: Option<Block>,
}

impl Plan {
    /// The plan for an MPI function. The OpenCL layer takes what it needs itself.
    pub fn new(row: &Function, abi: Abi) -> Self {
        if abi == Abi::Unknown {
            return Self::default();
        }
        let block = |read: &Read| Block {
            pointer: read.pointer,
            item_bytes: abi.size_of(read.item) as u8,
            count: read.count,
        };
        let has_length = |read: &&Read| !matches!(read.count, Count::Fixed(2..));
        let blocks = |at_exit| {
            row.reads.iter().filter(has_length).filter(|read| read.at_exit == at_exit).map(block).collect()
        };
        let statuses =
            row.reads.iter().find(|read| read.item == Item::Status).map(block).map(|block| {
                match (block.count, row.position(weft_apis::Arg::Length)) {
                    (Count::Pointed(_), Some(length)) => Block { count: Count::Arg(length as u8), ..block },
                    _ => block,
                }
            });
        Self { at_entry: blocks(false), at_exit: blocks(true), statuses }
    }
}

/// The `int` that the argument at `position` points to.
#[inline(always)]
pub fn int_at(args: Args, position: usize) -> Option<i32> {
    let address = args.get(position);
    // SAFETY: the program passed this pointer for the library to use as an int.
    (address >= FIRST_ADDRESS).then(|| unsafe { (address as *const i32).read_unaligned() })
}

impl Block {
    /// The size of the whole array.
    #[inline(always)]
    pub fn array_bytes(&self, args: Args) -> usize {
        let count = match self.count {
            Count::Fixed(count) => count.into(),
            Count::Arg(position) => args.get(position.into()) as i32,
            Count::Pointed(position) => int_at(args, position.into()).unwrap_or(0),
        };
        count.max(0) as usize * usize::from(self.item_bytes)
    }

    #[inline(always)]
    fn bytes(&self, args: Args) -> usize {
        if args.get(self.pointer.into()) < FIRST_ADDRESS {
            0
        } else {
            self.array_bytes(args).min(MAX_BLOCK_BYTES)
        }
    }
}

/// How many words `blocks` take.
#[inline(always)]
pub fn words(blocks: &[Block], args: Args) -> usize {
    blocks.iter().map(|block| 1 + block.bytes(args).div_ceil(8)).sum()
}

/// `print` with what `blocks` hold, unless that is too much to be numbered. Every item is made of `int`s.
#[inline(always)]
pub fn fingerprint(blocks: &[Block], args: Args, mut print: Fingerprint) -> Option<Fingerprint> {
    for block in blocks {
        let (bytes, from) = (block.bytes(args), args.get(block.pointer.into()) as *const u8);
        // SAFETY: as in `copy`. No read goes past the block's end.
        let (word, int) = unsafe {
            (
                |at: usize| from.add(at).cast::<u64>().read_unaligned(),
                |at: usize| u64::from(from.add(at).cast::<u32>().read_unaligned()),
            )
        };
        print = match bytes {
            0 => print.and(0, 0),
            4 => print.and(int(0), 4),
            8 => print.and(word(0), 8),
            16..=32 => {
                print.and(bytes as u64, word(0)).and(word(8), word(bytes - 16)).and(word(bytes - 8), 0)
            }
            _ if bytes > MAX_NUMBERED_WORDS * 8 => return None,
            _ => (0..bytes / 4).fold(print, |print, index| print.and(int(index * 4), bytes as u64)),
        };
    }
    Some(print)
}

/// Copies `blocks` into `out`, which has [`words`] words.
#[inline(always)]
pub fn copy(blocks: &[Block], args: Args, mut out: &mut [u64]) {
    for block in blocks {
        let bytes = block.bytes(args);
        let Some(([head, data @ ..], rest)) = out.split_at_mut_checked(1 + bytes.div_ceil(8)) else { return };
        *head = block_head(block.pointer, bytes);
        let (from, to) = (args.get(block.pointer.into()) as *const u8, data.as_mut_ptr().cast::<u8>());
        // SAFETY: the library reads or has written these bytes itself, and `data` has the room. The common
        // sizes are spelled out so that they need no call.
        unsafe {
            match bytes {
                0 => {}
                4 => from.copy_to_nonoverlapping(to, 4),
                8 => from.copy_to_nonoverlapping(to, 8),
                24 => from.copy_to_nonoverlapping(to, 24),
                _ => from.copy_to_nonoverlapping(to, bytes),
            }
        }
        out = rest;
    }
}
