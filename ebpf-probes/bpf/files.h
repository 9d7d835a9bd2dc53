// SPDX-License-Identifier: MIT OR GPL-2.0-only
// What lies behind a descriptor: a file and its path, a pipe, or one side of a socket.
#pragma once

#include "common.h"
#include "sites.h"

#define S_IFMT 0170000
#define S_IFIFO 0010000
#define S_IFDIR 0040000
#define S_IFBLK 0060000
#define S_IFREG 0100000
#define S_IFSOCK 0140000
#define O_DSYNC 010000
#define AT_FDCWD (-100)
#define AF_UNIX 1
#define MAX_NAME_BYTES 256
#define MAX_PATH_STEPS 32

static __always_inline u8 class_of(u64 number) {
    // The verifier must see the bound on this very register.
    __asm__ volatile("" : "+r"(number));
    return number < MAX_SYSCALLS ? settings.syscall_classes[number] : CALL_OTHER;
}

// The address of the running process's open file `fd`, or 0.
__noinline u64 file_at(u32 fd) {
    if (HAS_TYPED_TASK) {
        struct fdtable *table = bpf_get_current_task_btf()->files->fdt;
        return fd < table->max_fds ? kernel_word(table->fd + fd) : 0;
    }
    struct task_struct *task = current_task();
    struct fdtable *table = BPF_CORE_READ(task, files, fdt);
    return fd < BPF_CORE_READ(table, max_fds) ? kernel_word(BPF_CORE_READ(table, fd) + fd) : 0;
}

static __always_inline u32 type_of(struct file *file) {
    return BPF_CORE_READ(file, f_inode, i_mode) & S_IFMT;
}

// Tells the recorder the names from a file up to the root. Returns whether it has.
__noinline int record_file_path(u64 key, u64 mounted, u64 entry) {
    u64 *body = begin_record(current_ids(), FILE_PATH, 0, 0, 2 + (PATH_BYTES + MAX_NAME_BYTES) / 8);
    if (!body) {
        return 0;
    }
    u64 offset = bpf_core_field_offset(struct mount, mnt);
    struct mount *mount = (void *)(mounted - offset);
    struct dentry *dentry = (void *)entry;
    body[0] = key;
    // The length is kept in the record, where the verifier does not follow its values.
    volatile u64 *length = body + 1;
    *length = 0;
    for (int step = 0; step < MAX_PATH_STEPS; step++) {
        struct dentry *parent = BPF_CORE_READ(dentry, d_parent);
        if (dentry == BPF_CORE_READ(mount, mnt.mnt_root) || dentry == parent) {
            struct mount *outer = BPF_CORE_READ(mount, mnt_parent);
            if (outer == mount) {
                *length |= PATH_IS_WHOLE;
                break;
            }
            dentry = BPF_CORE_READ(mount, mnt_mountpoint);
            mount = outer;
            continue;
        }
        u64 used = *length;
        if (used >= PATH_BYTES) {
            break;
        }
        const unsigned char *name = BPF_CORE_READ(dentry, d_name.name);
        *length += bpf_probe_read_kernel_str((char *)(body + 2) + used, MAX_NAME_BYTES, name) & 511;
        dentry = parent;
    }
    submit(body);
    return 1;
}

// The key of the `struct path` at `address`, which the recorder has then been told of.
__noinline u64 key_of_path(u64 address) {
    struct path *path = (void *)address;
    u64 mounted = (u64)BPF_CORE_READ(path, mnt);
    struct dentry *dentry = BPF_CORE_READ(path, dentry);
    // The name and the parent tell it from an earlier one at its address, and from itself before a rename.
    u64 hash = ((mounted * ODD + (u64)dentry) * ODD + (u64)BPF_CORE_READ(dentry, d_parent)) * ODD;
    u64 key = (hash + BPF_CORE_READ(dentry, d_name.hash_len)) * ODD & ~(u64)FILE_FLAGS;
    u64 unused = 0;
    if (!bpf_map_lookup_elem(&announced, &key) && !ring_is_past(7) &&
        record_file_path(key, mounted, (u64)dentry)) {
        bpf_map_update_elem(&announced, &key, &unused, BPF_ANY);
    }
    return key | IS_FILE;
}

// The key of `fd`, or 0 if that is no file. The key names it only if the process's `flags` allow that.
__noinline u64 key_of_descriptor(u32 fd, u32 flags) {
    struct file *file = (void *)file_at(fd);
    u32 type = type_of(file);
    if (type != S_IFREG && type != S_IFDIR && type != S_IFBLK) {
        return 0;
    }
    u64 is_synchronous = BPF_CORE_READ(file, f_flags) & O_DSYNC ? FILE_IS_SYNCHRONOUS : 0;
    u64 path = (u64)file + bpf_core_field_offset(struct file, f_path);
    return (flags & STACKS ? key_of_path(path) : IS_FILE) | is_synchronous;
}

// The same for the folder from which the running system call, of `class`, looks a name up.
static __always_inline u64 key_of_folder(u8 class, u64 saved, u32 flags) {
    s32 fd = class == CALL_OPEN || class == CALL_NAMED ? AT_FDCWD : (s32)syscall_arg(saved, 0);
    if (fd != AT_FDCWD) {
        return key_of_descriptor(fd, flags);
    }
    struct task_struct *task = current_task();
    struct fs_struct *fs = BPF_CORE_READ(task, fs);
    return flags & STACKS ? key_of_path((u64)fs + bpf_core_field_offset(struct fs_struct, pwd)) : IS_FILE;
}

// An accepted socket inherits its listener's address or backlog.
static __always_inline u8 side_of(struct sock *sock) {
    if (BPF_CORE_READ(sock, __sk_common.skc_family) != AF_UNIX) {
        return BPF_CORE_READ(sock, sk_max_ack_backlog) ? BY_SERVER : BY_CLIENT;
    }
    if (!bpf_core_type_exists(struct unix_sock)) {
        return BY_OTHER;
    }
    struct unix_sock *own = (void *)sock;
    struct unix_sock *peer = (void *)BPF_CORE_READ(own, peer);
    if (BPF_CORE_READ(own, addr)) {
        return BY_SERVER;
    }
    return peer && !BPF_CORE_READ(peer, addr) ? BY_PEER : BY_CLIENT;
}

// Through what the running thread wakes another.
__noinline int channel_of_waker(void) {
    if (CURRENT_TASK_FIELD(flags) & PF_EXITING) {
        return BY_EXIT;
    }
    u64 saved = user_registers();
    u8 class = saved ? class_of(syscall_number(saved)) : CALL_OTHER;
    if (class < CALL_RECEIVE || class > CALL_SENDFILE) {
        return BY_OTHER;
    }
    struct file *file = (void *)file_at(syscall_arg(saved, 0));
    u32 type = type_of(file);
    if (type == S_IFSOCK) {
        struct socket *socket = BPF_CORE_READ(file, private_data);
        return side_of(BPF_CORE_READ(socket, sk));
    }
    if (type == S_IFIFO) {
        return class == CALL_READ || class == CALL_COPY ? BY_PIPE_READER : BY_PIPE_WRITER;
    }
    return BY_OTHER;
}
