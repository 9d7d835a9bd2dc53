//! Classifies x86-64 instructions.

use iced_x86::{Decoder, DecoderOptions, Instruction, Mnemonic, OpKind, Register};

use super::{Class, Decoded, Flow};

/// A function that keeps a frame pointer sets it within this many instructions.
const PROLOGUE: usize = 6;
const CHEAP: &[&str] = &[
    "add", "sub", "inc", "dec", "neg", "not", "and", "or", "xor", "shl", "shr", "sar", "rol", "ror", "lea",
    "cmp", "test",
];
const INTEGER: &[&str] =
    &["imul", "mul", "mulx", "adc", "sbb", "popcnt", "lzcnt", "tzcnt", "bsf", "bsr", "crc32"];
/// How the names of floating-point arithmetic start, and of that on vectors of integers.
const FLOAT: &[&str] =
    &["add", "sub", "mul", "div", "sqrt", "rsqrt", "rcp", "fm", "fnm", "min", "max", "hadd", "round"];
const PACKED: &[&str] = &["padd", "psub", "pmul", "pmadd", "pmin", "pmax", "pdp"];
const X87: &[&str] = &["fadd", "fsub", "fmul", "fdiv", "fsqrt"];

pub(super) fn decode(code: &[u8], address: u64) -> Vec<Decoded> {
    let instructions = Decoder::with_ip(64, code, address, DecoderOptions::NONE).into_iter();
    let instructions = Vec::from_iter(instructions.take_while(|it| !it.is_invalid()));
    let sets_frame = |it: &Instruction| {
        (it.mnemonic(), it.op0_register(), it.op1_register()) == (Mnemonic::Mov, Register::RBP, Register::RSP)
    };
    let frame =
        if instructions.iter().take(PROLOGUE).any(sets_frame) { Register::RBP } else { Register::RSP };
    instructions.iter().map(|it| classify(it, frame)).collect()
}

/// A general register's bit, whatever its width.
fn bit(register: Register) -> u32 {
    let place = |first: Register| (register as u32).checked_sub(first as u32).filter(|place| *place < 16);
    [Register::AX, Register::EAX, Register::RAX].into_iter().find_map(place).map_or(0, |place| 1 << place)
}

fn arithmetic_bits(name: &str, destination: Register) -> u32 {
    let starts = |starts: &[&str]| starts.iter().any(|start| name.starts_with(start));
    let ends = |ends: [&str; 3]| ends.iter().any(|end| name.ends_with(end));
    match destination {
        _ if starts(FLOAT) && ends(["ss", "sd", "sh"]) || starts(X87) => 64,
        _ if !(starts(FLOAT) && ends(["ps", "pd", "ph"]) || starts(PACKED)) => 0,
        register if register >= Register::ZMM0 => 512,
        register if register >= Register::YMM0 => 256,
        _ => 128,
    }
}

/// `frame` is the frame pointer, or else the stack pointer.
fn classify(instruction: &Instruction, frame: Register) -> Decoded {
    let name = format!("{:?}", instruction.mnemonic()).to_lowercase();
    let name = name.strip_prefix('v').unwrap_or(&name);
    let kinds = || (0..instruction.op_count()).map(|operand| instruction.op_kind(operand));
    let is_string = |kind| matches!(kind, OpKind::MemorySegRSI | OpKind::MemoryESRDI);
    let has_memory =
        kinds().any(|kind| kind == OpKind::Memory || is_string(kind)) && !["lea", "nop"].contains(&name);
    let (base, bits) = (instruction.memory_base(), arithmetic_bits(name, instruction.op0_register()));
    // Slots on the stack, and the constants of arithmetic, are in the cache.
    let is_cached = instruction.memory_index() == Register::None
        && ([Register::RSP, frame].contains(&base) || base == Register::RIP && bits > 0);
    let is_direct = instruction.op0_kind() == OpKind::NearBranch64;
    let flow = match name {
        "jmp" if is_direct => Flow::Jump(instruction.near_branch_target()),
        "jmp" | "ret" | "ud2" => Flow::Leave,
        _ if name.starts_with('j') && is_direct => Flow::Branch(instruction.near_branch_target()),
        _ => Flow::Next,
    };
    let class = match name {
        "pause" | "tpause" | "umwait" => Class::Spin,
        _ if instruction.has_lock_prefix() || name == "xchg" && has_memory || name == "mfence" => {
            Class::Atomic
        }
        _ if name.contains("div") || name.contains("sqrt") && !name.starts_with('r') => Class::Division,
        _ if name.starts_with('j') && !matches!(flow, Flow::Jump(_)) => Class::Branch,
        "call" => Class::Other,
        _ if has_memory && !is_cached => Class::Memory,
        _ if bits > 64 => Class::Vector,
        _ if bits > 0 => Class::Scalar,
        _ if CHEAP.contains(&name) || INTEGER.contains(&name) || name.starts_with("cmov") => Class::Integer,
        _ => Class::Other,
    };
    let is_move = name.starts_with("mov") && instruction.op0_kind() == OpKind::Register;
    Decoded {
        address: instruction.ip(),
        class,
        bits,
        flow,
        is_cheap: !has_memory && (CHEAP.contains(&name) || is_move || name == "nop"),
        is_passive: is_move || name.starts_with('j') || ["cmp", "test", "nop", "pause"].contains(&name),
        addressed_by: if has_memory { bit(base) | bit(instruction.memory_index()) } else { 0 },
        loads: if is_move { bit(instruction.op0_register()) } else { 0 },
    }
}
