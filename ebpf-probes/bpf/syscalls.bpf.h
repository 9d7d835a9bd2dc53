// SPDX-License-Identifier: MIT OR GPL-2.0-only
// System calls, and the stacks of those that slept long. Arguments are never read.
#pragma once

#include "common.h"
#include "futexes.h"
#include "python.h"

// Probes enter the kernel by these on x86-64, and AArch64 leaves the numbers unused.
#define SYS_URETPROBE 335
#define SYS_UPROBE 336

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
    if (cpu && cpu->slept_ns) {
        struct registers regs = {};
        u64 span = cpu->slept_ns;
        cpu->slept_ns = 0;
        bpf_probe_read_kernel(&regs, sizeof(regs), (void *)ctx[0]);
        // A stack must not take the room that events need.
        if (ring_is_past(7)) {
            count_loss(1);
        } else {
            record_python(flags_of(ids), PYTHON_OF_STACK, 0);
            record_stack(ids, STACK_OF_SLEEP, REG_IP(&regs), REG_SP(&regs), REG_FP(&regs), REG_LR(&regs),
                         span);
        }
    }
    u64 *body = begin_record(ids, SYSCALL_EXIT, 0, 0, 1);
    if (body) {
        body[0] = ctx[1];
        submit(body);
    }
    return 0;
}
