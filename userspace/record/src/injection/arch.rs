//! What depends on the processor: the stub's machine code, and a stopped thread's registers.

#[cfg(not(target_arch = "x86_64"))]
pub use self::other::*;
#[cfg(target_arch = "x86_64")]
pub use self::x86_64::*;

#[cfg(target_arch = "x86_64")]
mod x86_64 {
    use weft_wire::handshake::{TRAMPOLINE_BYTES, TRAMPOLINE_TARGET};

    use super::super::trampolines::{Field, Stage};

    // The stub is data here, and runs only in the target. A trampoline enters it with the function that the
    // program called in r11. The address of the fields is in the word before it.
    std::arch::global_asm!(
        ".pushsection .rodata.weft_stub, \"a\", @progbits",
        ".globl weft_stub, weft_stub_end",
        ".hidden weft_stub, weft_stub_end",
        "weft_stub:",
        "2:  mov r10, [rip + 2b - 8]",
        "    cmp byte ptr [r10], {armed}",
        "    je 3f",
        "    jmp r11",
        "3:  push rbp",
        "    mov rbp, rsp",
        "    .irp register, rax, rdi, rsi, rdx, rcx, r8, r9, r11, rbx, r12, r13",
        "    push \\register",
        "    .endr",
        "    mov rbx, r10",
        "    mov al, {armed}",
        "    mov cl, {loading}",
        "    lock cmpxchg [rbx], cl",
        "    jne 6f",
        "    sub rsp, 528",
        "    and rsp, -16",
        "    fxsave64 [rsp + 16]",
        "    call [rbx + {errno_location}]",
        "    mov r12, rax",
        "    mov r13d, [rax]",
        "    mov edi, {monotonic}",
        "    mov rsi, rsp",
        "    call [rbx + {clock_gettime}]",
        "    mov rax, [rsp]",
        "    cmp rax, [rbx + {deadline}]",
        "    mov al, {idle}",
        "    ja 5f",
        "    mov rdi, [rbx + {library}]",
        "    mov esi, {mode}",
        "    call [rbx + {dlopen}]",
        "    test rax, rax",
        "    jz 4f",
        "    mov rdi, rax",
        "    mov rsi, [rbx + {symbol}]",
        "    call [rbx + {dlsym}]",
        "    test rax, rax",
        "    jz 4f",
        "    mov rdi, [rbx + {settings}]",
        "    mov rsi, [rbx + {first}]",
        "    mov rdx, [rbx + {count}]",
        // The saved r11, which the library points at its wrapper.
        "    lea rcx, [rbp - 64]",
        "    call rax",
        "    test al, al",
        "    mov al, {attached}",
        "    jnz 5f",
        "    mov al, {declined}",
        "    jmp 5f",
        // This also keeps the program from finding an error that is not its own.
        "4:  mov rax, [rbx + {dlerror}]",
        "    test rax, rax",
        "    jz 7f",
        "    call rax",
        "7:  mov [rbx + {error}], rax",
        "    mov al, {failed}",
        "5:  mov [rbx], al",
        "    mov [r12], r13d",
        "    fxrstor64 [rsp + 16]",
        "    lea rsp, [rbp - 88]",
        "6:",
        "    .irp register, r13, r12, rbx, r11, r9, r8, rcx, rdx, rsi, rdi, rax, rbp",
        "    pop \\register",
        "    .endr",
        "    jmp r11",
        "weft_stub_end:",
        ".popsection",
        idle = const Stage::Idle as u8,
        armed = const Stage::Armed as u8,
        loading = const Stage::Loading as u8,
        attached = const Stage::Attached as u8,
        declined = const Stage::Declined as u8,
        failed = const Stage::Failed as u8,
        error = const Field::Error.offset(),
        deadline = const Field::Deadline.offset(),
        errno_location = const Field::ErrnoLocation.offset(),
        clock_gettime = const Field::ClockGettime.offset(),
        dlopen = const Field::Dlopen.offset(),
        dlsym = const Field::Dlsym.offset(),
        dlerror = const Field::Dlerror.offset(),
        library = const Field::Library.offset(),
        symbol = const Field::Symbol.offset(),
        settings = const Field::Settings.offset(),
        first = const Field::FirstTrampoline.offset(),
        count = const Field::Trampolines.offset(),
        monotonic = const libc::CLOCK_MONOTONIC,
        // Global, so that libraries which are loaded later find the library's hook.
        mode = const libc::RTLD_NOW | libc::RTLD_GLOBAL,
    );

