// SPDX-License-Identifier: MIT OR GPL-2.0-only
// What every program needs: who is traced, and how a record is written.
#pragma once

#include "arch.h"
#include "layout.h"

#define TASK_WORDS 4
#define COUNTED_KINDS 8
#define MAX_PID_LEVELS 8
#define CUT_STACK_BYTES 1024
#define SHALLOW_STACK_BYTES 4096
#define MIDDLING_STACK_BYTES 12288
#define KERNEL_STACK_BYTES 16384

// Set by the recorder before it loads the programs.
const volatile struct {
    // The inode of the recorder's PID namespace, or 0 for the first one.
    u32 pid_namespace;
    u32 recorder_pid;
    // The flags of a process that has none of its own.
    u32 default_flags;
    // If not 0, a process that becomes another user is let go.
    u32 only_uid;
    // This kernel returns from a probed call by a system call that seccomp may forbid.
    u32 seccomp_stops_returns;
    u32 cpus_per_ring;
    u32 ring_bytes;
    // If not 0, a CPU times a system call this often, of those by processes whose stacks are not read.
    u32 timed_period_ns;
    u8 syscall_classes[MAX_SYSCALLS];
    // The names of the programs whose stacks may be read, whatever the default.
    u32 detailed[MAX_DETAILED_NAMES][4];
} settings SEC(".rodata.settings") = {};

// The running thread's system calls that have no record yet.
struct held_calls {
    u64 ids;
    // When the present one began, or 0.
    u64 entered;
    u32 number;
    u32 is_locked;
    // Those that have ended: each is a count << 16 | a call's number, or 0.
    u64 counts[COUNTED_KINDS];
};

// Indexed by CPU, not per-CPU: a wake-up marks another CPU's entry.
struct cpu_state {
    // The recorder knows the places of these three.
    u64 lost, lost_stacks;
    // This CPU has woken the recorder since its last round.
    u64 has_signalled;
    // A traced thread may be waiting for this CPU, so it matters who else runs here.
    u64 contended;
    u64 hard_since, hard_until, soft_since, hard_in_soft;
    // The time up to which the stacks of sites have used up their rate.
    u64 next_site;
    // The interrupt that is running has taken a sample.
    u64 has_sampled;
    struct held_calls calls;
    // The time up to which timed calls have used up their rate.
    u64 next_timed;
    // When a signal last had its stack taken here.
    u64 last_signal;
    // The thread whose system call is getting new memory, how much, and when one last did.
    u64 allocating_ids, allocating_bytes, last_allocation;
    // The thread that last had a page fault on a file, when, and that file's inode number.
    u64 faulting_ids, last_fault, faulted_inode;
    u64 padding[3];
};

struct {
    __uint(type, BPF_MAP_TYPE_ARRAY);
    __uint(max_entries, MAX_CPUS);
    __uint(map_flags, 1024); // BPF_F_MMAPABLE
    __type(key, u32);
    __type(value, struct cpu_state);
} cpus SEC(".maps");

struct {
    __uint(type, BPF_MAP_TYPE_ARRAY_OF_MAPS);
    __uint(max_entries, MAX_CPUS / CPUS_PER_RING);
    __type(key, u32);
    __type(value, u32);
} rings SEC(".maps");

// Each process's flags, by its pid in the recorder's namespace.
struct {
    __uint(type, BPF_MAP_TYPE_HASH);
    __uint(max_entries, 32768);
    __type(key, u32);
    __type(value, u32);
} processes SEC(".maps");

static __always_inline struct cpu_state *cpu_state(u32 cpu) {
    return bpf_map_lookup_elem(&cpus, &cpu);
}

static __always_inline struct cpu_state *this_cpu(void) {
    return cpu_state(bpf_get_smp_processor_id());
}

static __always_inline struct task_struct *current_task(void) {
    return (void *)bpf_get_current_task();
}

// Before Linux 5.11, the running task's fields can be read only through a helper.
#define HAS_TYPED_TASK bpf_core_enum_value_exists(enum bpf_func_id, BPF_FUNC_get_current_task_btf)
#define CURRENT_TASK_FIELD(field)                                                                            \
    (HAS_TYPED_TASK ? bpf_get_current_task_btf()->field : BPF_CORE_READ(current_task(), field))

static __always_inline u64 kernel_word(const void *address) {
    u64 word;
    bpf_probe_read_kernel(&word, sizeof(word), address);
    return word;
}

// A global function takes numbers, and no pointers that the verifier knows the type of.
static __always_inline u64 as_number(u64 pointer) {
    return kernel_word(&pointer);
}

// Whether the registers at `saved` are a 64-bit program's, whose system calls weft knows.
static __always_inline bool is_of_user(u64 saved) {
    return (kernel_word(&REG_MODE((const struct registers *)saved)) & MODE_MASK) == MODE_OF_USER;
}

