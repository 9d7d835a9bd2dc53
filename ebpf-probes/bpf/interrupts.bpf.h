// SPDX-License-Identifier: MIT OR GPL-2.0-only
// The time that interrupts and softirqs take from traced threads.
#pragma once

#include "common.h"
#include "counting.h"

#define NAME_WORDS 3

static __always_inline void record_interrupt(u8 class, u16 number, u64 span, const char *name) {
    u64 ids = current_ids();
    u64 *body = flags_of(ids) & TRACED ? begin_record(ids, INTERRUPT, class, number, 3 + NAME_WORDS) : 0;
    if (!body) {
        return;
    }
    body[0] = span;
    body[1] = CURRENT_TASK_FIELD(min_flt);
    body[2] = CURRENT_TASK_FIELD(maj_flt);
    body[3] = 0;
    if (name) {
        bpf_probe_read_kernel_str(body + 3, NAME_WORDS * sizeof(u64), name);
    }
    submit(body);
}

static __always_inline int enter_hard(void) {
    struct cpu_state *cpu = this_cpu();
    if (cpu) {
        cpu->hard_since = bpf_ktime_get_ns();
    }
    return 0;
}

static __always_inline int leave_hard(u8 class, const char *name) {
    struct cpu_state *cpu = this_cpu();
    if (cpu && cpu->hard_since) {
        cpu->hard_until = bpf_ktime_get_ns();
        u64 span = cpu->hard_until - cpu->hard_since;
        cpu->hard_since = 0;
        cpu->hard_in_soft += span;
        record_interrupt(class, cpu->has_sampled, span, name);
        cpu->has_sampled = 0;
        release_calls();
    }
    return 0;
}

// Each exit comes first, so that it is attached first and no entry goes without one.
SEC("tp_btf/irq_handler_exit")
int on_irq_exit(u64 *ctx) {
    return leave_hard(IRQ_DEVICE, ((struct irqaction *)ctx[1])->name);
}

SEC("tp_btf/irq_handler_entry")
int on_irq_entry(u64 *ctx) {
    return enter_hard();
}

SEC("tp_btf/softirq_exit")
int on_softirq_exit(u64 *ctx) {
    struct cpu_state *cpu = this_cpu();
    if (cpu && cpu->soft_since) {
        // A hard interrupt can come between any two of these readings.
        u64 nested = cpu->hard_in_soft;
        u64 whole = bpf_ktime_get_ns() - cpu->soft_since;
        u64 span = whole > nested ? whole - nested : 0;
        cpu->soft_since = 0;
        record_interrupt(IRQ_SOFT, ctx[0], span, 0);
    }
    return 0;
}

SEC("tp_btf/softirq_entry")
int on_softirq_entry(u64 *ctx) {
    struct cpu_state *cpu = this_cpu();
    if (cpu) {
        cpu->soft_since = bpf_ktime_get_ns();
        cpu->hard_in_soft = 0;
    }
    return 0;
}

// x86 has tracepoints of its own for these. Elsewhere they are device interrupts.
SEC("tp_btf/local_timer_exit")
int on_timer_exit(u64 *ctx) {
    return leave_hard(IRQ_TIMER, 0);
}

SEC("tp_btf/local_timer_entry")
int on_timer_entry(u64 *ctx) {
    return enter_hard();
}

SEC("tp_btf/call_function_single_exit")
int on_ipi_exit(u64 *ctx) {
    return leave_hard(IRQ_CALL, 0);
}

SEC("tp_btf/call_function_single_entry")
int on_ipi_entry(u64 *ctx) {
    return enter_hard();
}
