// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Registers and calling conventions.
#pragma once

#include "kernel.h"

#if defined(__TARGET_ARCH_x86)

// The layout is part of the ptrace ABI.
struct registers {
    u64 r15, r14, r13, r12, bp, bx, r11, r10, r9, r8, ax, cx, dx, si, di, orig_ax, ip, cs, flags, sp, ss;
};

#define SYSCALL_NUMBER_OFFSET __builtin_offsetof(struct registers, orig_ax)
#define SYS_FUTEX 202
#define SYS_MMAP 9
#define SYS_BRK 12
#define SYSCALL_ARGS(regs)                                                                                   \
    { &(regs)->di, &(regs)->si, &(regs)->dx, &(regs)->r10 }
// From the saved registers to the top of the kernel's stack, before Linux 5.15.
#define SAVED_BYTES sizeof(struct registers)
// This saved register has this value, under this mask, if a 64-bit program was running.
#define REG_MODE(regs) ((regs)->cs)
#define MODE_MASK 0xffff
#define MODE_OF_USER 0x33
#define REGISTER_ARGS 6
// What a call pushes, and a return pops.
#define CALL_PUSHES 8
#define REG_IP(regs) ((regs)->ip)
#define REG_SP(regs) ((regs)->sp)
#define REG_FP(regs) ((regs)->bp)
#define REG_LR(regs) 0
#define REG_RESULT(regs) ((regs)->ax)
#define THREAD_POINTER(task) BPF_CORE_READ(task, thread.fsbase)

static __always_inline void register_args(const struct registers *regs, u64 *args) {
    args[0] = regs->di;
    args[1] = regs->si;
    args[2] = regs->dx;
    args[3] = regs->cx;
    args[4] = regs->r8;
    args[5] = regs->r9;
}

static __always_inline u64 return_address(const struct registers *regs) {
    u64 address = 0;
    bpf_probe_read_user(&address, sizeof(address), (void *)regs->sp);
    return address;
}

#elif defined(__TARGET_ARCH_arm64)

struct registers {
    u64 x[31], sp, pc, pstate;
};

// It follows these and the first argument.
#define SYSCALL_NUMBER_OFFSET (sizeof(struct registers) + sizeof(u64))
#define SYS_FUTEX 98
#define SYS_MMAP 222
#define SYS_BRK 214
// The result replaces the first, of which a copy follows the registers.
#define SYSCALL_ARGS(regs)                                                                                   \
    { (const u64 *)((regs) + 1), &(regs)->x[1], &(regs)->x[2], &(regs)->x[3] }
#define SAVED_BYTES 336
#define REG_MODE(regs) ((regs)->pstate)
#define MODE_MASK 0x1f
#define MODE_OF_USER 0
#define REGISTER_ARGS 8
#define CALL_PUSHES 0
#define REG_IP(regs) ((regs)->pc)
#define REG_SP(regs) ((regs)->sp)
#define REG_FP(regs) ((regs)->x[29])
#define REG_LR(regs) ((regs)->x[30])
#define REG_RESULT(regs) ((regs)->x[0])
#define THREAD_POINTER(task) BPF_CORE_READ(task, thread.uw.tp_value)

static __always_inline void register_args(const struct registers *regs, u64 *args) {
#pragma unroll
    for (int i = 0; i < REGISTER_ARGS; i++) {
        args[i] = regs->x[i];
    }
}

static __always_inline u64 return_address(const struct registers *regs) {
    return regs->x[30];
}

#endif
