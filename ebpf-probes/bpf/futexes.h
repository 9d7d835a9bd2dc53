// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Counts the `futex` calls that neither sleep nor wake a thread, of which libgomp makes two for each region.
//
// A call's entry is held back on its CPU. Whatever stops the thread before the call's end releases it, so a
// sleep, an interrupt or a sample is always seen inside the call that it belongs to.
#pragma once

#include "common.h"

#define EAGAIN 11

// The programs of system calls can be preempted, and any can be interrupted. The loser leaves the state
// alone.
static __always_inline struct futexes *lock_futexes(struct cpu_state *cpu) {
    if (!cpu || cpu->futexes.is_locked) {
        return 0;
    }
    cpu->futexes.is_locked = 1;
    __asm__ volatile("" ::: "memory");
    return &cpu->futexes;
}

static __always_inline void unlock_futexes(struct futexes *futexes) {
    __asm__ volatile("" ::: "memory");
    futexes->is_locked = 0;
}

// Records this CPU's count, and the entry that it holds.
static __noinline int release_futexes(void) {
    struct cpu_state *cpu = this_cpu();
    struct futexes *futexes = cpu && (cpu->futexes.count || cpu->futexes.entered) ? lock_futexes(cpu) : 0;
    if (!futexes) {
        return 0;
    }
    u64 *body = futexes->count ? begin_record(futexes->ids, SYSCALLS_COUNTED, 0, SYS_FUTEX, 1) : 0;
    if (body) {
        body[0] = futexes->count;
        submit(body);
    }
    body = futexes->entered ? begin_record(futexes->ids, SYSCALL_ENTER, 0, SYS_FUTEX, 0) : 0;
    if (body) {
        body[-1] = futexes->entered;
        submit(body);
    }
    futexes->count = 0;
    futexes->entered = 0;
    unlock_futexes(futexes);
    return 0;
}

// Takes the entry of the system call `number`. Returns whether it holds it.
static __always_inline bool hold_futex(u64 ids, u64 number) {
    struct cpu_state *cpu = this_cpu();
    struct futexes *futexes = cpu && (number == SYS_FUTEX || cpu->futexes.entered) ? lock_futexes(cpu) : 0;
    if (!futexes) {
        return 0;
    }
    bool holds = number == SYS_FUTEX && (futexes->ids == ids || !futexes->count);
    // An earlier entry is still here only if its exit came while the tracepoints were away.
    futexes->entered = holds ? bpf_ktime_get_ns() : 0;
    if (holds) {
        futexes->ids = ids;
    }
    unlock_futexes(futexes);
    return holds;
}

// Takes the exit of a system call. Returns whether it has counted the call.
static __always_inline bool count_futex(struct cpu_state *cpu, u64 ids, s64 result) {
    if (!cpu || !cpu->futexes.entered || cpu->futexes.ids != ids) {
        return 0;
    }
    struct futexes *futexes = result == 0 || result == -EAGAIN ? lock_futexes(cpu) : 0;
    if (!futexes) {
        release_futexes();
        return 0;
    }
    bool is_held = futexes->entered != 0;
    futexes->count += is_held;
    futexes->entered = 0;
    unlock_futexes(futexes);
    return is_held;
}
