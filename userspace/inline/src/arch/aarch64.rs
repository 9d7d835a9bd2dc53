//! The thunks for AArch64.

use super::{Frame, Stub, THUNKS};
use crate::call::{enter, leave};

/// How many arguments are passed in registers.
pub const REGISTER_ARGS: usize = 8;

pub const HAS_STUBS: bool = false;
pub const DWARF_VENDOR: gimli::Vendor = gimli::Vendor::AArch64;
pub const DWARF_FP: u16 = 29;
pub const DWARF_SP: u16 = 31;

/// Removes the signature that pointer authentication keeps in the top bits.
pub fn code_address(pointer: u64) -> u64 {
    pointer & ((1 << 48) - 1)
}

pub const FIRST_THUNK: usize = 0;

/// All thunks are alike here.
pub fn take_special_thunk(_: Stub) -> Option<usize> {
    None
}

/// Here the wrappers do all the counting.
pub fn set_stub(_: usize, _: Stub) {}

/// Whether a relocation of this type stores a symbol's address: `R_AARCH64_ABS64`, `GLOB_DAT` or `JUMP_SLOT`.
pub fn is_address_relocation(kind: u32) -> bool {
    matches!(kind, 257 | 1025 | 1026)
}

std::arch::global_asm!(
    ".pushsection .text.weft_thunks, \"ax\", @progbits",
    // No traced function takes a floating-point argument, or returns a structure through x8.
    ".macro weft_load_args",
    "    ldp x0, x1, [x29, #-64]",
    "    ldp x2, x3, [x29, #-48]",
    "    ldp x4, x5, [x29, #-32]",
    "    ldp x6, x7, [x29, #-16]",
    ".endm",
    ".macro weft_pop_frame",
    "    mov sp, x29",
    ".cfi_def_cfa sp, 16",
    "    ldp x29, x30, [sp], #16",
    ".cfi_def_cfa_offset 0",
    ".cfi_restore x29",
    ".cfi_restore x30",
    ".endm",
    ".balign 16",
    ".globl weft_thunks",
    ".hidden weft_thunks",
    ".type weft_thunks, @function",
    "weft_thunks:",
    ".cfi_startproc",
    ".set weft_index, 0",
    ".rept {thunks}",
    // bti c, spelled so that it assembles for every revision.
    "    hint #34",
    "    movz w17, #weft_index",
    "    b 2f",
    "    nop",
    "    .set weft_index, weft_index + 1",
    ".endr",
    "2:  stp x29, x30, [sp, #-16]!",
    ".cfi_def_cfa_offset 16",
    ".cfi_offset x29, -16",
    ".cfi_offset x30, -8",
    "    mov x29, sp",
    ".cfi_def_cfa_register x29",
    "    sub sp, sp, #{frame}",
    "    stp x0, x1, [x29, #-64]",
    "    stp x2, x3, [x29, #-48]",
    "    stp x4, x5, [x29, #-32]",
    "    stp x6, x7, [x29, #-16]",
    "    mov w0, w17",
    "    mov x1, sp",
    "    bl {enter}",
    // Only a branch through x16 or x17 may land on a function's `bti c`.
    "    mov x16, x0",
    "    tbnz x1, #63, 5f",
    "    cbz x1, 4f",
    // Copy the stack arguments, into an even number of words.
    "    add x9, x1, #1",
    "    and x9, x9, #-2",
    "    sub sp, sp, x9, lsl #3",
    "    add x10, x29, #16",
    "3:  subs x1, x1, #1",
    "    ldr x9, [x10, x1, lsl #3]",
    "    str x9, [sp, x1, lsl #3]",
    "    b.ne 3b",
    "4:  weft_load_args",
    "    blr x16",
    ".globl weft_thunk_return",
    ".hidden weft_thunk_return",
    "weft_thunk_return:",
    "    mov x1, x0",
    "    sub x0, x29, #{frame}",
    "    bl {leave}",
    ".cfi_remember_state",
    "    weft_pop_frame",
    "    ret",
    ".cfi_restore_state",
    "5:  weft_load_args",
    "    weft_pop_frame",
    "    br x16",
    ".cfi_endproc",
    ".size weft_thunks, . - weft_thunks",
    ".popsection",
    thunks = const THUNKS,
    frame = const size_of::<Frame>() - 16,
    enter = sym enter,
    leave = sym leave,
);
