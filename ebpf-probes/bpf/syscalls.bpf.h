// SPDX-License-Identifier: MIT OR GPL-2.0-only
// System calls, and the stacks of those that slept long or got new memory. Of their arguments, only the sizes
// and flags of `mmap` and `brk` are read.
#pragma once

#include "common.h"
#include "futexes.h"
#include "python.h"

// Probes enter the kernel by these on x86-64, and AArch64 leaves the numbers unused.
#define SYS_URETPROBE 335
#define SYS_UPROBE 336

#define PROT_WRITE 2
#define MAP_ANONYMOUS 0x20
#define MAP_STACK 0x20000
#define LEAST_ALLOCATION_BYTES 65536
// Each CPU takes the stack of an allocation at most this often.
#define ALLOCATION_PERIOD_NS 20000000

// Has the exit of this `mmap` or `brk` take a stack, if it asks for much memory.
static __noinline int note_allocation(u64 ids, u64 number, const void *entry) {
    struct cpu_state *cpu = this_cpu();
    u64 now = bpf_ktime_get_ns();
    if (!cpu || now - cpu->last_allocation < ALLOCATION_PERIOD_NS || !(flags_of(ids) & STACKS)) {
        return 0;
    }
    struct registers regs = {};
    bpf_probe_read_kernel(&regs, sizeof(regs), entry);
    const u64 args[] = SYSCALL_ARGS(&regs);
    struct task_struct *task = current_task();
    bool is_heap = args[2] & PROT_WRITE && (args[3] & (MAP_ANONYMOUS | MAP_STACK)) == MAP_ANONYMOUS;
    s64 bytes = (s64)(number == SYS_BRK ? args[0] - BPF_CORE_READ(task, mm, brk) : is_heap * args[1]);
    if (bytes >= LEAST_ALLOCATION_BYTES) {
        cpu->allocating_ids = ids;
        cpu->allocating_bytes = bytes;
        cpu->last_allocation = now;
    }
    return 0;
}

static __always_inline bool wants_syscalls(u64 ids) {
    u32 flags = flags_of(ids);
    return (flags & TRACED) && (ids >> 32 != settings.recorder_pid || (flags & CALIBRATING));
}

SEC("tp_btf/sys_enter")
int on_syscall_enter(u64 *ctx) {
    // They are weft's, not the program's. The recorder ignores an exit that has no entry.
    if (ctx[1] == SYS_URETPROBE || ctx[1] == SYS_UPROBE) {
        return 0;
    }
    u64 ids = current_ids();
    u64 *body =
        wants_syscalls(ids) && !hold_futex(ids, ctx[1]) ? begin_record(ids, SYSCALL_ENTER, 0, ctx[1], 0) : 0;
    if (body) {
        submit(body);
        if (ctx[1] == SYS_MMAP || ctx[1] == SYS_BRK) {
            note_allocation(ids, ctx[1], (void *)ctx[0]);
        }
    }
    return 0;
}

SEC("tp_btf/sys_exit")
int on_syscall_exit(u64 *ctx) {
    u64 ids = current_ids();
    struct cpu_state *cpu = this_cpu();
    if (count_futex(cpu, ids, ctx[1]) || !wants_syscalls(ids)) {
        return 0;
    }
    if (cpu && (cpu->slept_ns || cpu->allocating_ids == ids)) {
        u8 reason = cpu->slept_ns ? STACK_OF_SLEEP : STACK_OF_ALLOCATION;
        u64 span = cpu->slept_ns ? cpu->slept_ns : cpu->allocating_bytes;
        cpu->slept_ns = 0;
        cpu->allocating_ids = 0;
        // A stack must not take the room that events need.
        if (ring_is_past(7)) {
            count_loss(1);
        } else {
            record_python(flags_of(ids), PYTHON_OF_STACK, 0);
            record_saved_stack(ids, reason, (void *)ctx[0], span);
        }
    }
    u64 *body = begin_record(ids, SYSCALL_EXIT, 0, 0, 1);
    if (body) {
        body[0] = ctx[1];
        submit(body);
    }
    return 0;
}
