// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Context switches and wake-ups.
#pragma once

#include "common.h"
#include "futexes.h"
#include "python.h"

// When each sleeping thread whose stack may be read went to sleep.
struct {
    __uint(type, BPF_MAP_TYPE_LRU_HASH);
    __uint(max_entries, 8192);
    __type(key, u32);
    __type(value, u64);
} asleep_since SEC(".maps");

static __always_inline u8 state_of(struct task_struct *task, bool preempted) {
    u32 state = bpf_core_field_exists(task->__state) ? task->__state
                                                     : BPF_CORE_READ((struct task_struct___old *)task, state);
    if (preempted || state == 0) {
        return STATE_RUNNABLE;
    }
    if (state & TASK_DEAD) {
        return STATE_DEAD;
    }
    // An idle kernel thread is uninterruptible too, but waits for no I/O.
    return (state & (TASK_UNINTERRUPTIBLE | TASK_NOLOAD)) == TASK_UNINTERRUPTIBLE ? STATE_UNINTERRUPTIBLE
                                                                                  : STATE_SLEEPING;
}

static __always_inline void mark_contended(u32 number) {
    struct cpu_state *cpu = cpu_state(number);
    if (cpu && !cpu->contended) {
        cpu->contended = 1;
    }
}

static __always_inline u64 long_sleep(u32 tid) {
    u64 *since = bpf_map_lookup_elem(&asleep_since, &tid);
    if (!since || !*since) {
        return 0;
    }
    u64 span = bpf_ktime_get_ns() - *since;
    *since = 0;
    return span >= LONG_SLEEP_NS ? span : 0;
}

// The system call that `task` is in plus one, or 0. It serves while the tracepoints of system calls are away.
static __always_inline u16 syscall_of(struct task_struct *task) {
    s32 number = -1;
    if (bpf_core_enum_value_exists(enum bpf_func_id, BPF_FUNC_task_pt_regs)) {
        bpf_probe_read_kernel(&number, sizeof(number),
                              (char *)bpf_task_pt_regs(task) + SYSCALL_NUMBER_OFFSET);
    }
    return number >= 0 && number < 0xffff ? number + 1 : 0;
}

SEC("tp_btf/sched_switch")
int on_switch(u64 *ctx) {
    struct task_struct *prev = (void *)ctx[1];
    struct task_struct *next = (void *)ctx[2];
    struct cpu_state *cpu = this_cpu();
    if (!cpu) {
        return 0;
    }
    u64 prev_ids = ids_of(prev);
    u64 next_ids = ids_of(next);
    u32 prev_flags = flags_of(prev_ids);
    u32 next_flags = flags_of(next_ids);
    if (!((prev_flags | next_flags) & TRACED) && !cpu->contended) {
        return 0;
    }
    release_futexes();
    u8 state = state_of(prev, (bool)ctx[0]);
    cpu->contended = next_ids != 0;
    cpu->allocating_ids = 0;
    cpu->slept_ns = next_flags & STACKS ? long_sleep(next_ids) : 0;

    bool sleeps = state == STATE_SLEEPING || state == STATE_UNINTERRUPTIBLE;
    u16 syscall = sleeps && (prev_flags & TRACED) && !(prev->flags & PF_KTHREAD) ? syscall_of(prev) : 0;
    u64 *body = begin_record(prev_ids, SWITCH, state, syscall, 2 * TASK_WORDS + 2);
    if (!body) {
        return 0;
    }
    u64 now = body[-1];
    put_task(body, prev, prev_ids, prev_flags);
    put_task(body + TASK_WORDS, next, next_ids, next_flags);
    body[2 * TASK_WORDS] = prev->min_flt;
    body[2 * TASK_WORDS + 1] = prev->maj_flt;
    submit(body);

    if ((prev_flags & STACKS) && sleeps) {
        u32 tid = prev_ids;
        u64 *since = bpf_map_lookup_elem(&asleep_since, &tid);
        if (since) {
            *since = now;
        } else {
            bpf_map_update_elem(&asleep_since, &tid, &now, BPF_ANY);
        }
    }
    return 0;
}

static __always_inline int record_wake(struct task_struct *task) {
    u64 ids = ids_of(task);
    u32 flags = flags_of(ids);
    struct cpu_state *cpu = this_cpu();
    if (!(flags & TRACED) || !cpu) {
        return 0;
    }
    u32 target = bpf_core_field_exists(task->thread_info.cpu)
                     ? task->thread_info.cpu
                     : BPF_CORE_READ((struct task_struct___old *)task, cpu);
    mark_contended(target);
    // Waiting for a CPU does not make a sleep long.
    u32 tid = ids;
    u64 *since = flags & STACKS ? bpf_map_lookup_elem(&asleep_since, &tid) : 0;
    if (since && bpf_ktime_get_ns() - *since < LONG_SLEEP_NS) {
        *since = 0;
    }
    u64 waker_ids = current_ids();
    u32 waker_flags = flags_of(waker_ids);
    u64 *body = begin_record(waker_ids, WAKE, cpu->hard_since || cpu->soft_since, 0, 2 * TASK_WORDS + 1);
    if (body) {
        put_current_task(body, waker_ids, waker_flags);
        put_task(body + TASK_WORDS, task, ids, flags);
        body[2 * TASK_WORDS] = target;
        submit(body);
    }
    return 0;
}

// Unlike sched_wakeup, this always fires in the waker.
SEC("tp_btf/sched_waking")
int on_waking(u64 *ctx) {
    return record_wake((void *)ctx[0]);
}

SEC("tp_btf/sched_wakeup_new")
int on_wakeup_new(u64 *ctx) {
    return record_wake((void *)ctx[0]);
}

SEC("tp_btf/sched_migrate_task")
int on_migrate(u64 *ctx) {
    if (flags_of(ids_of((void *)ctx[0])) & TRACED) {
        mark_contended(ctx[1]);
    }
    return 0;
}

// Keeps only the samples of processes whose stacks may be read.
SEC("perf_event")
int on_sample(void *ctx) {
    struct cpu_state *cpu = this_cpu();
    if (cpu) {
        cpu->has_sampled = 1;
        release_futexes();
    }
    u32 flags = flags_of(current_ids());
    record_python(flags, PYTHON_OF_STACK, PYTHON_LEAD_NS);
    return (flags & STACKS) != 0;
}

// The same for a counter. Its interrupt cannot be masked, and so must not write to the rings.
SEC("perf_event")
int on_count(void *ctx) {
    return (flags_of(current_ids()) & STACKS) != 0;
}
