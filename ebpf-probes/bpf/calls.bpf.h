// SPDX-License-Identifier: MIT OR GPL-2.0-only
// The uprobe lane: one entry and one exit routine for every function, driven by the API tables.
#pragma once

#include "common.h"
#include "python.h"

#define SMALL_BLOCK_BYTES 32
#define ABIS 4
// Pointers below this are null, or a marker such as MPI_STATUS_IGNORE.
#define FIRST_ADDRESS 4096
#define SMALLEST_PAGE 4096

// A block to copy. One with no `item_bytes` is unused.
struct read {
    u8 pointer, item_bytes, count_kind, padding;
    u32 count;
};

struct plan {
    u32 args;
    u32 padding;
    struct read at_entry[MAX_READS], at_exit[MAX_READS];
};

// By function * ABIS + ABI.
struct {
    __uint(type, BPF_MAP_TYPE_ARRAY);
    __uint(max_entries, MAX_FUNCTIONS *ABIS);
    __type(key, u32);
    __type(value, struct plan);
} plans SEC(".maps");

struct place {
    u64 ids, sp, what;
};

struct args {
    u64 values[MAX_ARGS];
};

// The arguments of open calls that copy memory at their exit.
struct {
    __uint(type, BPF_MAP_TYPE_LRU_HASH);
    __uint(max_entries, 8192);
    __type(key, struct place);
    __type(value, struct args);
} open_calls SEC(".maps");

// The pairs of stack pointer and return address whose stack has been copied.
struct {
    __uint(type, BPF_MAP_TYPE_LRU_HASH);
    __uint(max_entries, 16384);
    __type(key, struct place);
    __type(value, u8);
} known_paths SEC(".maps");

static __always_inline struct plan *plan_of(u64 cookie) {
    u32 index = (u16)cookie * ABIS + (cookie >> COOKIE_ABI_SHIFT) % ABIS;
    return bpf_map_lookup_elem(&plans, &index);
}

// An index into the stack must be known to the verifier, so the kernel does the indexing.
static __always_inline u64 arg_at(const struct args *args, u32 position) {
    u64 value = 0;
    bpf_probe_read_kernel(&value, sizeof(value), (char *)args + position % MAX_ARGS * sizeof(u64));
    return value;
}

static __noinline u32 bytes_of(const struct read *read, const struct args *args) {
    s32 count = (s32)read->count;
    if (!read->item_bytes || arg_at(args, read->pointer) < FIRST_ADDRESS) {
        return 0;
    }
    if (read->count_kind == COUNT_ARG) {
        count = (s32)arg_at(args, read->count);
    } else if (read->count_kind == COUNT_POINTED) {
        bpf_probe_read_user(&count, sizeof(count), (void *)arg_at(args, read->count));
    }
    return count > 0 ? (count < MAX_BLOCK_BYTES ? count : MAX_BLOCK_BYTES) * read->item_bytes : 0;
}

// An array of unknown length may end just before a page that cannot be read. Returns how many bytes it has
// copied.
static __always_inline long copy_readable(void *to, u64 bytes, const void *from, u64 room) {
    if (!bpf_probe_read_user(to, bytes, from)) {
        return (long)bytes;
    }
    u64 in_page = SMALLEST_PAGE - (u64)from % SMALLEST_PAGE;
    barrier_var(in_page);
    return in_page > room || bpf_probe_read_user(to, in_page, from) ? 0 : (long)in_page;
}

// Each block gets `room` bytes. A longer one is cut, and the decoder takes the rest as unknown.
static __always_inline void copy_blocks(u64 *blocks, const struct read *reads, const struct args *args,
                                        u64 room) {
#pragma unroll
    for (int i = 0; i < MAX_READS; i++) {
        u64 *block = blocks + i * (1 + room / 8);
        u64 bytes = bytes_of(&reads[i], args);
        long copied = 0;
        if (bytes) {
            void *from = (void *)arg_at(args, reads[i].pointer);
            barrier_var(bytes);
            if (bytes > room) {
                bytes = room;
            }
            if (reads[i].count_kind == COUNT_STRING) {
                copied = bpf_probe_read_user_str(block + 1, bytes, from) - 1;
            } else {
                copied = copy_readable(block + 1, bytes, from, room);
            }
        }
        block[0] = room / 8 << 32 | (copied > 0 ? copied : 0) << 8 | reads[i].pointer;
    }
}

static __always_inline bool needs_room(const struct read *reads, const struct args *args) {
#pragma unroll
    for (int i = 0; i < MAX_READS; i++) {
        if (reads[i].item_bytes && bytes_of(&reads[i], args) > SMALL_BLOCK_BYTES) {
            // A collective's byte counts must not take the room that the calls themselves need.
            return reads[i].count_kind != COUNT_UNKNOWN || !ring_is_past(2);
        }
    }
    return 0;
}

static __always_inline void record_entry(const struct place *call, u8 extra, u64 site,
                                         const struct plan *plan, const struct args *args, u64 room) {
    u64 *body = begin_record(call->ids, ENTER, extra, call->what,
                             2 + MAX_ARGS + (room ? MAX_READS * (1 + room / 8) : 0));
    if (!body) {
        return;
    }
    body[0] = call->sp;
    body[1] = site;
    __builtin_memcpy(body + 2, args, sizeof(*args));
    if (room) {
        copy_blocks(body + 2 + MAX_ARGS, plan->at_entry, args, room);
    }
    submit(body);
}

