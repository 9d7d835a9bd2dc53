// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Context switches and wake-ups.
#pragma once

#include "common.h"
#include "counting.h"
#include "files.h"
#include "python.h"
#include "sites.h"

// A softirq that begins this soon after an interrupt is that one's.
#define SOFTIRQ_AFTER_NS 5000
#define FAULT_SLEEPS_WITHIN_NS 2000000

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

// Linux 6.10 added this.
SEC("tp_btf/mm_filemap_fault")
int on_file_fault(u64 *ctx) {
    struct cpu_state *cpu = this_cpu();
    if (cpu) {
        cpu->faulting_ids = bpf_get_current_pid_tgid();
        cpu->last_fault = bpf_ktime_get_ns();
        cpu->faulted_inode = BPF_CORE_READ((struct address_space *)ctx[0], host, i_ino);
    }
    return 0;
}

// Whether the process of `ids` has not slept for the file `inode` before.
static __always_inline bool is_first_fault(u64 ids, u64 inode) {
    u64 key = ((ids >> 32) * ODD + inode) * ODD;
    return !bpf_map_lookup_elem(&announced, &key) &&
           bpf_map_update_elem(&announced, &key, &inode, BPF_ANY) == 0;
}

// What the running thread sleeps on in the system call `number`: a futex's address, a file's key, or 0. In a
// page fault, it is the file's inode number.
__noinline u64 object_of_sleep(u64 saved, s64 number, u32 flags) {
    u8 class = class_of(number);
    if (number < 0) {
        struct cpu_state *cpu = this_cpu();
        bool is_on_file = cpu && cpu->faulting_ids == bpf_get_current_pid_tgid() &&
                          bpf_ktime_get_ns() - cpu->last_fault < FAULT_SLEEPS_WITHIN_NS;
        return is_on_file && (flags & STACKS) ? cpu->faulted_inode : 0;
    }
    if (number == SYS_FUTEX) {
        return syscall_arg(saved, 0);
    }
    return class >= CALL_READ && class <= CALL_INSPECT ? key_of_descriptor(syscall_arg(saved, 0), flags) : 0;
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
    release_calls();
    u8 state = state_of(prev, (bool)ctx[0]);
    cpu->contended = next_ids != 0;
    cpu->allocating_ids = 0;

    bool sleeps = state == STATE_SLEEPING || state == STATE_UNINTERRUPTIBLE;
    u64 saved = sleeps && (prev_flags & TRACED) ? user_registers() : 0;
    s64 number = saved ? syscall_number(saved) : -1;
    u64 object = saved ? object_of_sleep(saved, number, prev_flags) : 0;
    u64 site = saved && (prev_flags & STACKS) ? site_of(prev_ids, saved) : 0;
    if (site && is_site_due(site)) {
        record_kernel_stack(ctx, prev_ids, 0);
        record_site(prev_ids, prev_flags, saved, site);
    }
    u64 *body = begin_record(prev_ids, SWITCH, state, number + 1, 2 * TASK_WORDS + 5);
    if (!body) {
        return 0;
    }
    put_task(body, prev, prev_ids, prev_flags);
    put_task(body + TASK_WORDS, next, next_ids, next_flags);
    u64 *rest = body + 2 * TASK_WORDS;
    rest[0] = prev->min_flt;
    rest[1] = prev->maj_flt;
    rest[2] = saved && !site ? NO_SITE : site;
    rest[3] = object;
    rest[4] = number == SYS_FUTEX ? syscall_arg(saved, 1) << 32 | (u32)syscall_arg(saved, 2) : 0;
    // The recorder finds such a file among the process's mappings, and so must come while it lives.
    bool is_urgent = number < 0 && object && is_first_fault(prev_ids, object);
    bpf_ringbuf_submit(body - 3, is_urgent ? BPF_RB_FORCE_WAKEUP : wakeup_flag());
    return 0;
}

// Through what the running thread wakes another, or that an interrupt does.
static __always_inline u8 channel_of_wake(struct cpu_state *cpu) {
    if (cpu->hard_since || (cpu->soft_since && cpu->soft_since - cpu->hard_until < SOFTIRQ_AFTER_NS)) {
        return BY_INTERRUPT;
    }
    u8 channel = channel_of_waker();
    // A packet for this host is delivered by a softirq inside its sender's system call.
    return cpu->soft_since && channel != BY_SERVER && channel != BY_CLIENT ? BY_INTERRUPT : channel;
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
    u64 waker_ids = current_ids();
    u32 waker_flags = flags_of(waker_ids);
    u64 *body = begin_record(waker_ids, WAKE, channel_of_wake(cpu), 0, 2 * TASK_WORDS + 1);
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
        release_calls();
    }
    u32 flags = flags_of(current_ids());
    if (flags & STACKS) {
        record_kernel_stack(ctx, current_ids(), PYTHON_LEAD_NS);
    }
    record_python(flags, PYTHON_OF_STACK, PYTHON_LEAD_NS);
    return (flags & STACKS) != 0;
}

// The same for a counter. Its interrupt cannot be masked, and so must not write to the rings.
SEC("perf_event")
int on_count(void *ctx) {
    return (flags_of(current_ids()) & STACKS) != 0;
}
