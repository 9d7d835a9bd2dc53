//! The thunks for x86-64.

use std::mem::offset_of;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Relaxed, Release};

use super::{Frame, Stub, THUNKS};
use crate::call::{enter, leave};
use crate::slot::{Home, SLOTS, Slot};
use crate::tls::{CachedCounter, Local, WORD_STUBS};

/// How many arguments are passed in registers.
pub const REGISTER_ARGS: usize = 6;

pub const HAS_STUBS: bool = true;
pub const DWARF_VENDOR: gimli::Vendor = gimli::Vendor::Default;
pub const DWARF_FP: u16 = 6;
pub const DWARF_SP: u16 = 7;

/// The room of each word stub, in thunks. A jump through `ROUTES` would be a third of its cost.
const WORD_STUB_THUNKS: usize = 12;
/// The first thunk that any function can have.
pub const FIRST_THUNK: usize = 2 * WORD_STUBS * WORD_STUB_THUNKS;

/// Takes the index of a thunk that is `stub` itself, if one is left.
pub fn take_special_thunk(stub: Stub) -> Option<usize> {
    static TAKEN: [AtomicUsize; 2] = [const { AtomicUsize::new(0) }; 2];
    let kind = [Stub::AcquireWord, Stub::ReleaseWord].iter().position(|it| *it == stub)?;
    let number = TAKEN[kind].fetch_add(1, Relaxed);
    (number < WORD_STUBS).then_some((2 * number + kind) * WORD_STUB_THUNKS)
}

/// Where each thunk goes on, with its index in r11.
static ROUTES: [AtomicUsize; THUNKS] = [const { AtomicUsize::new(0) }; THUNKS];

/// The address in a saved return address.
pub fn code_address(pointer: u64) -> u64 {
    pointer
}

/// Readies the thunk `index`, with `stub` in front of its wrapper.
pub fn set_stub(index: usize, stub: Stub) {
    unsafe extern "C" {
        fn weft_wrap();
        fn weft_count();
        fn weft_count_acquire();
        fn weft_count_release();
    }
    let route = match stub {
        Stub::None => weft_wrap,
        Stub::Count => weft_count,
        Stub::Acquire | Stub::AcquireWord => weft_count_acquire,
        Stub::Release | Stub::ReleaseWord => weft_count_release,
    };
    ROUTES[index].store(route as *const () as usize, Release);
}

/// Whether a relocation of this type stores a symbol's address: `R_X86_64_64`, `GLOB_DAT` or `JUMP_SLOT`.
pub fn is_address_relocation(kind: u32) -> bool {
    matches!(kind, 1 | 6 | 7)
}

