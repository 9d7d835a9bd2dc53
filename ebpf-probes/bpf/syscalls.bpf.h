// SPDX-License-Identifier: MIT OR GPL-2.0-only
// System calls, the files that they use, and the stacks of those that get new memory. No buffer is read.
#pragma once

#include "common.h"
#include "counting.h"
#include "files.h"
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
static __noinline int note_allocation(u64 ids, u64 number, u64 saved) {
    struct cpu_state *cpu = this_cpu();
    u64 now = bpf_ktime_get_ns();
    if (!cpu || now - cpu->last_allocation < ALLOCATION_PERIOD_NS || !(flags_of(ids) & STACKS)) {
        return 0;
    }
    const u64 args[] = {syscall_arg(saved, 0), syscall_arg(saved, 1), syscall_arg(saved, 2),
                        syscall_arg(saved, 3)};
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

static __always_inline bool wants_syscalls(u64 ids, u32 flags) {
    return (flags & TRACED) && (ids >> 32 != settings.recorder_pid || (flags & CALIBRATING));
}

SEC("tp_btf/sys_enter")
int on_syscall_enter(u64 *ctx) {
    // They are weft's, not the program's. The recorder ignores an exit that has no entry.
    if (ctx[1] == SYS_URETPROBE || ctx[1] == SYS_UPROBE) {
        return 0;
    }
    u64 ids = current_ids();
    u32 flags = flags_of(ids);
    // A sync's own time is a wait for storage.
    bool may_go_untimed =
        settings.timed_period_ns && !(flags & (STACKS | CALIBRATING)) && class_of(ctx[1]) != CALL_SYNC;
    bool is_timed = wants_syscalls(ids, flags) && !hold_call(ids, ctx[1], may_go_untimed);
    u64 *body = is_timed ? begin_record(ids, SYSCALL_ENTER, 0, ctx[1], 0) : 0;
    if (body) {
        submit(body);
        if (ctx[1] == SYS_MMAP || ctx[1] == SYS_BRK) {
            note_allocation(ids, ctx[1], ctx[0]);
        }
    }
    return 0;
}

// Records the exit of a call of `class`, unless that has used no file. Returns whether it has.
__noinline int record_file_call(u64 ids, u32 flags, u32 class, u64 saved, s64 result) {
    bool has_opened = (class == CALL_OPEN || class == CALL_OPEN_AT) && result >= 0;
    bool has_name = class >= CALL_OPEN && !has_opened;
    u64 file = has_name ? key_of_folder(class, saved, flags)
                        : key_of_descriptor(has_opened ? result : syscall_arg(saved, 0), flags);
    u64 other = 0;
    if (class == CALL_COPY || class == CALL_SENDFILE) {
        other = key_of_descriptor(class == CALL_COPY ? syscall_arg(saved, 2) : syscall_arg(saved, 1), flags);
    }
    if (!(file | other) || !is_of_user(saved)) {
        return 0;
    }
    u64 site = flags & STACKS ? site_of(ids, saved) : 0;
    if (site && is_site_due(site)) {
        record_site(ids, flags, saved, site);
    }
    // Older verifiers lose track of a record that is tested for null twice.
    bool is_named = has_name && site;
    u64 *body = is_named ? begin_record(ids, SYSCALL_EXIT, class, 0, 4 + MAX_NAME_BYTES / 8)
                         : begin_record(ids, SYSCALL_EXIT, class, 0, 4);
    if (!body) {
        return 1;
    }
    if (is_named) {
        u64 name = class == CALL_OPEN || class == CALL_NAMED ? syscall_arg(saved, 0) : syscall_arg(saved, 1);
        bpf_probe_read_user_str(body + 4, MAX_NAME_BYTES, (void *)name);
    }
    body[0] = result;
    body[1] = site;
    body[2] = file;
    body[3] = other;
    submit(body);
    return 1;
}

SEC("tp_btf/sys_exit")
int on_syscall_exit(u64 *ctx) {
    u64 ids = current_ids();
    if (count_call(ids, ctx[1])) {
        return 0;
    }
    u32 flags = flags_of(ids);
    if (!wants_syscalls(ids, flags)) {
        return 0;
    }
    u8 class = class_of(syscall_number(ctx[0]));
    if (class >= CALL_READ && record_file_call(ids, flags, class, as_number(ctx[0]), ctx[1])) {
        return 0;
    }
    struct cpu_state *cpu = this_cpu();
    if (cpu && cpu->allocating_ids == ids) {
        cpu->allocating_ids = 0;
        // A stack must not take the room that events need.
        if (ring_is_past(7)) {
            count_loss(1);
        } else {
            record_python(flags, PYTHON_OF_STACK, 0);
            record_saved_stack(ids, STACK_OF_ALLOCATION, (void *)ctx[0], cpu->allocating_bytes);
        }
    }
    u64 *body = begin_record(ids, SYSCALL_EXIT, 0, 0, 1);
    if (body) {
        body[0] = ctx[1];
        submit(body);
    }
    return 0;
}
