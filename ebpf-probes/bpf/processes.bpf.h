// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Follows traced processes through fork, exec and exit.
#pragma once

#include "common.h"
#include "counting.h"
#include "python.h"

static __always_inline void record_task(u8 kind, u8 extra, struct task_struct *task, u32 flags, u64 value) {
    release_calls();
    u64 ids = ids_of(task);
    u64 *body = begin_record(current_ids(), kind, extra, 0, TASK_WORDS + 3);
    if (body) {
        put_task(body, task, ids, flags);
        body[TASK_WORDS] = value;
        body[TASK_WORDS + 1] = BPF_CORE_READ(task, signal, maxrss);
        // The id tells a set of groups from an earlier one at its address.
        body[TASK_WORDS + 2] =
            kind == EXEC ? ((u64)BPF_CORE_READ(task, cgroups) * ODD + bpf_get_current_cgroup_id()) * ODD : 0;
        submit(body);
    }
}

SEC("tp_btf/sched_process_fork")
int on_fork(u64 *ctx) {
    struct task_struct *child = (void *)ctx[1];
    u64 parent_ids = ids_of((void *)ctx[0]);
    u32 flags = flags_of(parent_ids);
    if (!(flags & TRACED)) {
        return 0;
    }
    u32 pid = ids_of(child) >> 32;
    if (pid != parent_ids >> 32 && flags != settings.default_flags &&
        bpf_map_update_elem(&processes, &pid, &flags, BPF_ANY) != 0) {
        count_loss(0);
    }
    record_task(FORK, 0, child, flags, 0);
    return 0;
}

// Whether the user has named the running program.
__noinline int is_detailed(void) {
    // Linux 6.1 leaves the bytes after the name as they are.
    u32 name[4] = {};
    bpf_get_current_comm(name, sizeof(name));
    for (int i = 0; i < MAX_DETAILED_NAMES && settings.detailed[i][0]; i++) {
        const volatile u32 *given = settings.detailed[i];
        if (!((name[0] ^ given[0]) | (name[1] ^ given[1]) | (name[2] ^ given[2]) | (name[3] ^ given[3]))) {
            return 1;
        }
    }
    return 0;
}

SEC("tp_btf/sched_process_exec")
int on_exec(u64 *ctx) {
    struct task_struct *task = (void *)ctx[0];
    u32 pid = ids_of(task) >> 32;
    u32 flags = flags_of((u64)pid << 32);
    if (!(flags & TRACED)) {
        return 0;
    }
    if (settings.only_uid && BPF_CORE_READ(task, cred, euid.val) != settings.only_uid) {
        record_task(TASK_EXIT, 1, task, flags, -1);
        bpf_map_delete_elem(&processes, &pid);
        return 0;
    }
    // What was learned of the old program does not hold for the new one.
    u32 *stored = bpf_map_lookup_elem(&processes, &pid);
    if (stored) {
        *stored = settings.default_flags ? settings.default_flags
                                         : flags & ~FRAGILE & ((1 << INTERPRETER_SHIFT) - 1);
    }
    u32 detailed = TRACED | STACKS;
    if (is_detailed() && bpf_map_update_elem(&processes, &pid, &detailed, BPF_ANY) != 0) {
        count_loss(1);
    }
    record_task(EXEC, 0, task, flags, ctx[1]);
    return 0;
}

SEC("tp_btf/sched_process_exit")
int on_exit(u64 *ctx) {
    struct task_struct *task = (void *)ctx[0];
    u32 pid = ids_of(task) >> 32;
    u32 flags = flags_of((u64)pid << 32);
    if (!(flags & TRACED)) {
        return 0;
    }
    bool last = BPF_CORE_READ(task, signal, live.counter) == 0;
    record_task(TASK_EXIT, last, task, flags, task->exit_code);
    if (last) {
        bpf_map_delete_elem(&processes, &pid);
    }
    return 0;
}

// SIGILL, SIGABRT, SIGBUS, SIGFPE and SIGSEGV.
#define CRASH_SIGNALS (1 << 4 | 1 << 6 | 1 << 7 | 1 << 8 | 1 << 11)
// Some runtimes fault on purpose, and often. So a signal that has a handler gets a stack at most this often.
#define HANDLED_SIGNAL_NS 10000000

SEC("tp_btf/signal_deliver")
int on_signal(u64 *ctx) {
    u32 signal = ctx[0];
    u64 ids = current_ids();
    struct cpu_state *cpu = this_cpu();
    if (!cpu || signal > 31 || !(CRASH_SIGNALS >> signal & 1) || !(flags_of(ids) & TRACED) ||
        ring_is_past(7)) {
        return 0;
    }
    struct kernel_siginfo *info = (void *)ctx[1];
    struct k_sigaction *action = (void *)ctx[2];
    u64 now = bpf_ktime_get_ns();
    if (BPF_CORE_READ(action, sa.sa_handler) && now - cpu->last_signal < HANDLED_SIGNAL_NS) {
        return 0;
    }
    cpu->last_signal = now;
    record_python(flags_of(ids), PYTHON_OF_STACK, 0);
    record_saved_stack(ids, STACK_OF_SIGNAL, (void *)user_registers(), BPF_CORE_READ(info, si_code) > 0);
    return 0;
}