std::arch::global_asm!(
    ".pushsection .text.weft_thunks, \"ax\", @progbits",
    ".macro weft_load_args",
    "    mov rdi, [rbp - 48]",
    "    mov rsi, [rbp - 40]",
    "    mov rdx, [rbp - 32]",
    "    mov rcx, [rbp - 24]",
    "    mov r8, [rbp - 16]",
    "    mov r9, [rbp - 8]",
    // No traced function takes a floating-point argument, and a variadic one is told so here.
    "    xor eax, eax",
    ".endm",
    ".balign 64",
    ".globl weft_thunks",
    ".hidden weft_thunks",
    ".type weft_thunks, @function",
    "weft_thunks:",
    ".cfi_startproc",
    // A whole stub in the place of several thunks. It changes a lock's word from `from` to `to`, and counts that.
    ".macro weft_word_stub from, to",
    "    endbr64",
    ".if \\from",
    "    cmp dword ptr [rip + {waiters}], 0",
    "    jne 7f",
    ".endif",
    "    mov rax, [rip + weft_local@GOTTPOFF]",
    "    mov rdx, [rip + {epoch}]",
    "    cmp rdx, qword ptr fs:[rax + weft_cache + {cache_epoch}]",
    "    jne 6f",
    "5:  mov rdx, qword ptr fs:[rax + weft_cache + {cache_counter}]",
    // A load after the locked instruction would hold up the program's next one.
    "    mov rsi, [rdx]",
    "    inc rsi",
    "    mov eax, \\from",
    "    mov ecx, \\to",
    "    lock cmpxchg [rdi], ecx",
    "    jne 7f",
    "    mov [rdx], rsi",
    "    ret",
    // Fills the stub's cache, if this thread already counts the function.
    "6:  cmp rdx, qword ptr fs:[rax + {local_epoch}]",
    "    jne 7f",
    "    mov rcx, qword ptr fs:[rax + {local_counters}]",
    "    test rcx, rcx",
    "    jz 7f",
    "    mov rsi, [rip + {slots} + 8 * weft_index]",
    "    add rcx, [rsi + {counter_offset}]",
    "    cmp qword ptr [rcx], 0",
    "    je 7f",
    "    mov qword ptr fs:[rax + weft_cache + {cache_counter}], rcx",
    "    mov qword ptr fs:[rax + weft_cache + {cache_epoch}], rdx",
    "    jmp 5b",
    "7:  .byte 0x41, 0xbb",
    "    .long weft_index",
    "    jmp weft_wrap",
    ".set weft_index, weft_index + {word_stub_thunks}",
    ".set weft_cache, weft_cache + {cache_bytes}",
    ".org weft_thunks + 16 * weft_index",
    ".endm",
    ".set weft_index, 0",
    ".set weft_cache, {local_caches}",
    ".rept {word_stubs}",
    "    weft_word_stub 0, 1",
    "    weft_word_stub 1, 0",
    ".endr",
    ".rept {thunks} - {first_thunk}",
    "    endbr64",
    // mov r11d, weft_index; jmp [ROUTES + 8 * weft_index]. As bytes, so that the assembler has no sizes to work out.
    "    .byte 0x41, 0xbb",
    "    .long weft_index",
    "    .byte 0xff, 0x25",
    "    .long {routes} + 8 * weft_index - . - 4",
    "    .set weft_index, weft_index + 1",
    ".endr",
    // Leaves the slot in r10 and its counter in rax, if this thread already counts the function and the caller is not
    // the runtime. Else it goes on to the wrapper.
    ".macro weft_find_counter",
    "    mov rax, [rip + weft_local@GOTTPOFF]",
    "    mov r10, [rip + {epoch}]",
    "    cmp r10, qword ptr fs:[rax + {local_epoch}]",
    "    jne weft_wrap",
    "    lea r10, [rip + {slots}]",
    "    mov r10, [r10 + r11 * 8]",
    "    mov rax, [rsp]",
    "    sub rax, [r10 + {home_start}]",
    "    cmp rax, [r10 + {home_length}]",
    "    jb weft_wrap",
    "    mov rax, [rip + weft_local@GOTTPOFF]",
    "    mov rax, qword ptr fs:[rax + {local_counters}]",
    "    test rax, rax",
    "    jz weft_wrap",
    "    add rax, [r10 + {counter_offset}]",
    "    cmp qword ptr [rax], 0",
    "    je weft_wrap",
    ".endm",
    ".macro weft_entry name",
    ".balign 64",
    ".globl \\name",
    ".hidden \\name",
    "\\name: endbr64",
    ".endm",
    "weft_entry weft_count_release",
    "    cmp dword ptr [rip + {waiters}], 0",
    "    jne weft_wrap",
    "    weft_find_counter",
    "    inc qword ptr [rax]",
    "    jmp qword ptr [r10 + {target}]",
    "weft_entry weft_count",
    "    weft_find_counter",
    "    inc qword ptr [rax]",
    "    jmp qword ptr [r10 + {target}]",
    "weft_entry weft_count_acquire",
    "    weft_find_counter",
    "    push rdi",
    ".cfi_def_cfa_offset 16",
    "    push r11",
    ".cfi_def_cfa_offset 24",
    "    push rax",
    ".cfi_def_cfa_offset 32",
    "    call qword ptr [r10 + {try_lock}]",
    "    pop r10",
    ".cfi_def_cfa_offset 24",
    "    pop r11",
    ".cfi_def_cfa_offset 16",
    "    pop rdi",
    ".cfi_def_cfa_offset 8",
    "    test eax, eax",
    "    jz weft_wrap",
    "    inc qword ptr [r10]",
    "    ret",
    "weft_entry weft_wrap",
    "    push rbp",
    ".cfi_def_cfa_offset 16",
    ".cfi_offset rbp, -16",
    "    mov rbp, rsp",
    ".cfi_def_cfa_register rbp",
    "    sub rsp, {frame}",
    "    mov [rbp - 48], rdi",
    "    mov [rbp - 40], rsi",
    "    mov [rbp - 32], rdx",
    "    mov [rbp - 24], rcx",
    "    mov [rbp - 16], r8",
    "    mov [rbp - 8], r9",
    "    mov edi, r11d",
    "    mov rsi, rsp",
    "    call {enter}",
    "    mov r11, rax",
    "    test rdx, rdx",
    "    js 5f",
    "    jz 4f",
    "    test dl, 1",
    "    jz 3f",
    "    push rax",
    "3:  push qword ptr [rbp + 8 + rdx * 8]",
    "    dec rdx",
    "    jnz 3b",
    "4:  weft_load_args",
    "    call r11",
    ".globl weft_thunk_return",
    ".hidden weft_thunk_return",
    "weft_thunk_return:",
    "    lea rdi, [rbp - {frame}]",
    "    mov rsi, rax",
    "    call {leave}",
    "    leave",
    ".cfi_remember_state",
    ".cfi_def_cfa rsp, 8",
    ".cfi_restore rbp",
    "    ret",
    ".cfi_restore_state",
    "5:  weft_load_args",
    "    leave",
    ".cfi_def_cfa rsp, 8",
    ".cfi_restore rbp",
    "    jmp r11",
    ".cfi_endproc",
    ".size weft_thunks, . - weft_thunks",
    ".popsection",
    thunks = const THUNKS,
    first_thunk = const FIRST_THUNK,
    word_stubs = const WORD_STUBS,
    word_stub_thunks = const WORD_STUB_THUNKS,
    frame = const size_of::<Frame>() - 16,
    routes = sym ROUTES,
    slots = sym SLOTS,
    epoch = sym crate::session::EPOCH,
    waiters = sym crate::openmp::WAITERS,
    local_epoch = const offset_of!(Local, epoch),
    local_counters = const offset_of!(Local, counters),
    local_caches = const offset_of!(Local, word_counters),
    cache_bytes = const size_of::<CachedCounter>(),
    cache_epoch = const offset_of!(CachedCounter, epoch),
    cache_counter = const offset_of!(CachedCounter, counter),
    home_start = const offset_of!(Slot, home) + offset_of!(Home, start),
    home_length = const offset_of!(Slot, home) + offset_of!(Home, length),
    counter_offset = const offset_of!(Slot, counter_offset),
    target = const offset_of!(Slot, target),
    try_lock = const offset_of!(Slot, try_lock),
    enter = sym enter,
    leave = sym leave,
);
