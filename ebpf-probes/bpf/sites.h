// SPDX-License-Identifier: MIT OR GPL-2.0-only
// The call paths of sleeps and of calls on files, which are too many to take a stack for each.
//
// A site is a hash of a thread's instruction and stack pointers, and of the program's return addresses near
// the top of its stack. A site's stack is taken when it is new, and again now and then.
#pragma once

#include "common.h"
#include "python.h"

#define SITE_WORDS 64
// How long a site's stack is trusted.
#define SITE_FRESH_NS 20000000
// On average, a CPU takes a site's stack at most this often. New sites may get ahead of that by a burst.
#define SITE_PERIOD_NS 1000000
#define SITE_BURST 4096ULL
// The burst of a crowd of threads, each of which starts up through hundreds of sites of its own.
#define CROWD_SITE_BURST 131072ULL
#define ROOM_FOR_KERNEL_FRAMES (MAX_KERNEL_FRAMES * sizeof(u64))

// When the recorder was last told of each site and each file.
struct {
    __uint(type, BPF_MAP_TYPE_LRU_HASH);
    __uint(max_entries, 8192);
    __type(key, u64);
    __type(value, u64);
} announced SEC(".maps");

struct {
    __uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
    __uint(max_entries, 1);
    __type(key, u32);
    __type(value, u64[SITE_WORDS]);
} stack_tops SEC(".maps");

// The site of the running thread, whose registers are saved at `saved`. It is never 0.
__noinline u64 site_of(u64 ids, u64 saved) {
    u32 first = 0;
    u64 *words = bpf_map_lookup_elem(&stack_tops, &first);
    if (!words) {
        return 1;
    }
    const struct registers *regs = (void *)saved;
    struct mm_struct *mm = CURRENT_TASK_FIELD(mm);
    u64 start = BPF_CORE_READ(mm, start_code);
    u64 end = BPF_CORE_READ(mm, end_code);
    u64 sp = kernel_word(&REG_SP(regs));
    u64 hash = (ids * ODD + kernel_word(&REG_IP(regs))) * ODD + sp;
    bpf_probe_read_user(words, SITE_WORDS * sizeof(u64), (void *)sp);
#pragma unroll
    for (int i = 0; i < SITE_WORDS; i++) {
        s64 outside = (s64)((words[i] - start) | (end - words[i])) >> 63;
        // With a branch here, the verifier would follow every combination.
        __asm__ volatile("" : "+r"(outside));
        hash = hash * 33 + (words[i] & ~outside);
    }
    return hash | 1;
}

// Whether to take the stack of `site` now.
__noinline int is_site_due(u64 site) {
    struct cpu_state *cpu = this_cpu();
    u64 *last = bpf_map_lookup_elem(&announced, &site);
    u64 now = bpf_ktime_get_ns();
    if (!cpu || (last && (now - *last < SITE_FRESH_NS || cpu->next_site > now))) {
        return 0;
    }
    u64 burst = ring_size() > settings.ring_bytes ? CROWD_SITE_BURST : SITE_BURST;
    // A stack must not take the room that events need.
    if (cpu->next_site > now + burst * SITE_PERIOD_NS || ring_is_past(7)) {
        if (!last) {
            count_loss(1);
        }
        return 0;
    }
    cpu->next_site = (cpu->next_site > now ? cpu->next_site : now) + SITE_PERIOD_NS;
    if (last) {
        *last = now;
    } else {
        bpf_map_update_elem(&announced, &site, &now, BPF_ANY);
    }
    return 1;
}

// Records the kernel's frames, if it has any, for the stack that follows.
static __always_inline void record_kernel_stack(void *ctx, u64 ids, u64 earlier_ns) {
    u64 *body = bpf_core_enum_value_exists(enum bpf_func_id, BPF_FUNC_snprintf) && !is_time_to_wake()
                    ? begin_record(ids, KERNEL_STACK, 0, 0, MAX_KERNEL_FRAMES)
                    : 0;
    if (!body) {
        return;
    }
    body[-1] -= earlier_ns;
    if (bpf_get_stack(ctx, body, ROOM_FOR_KERNEL_FRAMES, 0) > 0) {
        submit(body);
    } else {
        bpf_ringbuf_discard(body - 3, BPF_RB_NO_WAKEUP);
    }
}

static __always_inline void record_site(u64 ids, u32 flags, u64 saved, u64 site) {
    record_python(flags, PYTHON_OF_STACK, 0);
    record_saved_stack(ids, STACK_OF_SITE, (void *)saved, site);
}

struct {
    __uint(type, BPF_MAP_TYPE_ARRAY);
    __uint(max_entries, 1);
    __type(key, u32);
    __type(value, char[KERNEL_NAME_BYTES]);
} kernel_name SEC(".maps");

// The recorder runs this to learn the function at an address. Reading /proc/kallsyms takes a thousand times
// as long.
SEC("raw_tp")
int name_kernel_address(u64 *ctx) {
    static const char format[] = "%ps";
    u32 first = 0;
    u64 address = ctx[0];
    char *name = bpf_map_lookup_elem(&kernel_name, &first);
    if (name && bpf_core_enum_value_exists(enum bpf_func_id, BPF_FUNC_snprintf)) {
        bpf_snprintf(name, KERNEL_NAME_BYTES, format, &address, sizeof(address));
    }
    return 0;
}