static __always_inline void record_path(struct registers *regs, u64 ids, u64 site) {
    struct place path = {ids, REG_SP(regs), site};
    u8 known = 1;
    // A path can wait for its next call. It must not take the room that the calls themselves need.
    if (!bpf_map_lookup_elem(&known_paths, &path) && !ring_is_past(4)) {
        bpf_map_update_elem(&known_paths, &path, &known, BPF_ANY);
        record_stack(ids, STACK_OF_CALL, site, path.sp + CALL_PUSHES, REG_FP(regs), 0, 0);
    }
}

// Returns whether the call's return may be probed.
static __noinline bool record_call(struct registers *regs, u64 cookie, u64 ids, u32 flags) {
    struct place call = {ids, REG_SP(regs), (u16)cookie};
    struct plan *plan = plan_of(cookie);
    if (!plan) {
        return 0;
    }
    u32 learned = flags | STACKS | (cookie & COOKIE_MAKES_FRAGILE ? FRAGILE : 0);
    if (learned != flags) {
        u32 pid = call.ids >> 32;
        bpf_map_update_elem(&processes, &pid, &learned, BPF_ANY);
    }
    u64 site = return_address(regs);
    if (!(cookie & COOKIE_BODY)) {
        record_path(regs, call.ids, site);
    }
    if (cookie & COOKIE_BINDING) {
        u64 *body = begin_record(call.ids, BINDING, 0, call.what, 2);
        if (body) {
            body[0] = call.sp;
            body[1] = site;
            submit(body);
        }
        return 0;
    }

    struct args args = {};
    register_args(regs, args.values);
    // The size itself is checked, behind a barrier, because older verifiers lose a bound on the count.
    u64 stack_bytes = ((u64)plan->args - REGISTER_ARGS) * sizeof(u64);
    barrier_var(stack_bytes);
    if (stack_bytes <= (MAX_ARGS - REGISTER_ARGS) * sizeof(u64)) {
        bpf_probe_read_user(args.values + REGISTER_ARGS, stack_bytes, (void *)(call.sp + CALL_PUSHES));
    }
    if (cookie & COOKIE_BODY) {
        args.values[1] = args.values[0];
        args.values[0] = REG_IP(regs) - (cookie >> COOKIE_SKIP_SHIFT);
    }
    if (plan->at_exit[0].item_bytes) {
        bpf_map_update_elem(&open_calls, &call, &args, BPF_ANY);
    }
    u8 extra = MAX_ARGS | (cookie & COOKIE_PASSES_ON ? PASSES_ON : 0);
    if (!plan->at_entry[0].item_bytes) {
        record_entry(&call, extra, site, plan, &args, 0);
    } else if (needs_room(plan->at_entry, &args)) {
        record_entry(&call, extra, site, plan, &args, MAX_BLOCK_BYTES);
    } else {
        record_entry(&call, extra, site, plan, &args, SMALL_BLOCK_BYTES);
    }
    struct task_struct *task = current_task();
    return !(learned & FRAGILE) && !(settings.seccomp_stops_returns && BPF_CORE_READ(task, seccomp.mode));
}

// Returns the same. The stack has no room for the frames of both its parts at once.
static __always_inline bool enter(struct registers *regs) {
    u64 cookie = bpf_get_attach_cookie(regs);
    u64 ids = current_ids();
    u32 flags = flags_of(ids);
    if (!(cookie & (COOKIE_BODY | COOKIE_BINDING))) {
        record_python(flags, PYTHON_OF_CALL, 0);
    }
    return flags & TRACED && record_call(regs, cookie, ids, flags);
}

static __always_inline void record_exit(const struct place *call, u8 extra, u64 result,
                                        const struct plan *plan, const struct args *args, u64 room) {
    u64 *body = begin_record(call->ids, EXIT, extra, call->what, 2 + (room ? MAX_READS * (1 + room / 8) : 0));
    if (!body) {
        return;
    }
    body[0] = call->sp;
    body[1] = result;
    if (room) {
        copy_blocks(body + 2, plan->at_exit, args, room);
    }
    submit(body);
}

static __always_inline void leave(struct registers *regs) {
    u64 cookie = bpf_get_attach_cookie(regs);
    u64 sp = REG_SP(regs) - (cookie & COOKIE_AT_RET ? 0 : CALL_PUSHES);
    struct place call = {current_ids(), sp, (u16)cookie};
    struct plan *plan = plan_of(cookie);
    if (!(flags_of(call.ids) & TRACED) || !plan) {
        return;
    }
    u8 extra = cookie & COOKIE_TAIL_CALL ? TAIL_CALL : 0;
    struct args *args = plan->at_exit[0].item_bytes && !extra ? bpf_map_lookup_elem(&open_calls, &call) : 0;
    if (!args) {
        record_exit(&call, extra, REG_RESULT(regs), plan, args, 0);
    } else if (needs_room(plan->at_exit, args)) {
        record_exit(&call, extra, REG_RESULT(regs), plan, args, MAX_BLOCK_BYTES);
    } else {
        record_exit(&call, extra, REG_RESULT(regs), plan, args, SMALL_BLOCK_BYTES);
    }
}

// The recorder sets these two programs' attach type to what the kernel has: multi or classic uprobes.
SEC("uprobe")
int on_call_entry(struct registers *regs) {
    enter(regs);
    return 0;
}

SEC("uprobe")
int on_call_exit(struct registers *regs) {
    leave(regs);
    return 0;
}

// Linux 7.0 gave this function a parameter.
extern bool bpf_session_is_return___old(void) __weak __ksym;
extern bool bpf_session_is_return___new(void *ctx) __weak __ksym;

// A session can decline each call's return probe, by returning 1.
SEC("uprobe.session")
int on_call_session(struct registers *regs) {
    if (bpf_session_is_return___new ? bpf_session_is_return___new(regs) : bpf_session_is_return___old()) {
        leave(regs);
        return 0;
    }
    return enter(regs) ? 0 : 1;
}