// Where the kernel has saved the registers of the running thread, or 0 if those are no such program's.
static __noinline u64 user_registers(void) {
    u64 saved = bpf_core_enum_value_exists(enum bpf_func_id, BPF_FUNC_task_pt_regs)
                    ? as_number(bpf_task_pt_regs(bpf_get_current_task_btf()))
                    : (u64)BPF_CORE_READ(current_task(), stack) + KERNEL_STACK_BYTES - SAVED_BYTES;
    return !(CURRENT_TASK_FIELD(flags) & PF_KTHREAD) && is_of_user(saved) ? saved : 0;
}

// It is -1 if the thread entered the kernel by a fault or an interrupt.
static __always_inline s64 syscall_number(u64 saved) {
    return (s32)kernel_word((char *)saved + SYSCALL_NUMBER_OFFSET);
}

static __always_inline u64 syscall_arg(u64 saved, int position) {
    const struct registers *regs = (void *)saved;
    const u64 *args[] = SYSCALL_ARGS(regs);
    return kernel_word(args[position]);
}

static __noinline u32 id_in_namespace(struct task_struct *task) {
    struct pid *pid = BPF_CORE_READ(task, thread_pid);
    u32 levels = BPF_CORE_READ(pid, level);
    char *numbers = (char *)pid + bpf_core_field_offset(struct pid, numbers);
    for (u32 level = 1; level < MAX_PID_LEVELS && level <= levels; level++) {
        struct upid *number = (void *)(numbers + (u64)level * bpf_core_type_size(struct upid));
        if (BPF_CORE_READ(number, ns, ns.inum) == settings.pid_namespace) {
            return BPF_CORE_READ(number, nr);
        }
    }
    return BPF_CORE_READ(task, pid) ? FOREIGN_ID : 0;
}

static __always_inline u64 ids_in_namespace(struct task_struct *task) {
    return (u64)id_in_namespace(BPF_CORE_READ(task, group_leader)) << 32 | id_in_namespace(task);
}

// The pid << 32 | tid of a task that a tracepoint passed.
static __always_inline u64 ids_of(struct task_struct *task) {
    return settings.pid_namespace ? ids_in_namespace(task) : (u64)task->tgid << 32 | (u32)task->pid;
}

static __always_inline u64 current_ids(void) {
    return settings.pid_namespace ? ids_in_namespace(current_task()) : bpf_get_current_pid_tgid();
}

static __always_inline u32 flags_of(u64 ids) {
    u32 pid = ids >> 32;
    if (pid == 0 || pid == FOREIGN_ID) {
        return 0;
    }
    u32 *flags = bpf_map_lookup_elem(&processes, &pid);
    return flags ? *flags : settings.default_flags;
}

static __always_inline void count_loss(bool is_stack) {
    struct cpu_state *cpu = this_cpu();
    if (cpu) {
        __sync_fetch_and_add(is_stack ? &cpu->lost_stacks : &cpu->lost, 1);
    }
}

static __always_inline void *ring_of(u64 cpu) {
    u32 index = (u32)cpu / settings.cpus_per_ring;
    return bpf_map_lookup_elem(&rings, &index);
}

static __always_inline u64 bytes_in_ring(void) {
    void *ring = ring_of(bpf_get_smp_processor_id());
    return ring ? bpf_ringbuf_query(ring, BPF_RB_AVAIL_DATA) : 0;
}

// The recorder comes by on a timer. Waking it costs an interrupt and changes the schedule, so that is done
// only once a ring is a quarter full.
static __always_inline bool is_time_to_wake(void) {
    return bytes_in_ring() >= settings.ring_bytes / 4;
}

// It grows past `settings.ring_bytes` once threads crowd the CPUs.
static __always_inline u64 ring_size(void) {
    void *ring = ring_of(bpf_get_smp_processor_id());
    return ring ? bpf_ringbuf_query(ring, BPF_RB_RING_SIZE) : 0;
}

// Whether this many eighths of the ring are in use.
static __always_inline bool ring_is_past(u64 eighths) {
    return bytes_in_ring() * 8 > ring_size() * eighths;
}

// Reserves a record whose body has `words` words, and returns the body. `words` must be a constant.
static __always_inline u64 *begin_record(u64 ids, u64 kind, u8 extra, u16 function, u64 words) {
    u64 cpu = bpf_get_smp_processor_id();
    void *ring = ring_of(cpu);
    u64 *record = ring ? bpf_ringbuf_reserve(ring, (words + 3) * 8, 0) : 0;
    if (!record) {
        count_loss(kind == STACK || kind == KERNEL_STACK || kind == PYTHON_FRAMES || kind == PYTHON_CODE);
        return 0;
    }
    record[0] = ids;
    record[1] = kind | (u64)extra << 8 | (u64)function << 16 | (words + 2) << 32 | cpu << 48;
    record[2] = bpf_ktime_get_ns();
    return record + 3;
}

static __noinline u64 wakeup_flag(void) {
    struct cpu_state *cpu = this_cpu();
    if (!cpu || cpu->has_signalled || !is_time_to_wake()) {
        return BPF_RB_NO_WAKEUP;
    }
    cpu->has_signalled = 1;
    return BPF_RB_FORCE_WAKEUP;
}