    /// The code that loads the library, and then goes on with the program's call.
    pub fn stub() -> Option<&'static [u8]> {
        unsafe extern "C" {
            static weft_stub: u8;
            static weft_stub_end: u8;
        }
        let (start, end) = (&raw const weft_stub, &raw const weft_stub_end);
        // SAFETY: the two labels enclose constant bytes.
        Some(unsafe { std::slice::from_raw_parts(start, end as usize - start as usize) })
    }

    /// The code at `address` that enters the `stub` on the way to `target`: `mov r11, target; jmp stub`.
    pub fn trampoline(address: u64, stub: u64, target: u64) -> [u8; TRAMPOLINE_BYTES] {
        let mut code = [0x49, 0xbb, 0, 0, 0, 0, 0, 0, 0, 0, 0xe9, 0, 0, 0, 0, 0xcc];
        code[TRAMPOLINE_TARGET..][..8].copy_from_slice(&target.to_le_bytes());
        code[11..15].copy_from_slice(&(stub.wrapping_sub(address + 15) as u32).to_le_bytes());
        code
    }

    /// Whether code calls through the slot of this relocation: `R_X86_64_GLOB_DAT` or `JUMP_SLOT`.
    pub fn is_call_slot(relocation: u32) -> bool {
        matches!(relocation, 6 | 7)
    }

    /// Whether the traced thread `tid` has stopped. Some system calls fail with EINTR after any stop, and
    /// programs do not expect that, so the kernel is told to restart them unless a handler runs.
    pub fn settle(tid: u32) -> bool {
        use libc::*;
        const ERESTARTNOHAND: i64 = 514;
        #[rustfmt::skip]
        const NEVER_RESTARTED: [c_long; 17] = [
            SYS_epoll_wait, SYS_epoll_pwait, SYS_epoll_pwait2, SYS_rt_sigtimedwait, SYS_semop, SYS_semtimedop,
            SYS_io_getevents, SYS_accept, SYS_accept4, SYS_read, SYS_readv, SYS_recvfrom, SYS_recvmsg,
            SYS_write, SYS_writev, SYS_sendto, SYS_sendmsg,
        ];
        // SAFETY: the kernel fills `registers`, for which any bits are valid, and the rest are plain numbers.
        unsafe {
            let mut registers: user_regs_struct = std::mem::zeroed();
            if ptrace(PTRACE_GETREGS, tid, 0usize, &raw mut registers) != 0 {
                return false;
            }
            if registers.rax as i64 == -i64::from(EINTR)
                && NEVER_RESTARTED.contains(&(registers.orig_rax as _))
            {
                ptrace(PTRACE_POKEUSER, tid, std::mem::offset_of!(user_regs_struct, rax), -ERESTARTNOHAND);
            }
        }
        true
    }
}

/// With no stub, every process is left alone before the rest is needed.
#[cfg(not(target_arch = "x86_64"))]
mod other {
    use weft_wire::handshake::TRAMPOLINE_BYTES;

    pub fn stub() -> Option<&'static [u8]> {
        None
    }

    pub fn trampoline(_address: u64, _stub: u64, _target: u64) -> [u8; TRAMPOLINE_BYTES] {
        [0; TRAMPOLINE_BYTES]
    }

    pub fn is_call_slot(_relocation: u32) -> bool {
        false
    }

    pub fn settle(_tid: u32) -> bool {
        false
    }
}
