//! Classifies AArch64 instructions by their encoding groups. Of SVE, it knows only the loads and stores.

use super::{Class, Decoded, Flow};

/// The frame pointer and the stack pointer.
const STACK: [u32; 2] = [29, 31];
const YIELD: u32 = 0xd503_203f;
const WAIT_FOR_EVENT: u32 = 0xd503_205f;
const NOP: u32 = 0xd503_201f;

pub(super) fn decode(code: &[u8], address: u64) -> Vec<Decoded> {
    let words = code.as_chunks().0.iter().map(|word| u32::from_le_bytes(*word));
    (0..).zip(words).map(|(index, word)| classify(word, address.wrapping_add(4 * index))).collect()
}

fn classify(word: u32, address: u64) -> Decoded {
    let is = |mask: u32, value: u32| word & mask == value;
    // The signed field of `bits` bits from bit `low` on counts instructions.
    let target = |low: u32, bits: u32| {
        address.wrapping_add_signed(i64::from((word << (32 - low - bits)) as i32 >> (32 - bits)) * 4)
    };
    let flow = match () {
        () if is(0xfc00_0000, 0x1400_0000) => Flow::Jump(target(0, 26)),
        () if is(0xff00_0000, 0x5400_0000) || is(0x7e00_0000, 0x3400_0000) => Flow::Branch(target(5, 19)),
        () if is(0x7e00_0000, 0x3600_0000) => Flow::Branch(target(5, 14)),
        () if is(0xfe20_0000, 0xd600_0000) => Flow::Leave,
        () => Flow::Next,
    };
    let has_memory = is(0x0a00_0000, 0x0800_0000) || is(0x9e00_0000, 0x8400_0000);
    let (base, destination) = (word >> 5 & 31, word & 31);
    let is_integer = is(0x1c00_0000, 0x1000_0000) || is(0x0e00_0000, 0x0a00_0000);
    let (is_scalar, is_vector) =
        (is(0x5f20_0c00, 0x1e20_0800) || is(0x5f00_0000, 0x1f00_0000), is(0x9e00_0000, 0x0e00_0000));
    let divides_scalars = is(0xff20_fc00, 0x1e20_1800) || is(0xff3f_fc00, 0x1e21_c000);
    let divides = divides_scalars
        || is(0x7fe0_f800, 0x1ac0_0800)
        || is(0xbfa0_fc00, 0x2e20_fc00)
        || is(0xbfbf_fc00, 0x2ea1_f800);
    let is_exclusive = is(0x3f00_0000, 0x0800_0000) && !is(0x00a0_0000, 0x0080_0000);
    let class = match flow {
        _ if [YIELD, WAIT_FOR_EVENT].contains(&word) => Class::Spin,
        _ if is_exclusive || is(0x3f20_0c00, 0x3820_0000) || is(0xffff_f0ff, 0xd503_30bf) => Class::Atomic,
        _ if divides => Class::Division,
        Flow::Branch(_) => Class::Branch,
        _ if has_memory && !STACK.contains(&base) => Class::Memory,
        _ if is_vector => Class::Vector,
        _ if is_scalar => Class::Scalar,
        _ if is_integer => Class::Integer,
        _ => Class::Other,
    };
    let moves_base = is(0x3b20_0400, 0x3800_0400);
    let is_load = has_memory && word & 1 << 22 != 0 && !moves_base;
    let is_comparison = is_integer && word & 1 << 29 != 0 && destination == 31;
    Decoded {
        address,
        class,
        bits: if is_vector { 128 } else { 64 * u32::from(is_scalar || divides_scalars) },
        flow,
        is_cheap: is_integer && !divides && !is(0x1f00_0000, 0x1b00_0000) || word == NOP,
        is_passive: is_load || is_comparison || flow != Flow::Next || [NOP, YIELD].contains(&word),
        addressed_by: u32::from(has_memory) << base,
        loads: u32::from(is_load) << destination,
    }
}
