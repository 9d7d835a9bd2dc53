// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Counts the system calls that are not worth two records: a `futex` that neither sleeps nor wakes a thread,
// of which libgomp makes two for each region, and those past a rate from processes whose stacks are not read.
//
// A call's entry is held back on its CPU. Whatever stops the thread before the call's end releases it, so a
// sleep, an interrupt or a sample is always seen inside the call that it belongs to.
#pragma once

#include "common.h"

#define EAGAIN 11
// How many timed calls a CPU may get ahead of its rate.
#define TIMED_BURST 2048ULL

// The programs of system calls can be preempted, and any can be interrupted. The loser leaves the state
// alone.
static __always_inline struct held_calls *lock_calls(struct cpu_state *cpu) {
    if (!cpu || cpu->calls.is_locked) {
        return 0;
    }
    cpu->calls.is_locked = 1;
    __asm__ volatile("" ::: "memory");
    return &cpu->calls;
}

static __always_inline void unlock_calls(struct held_calls *calls) {
    __asm__ volatile("" ::: "memory");
    calls->is_locked = 0;
}

// Records this CPU's counts, and the entry that it holds.
__noinline int release_calls(void) {
    struct cpu_state *cpu = this_cpu();
    struct held_calls *calls = cpu && (cpu->calls.counts[0] || cpu->calls.entered) ? lock_calls(cpu) : 0;
    if (!calls) {
        return 0;
    }
    u64 *body = calls->counts[0] ? begin_record(calls->ids, SYSCALLS_COUNTED, 0, 0, COUNTED_KINDS) : 0;
    if (body) {
        __builtin_memcpy(body, calls->counts, sizeof(calls->counts));
        submit(body);
    }
    body = calls->entered ? begin_record(calls->ids, SYSCALL_ENTER, 0, calls->number, 0) : 0;
    if (body) {
        body[-1] = calls->entered;
        submit(body);
    }
    __builtin_memset(calls->counts, 0, sizeof(calls->counts));
    calls->entered = 0;
    unlock_calls(calls);
    return 0;
}

// Whether this CPU has timed as many calls as it may by `now`. If not, it is about to time one more.
static __always_inline bool is_past_rate(struct cpu_state *cpu, u64 now) {
    if (cpu->next_timed > now + TIMED_BURST * settings.timed_period_ns) {
        return 1;
    }
    cpu->next_timed = (cpu->next_timed > now ? cpu->next_timed : now) + settings.timed_period_ns;
    return 0;
}

// Takes the entry of the system call `number`, which `may_go_untimed`. Returns whether it holds it.
static __always_inline bool hold_call(u64 ids, u64 number, bool may_go_untimed) {
    struct cpu_state *cpu = this_cpu();
    bool is_candidate = number == SYS_FUTEX || may_go_untimed;
    struct held_calls *calls = cpu && (is_candidate || cpu->calls.entered) ? lock_calls(cpu) : 0;
    if (!calls) {
        return 0;
    }
    u64 now = bpf_ktime_get_ns();
    bool holds = is_candidate && (calls->ids == ids || !calls->counts[0]) &&
                 (number == SYS_FUTEX || is_past_rate(cpu, now));
    // An earlier entry is still here only if its exit came while the tracepoints were away.
    calls->entered = holds ? now : 0;
    if (holds) {
        calls->ids = ids;
        calls->number = number;
    }
    unlock_calls(calls);
    return holds;
}

// Adds the held call to its count. Returns whether there is room for that.
static __always_inline bool add_held_call(struct held_calls *calls) {
    for (int kind = 0; kind < COUNTED_KINDS; kind++) {
        u64 word = calls->counts[kind];
        if (!word || (u16)word == (u16)calls->number) {
            calls->counts[kind] = (word | (u16)calls->number) + (1 << 16);
            calls->entered = 0;
            return 1;
        }
    }
    return 0;
}

// Takes the exit of a system call. Returns whether it has counted the call.
__noinline int count_call(u64 ids, s64 result) {
    struct cpu_state *cpu = this_cpu();
    if (!cpu || !cpu->calls.entered || cpu->calls.ids != ids) {
        return 0;
    }
    struct held_calls *calls =
        cpu->calls.number != SYS_FUTEX || result == 0 || result == -EAGAIN ? lock_calls(cpu) : 0;
    bool is_counted = calls && calls->entered && add_held_call(calls);
    if (calls) {
        unlock_calls(calls);
    }
    if (!is_counted) {
        release_calls();
    }
    return is_counted;
}