static __always_inline void submit(u64 *body) {
    bpf_ringbuf_submit(body - 3, wakeup_flag());
}

static __always_inline u64 birth_word(u64 start_time, u32 task_flags, u32 flags) {
    return (start_time & ~3ULL) | ((task_flags & PF_KTHREAD) != 0) | (flags & TRACED) << 1;
}

static __always_inline void put_task(u64 *words, struct task_struct *task, u64 ids, u32 flags) {
    words[0] = ids;
    words[1] = birth_word(task->start_time, task->flags, flags);
    const volatile u64 *name = (void *)task->comm;
    words[2] = name[0];
    words[3] = name[1];
}

static __always_inline void put_current_task(u64 *words, u64 ids, u32 flags) {
    words[0] = ids;
    words[1] = birth_word(CURRENT_TASK_FIELD(start_time), CURRENT_TASK_FIELD(flags), flags);
    words[2] = words[3] = 0;
    bpf_get_current_comm(words + 2, sizeof(current_task()->comm));
}

// Reserves a stack's record, with `room` bytes for its copy. `room` must be a constant.
static __always_inline u64 *begin_stack(u64 ids, u8 reason, const u64 *registers, u64 room) {
    u64 *body = begin_record(ids, STACK, reason, 0, 6 + room / 8);
    if (body) {
        __builtin_memcpy(body, registers, 5 * sizeof(u64));
    }
    return body;
}

// Copies the user stack from `sp` up, as far as it is mapped.
static __always_inline void copy_deep_stack(u64 ids, u8 reason, const u64 *registers) {
    enum { PAGE = 4096 };
    u64 *body = begin_stack(ids, reason, registers, STACK_BYTES);
    if (!body) {
        return;
    }
    u64 sp = registers[1];
    u64 bytes = (PAGE - 1 - sp % PAGE) % PAGE + 1;
    if (bpf_probe_read_user(body + 6, bytes, (void *)sp) != 0) {
        bytes = 0;
    }
    for (u64 page = 1; page < STACK_BYTES / PAGE && bytes; page++) {
        if (bpf_probe_read_user((char *)(body + 6) + bytes, PAGE, (void *)(sp + bytes)) != 0) {
            break;
        }
        bytes += PAGE;
    }
    body[5] = bytes;
    submit(body);
}

// Copies `bytes` of the stack, unless that is more than `room` or some of it is not in memory.
static __always_inline bool copy_stack(u64 ids, u8 reason, const u64 *registers, u64 bytes, u64 room) {
    // The verifier must see the bound on this very register.
    __asm__ volatile("" : "+r"(bytes));
    if (bytes > room) {
        return 0;
    }
    u64 *body = begin_stack(ids, reason, registers, room);
    if (!body) {
        return 1;
    }
    if (bpf_probe_read_user(body + 6, bytes, (void *)registers[1]) != 0) {
        bpf_ringbuf_discard(body - 3, BPF_RB_NO_WAKEUP);
        return 0;
    }
    body[5] = bytes;
    submit(body);
    return 1;
}

// Most stacks are shallow, and a thousand threads may wake at once, so each takes only the room that it
// needs. The C library puts a thread's descriptor just above its stack.
static __always_inline void record_stack(u64 ids, u8 reason, u64 ip, u64 sp, u64 fp, u64 lr, u64 span) {
    const u64 registers[] = {ip, sp, fp, lr, span};
    struct task_struct *task = current_task();
    u64 to_descriptor = THREAD_POINTER(task) - sp;
    u64 to_start = BPF_CORE_READ(task, mm, start_stack) - sp;
    u64 bytes = to_descriptor < to_start ? to_descriptor : to_start;
    // In such a burst, a site keeps only its innermost frames. Until the recorder is woken, it is not
    // behind.
    if (reason == STACK_OF_SITE && is_time_to_wake() &&
        copy_stack(ids, reason, registers, bytes < CUT_STACK_BYTES ? bytes : CUT_STACK_BYTES,
                   CUT_STACK_BYTES)) {
        return;
    }
    if (!copy_stack(ids, reason, registers, bytes, SHALLOW_STACK_BYTES) &&
        !copy_stack(ids, reason, registers, bytes, MIDDLING_STACK_BYTES)) {
        copy_deep_stack(ids, reason, registers);
    }
}

// The same from the user's registers, which the kernel has saved at `saved`. It has a frame of its own, since
// a program and all that it calls may have only 512 bytes of stack.
static __noinline int record_saved_stack(u64 ids, u8 reason, const void *saved, u64 span) {
    struct registers regs = {};
    bpf_probe_read_kernel(&regs, sizeof(regs), saved);
    record_stack(ids, reason, REG_IP(&regs), REG_SP(&regs), REG_FP(&regs), REG_LR(&regs), span);
    return 0;
}
