// SPDX-License-Identifier: MIT OR GPL-2.0-only
// The few kernel types that the programs use. libbpf finds their real offsets when it loads them.
#pragma once

typedef unsigned char __u8, u8;
typedef unsigned short __u16, u16, __be16;
typedef unsigned int __u32, u32, __be32, __wsum;
typedef unsigned long long __u64, u64;
typedef int __s32, s32;
typedef long long __s64, s64;
typedef _Bool bool;

enum {
    BPF_ANY = 0,
    BPF_RB_NO_WAKEUP = 1,
    BPF_RB_FORCE_WAKEUP = 2,
    BPF_RB_AVAIL_DATA = 0,
    BPF_RB_RING_SIZE = 1
};
enum {
    BPF_MAP_TYPE_HASH = 1,
    BPF_MAP_TYPE_ARRAY = 2,
    BPF_MAP_TYPE_PERCPU_ARRAY = 6,
    BPF_MAP_TYPE_LRU_HASH = 9,
    BPF_MAP_TYPE_ARRAY_OF_MAPS = 12,
};
enum { TASK_UNINTERRUPTIBLE = 0x2, TASK_DEAD = 0x80, TASK_NOLOAD = 0x400 };
enum { PF_EXITING = 0x4, PF_KTHREAD = 0x00200000 };

#include <bpf/bpf_helpers.h>

#include <bpf/bpf_core_read.h>

// Linux 5.11, 5.13 and 5.15 added these helpers.
enum bpf_func_id {
    BPF_FUNC_get_current_task_btf = 158,
    BPF_FUNC_snprintf = 165,
    BPF_FUNC_task_pt_regs = 175
};

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)
struct ns_common {
    unsigned int inum;
};
struct pid_namespace {
    struct ns_common ns;
};
struct upid {
    int nr;
    struct pid_namespace *ns;
};
struct pid {
    unsigned int level;
    struct upid numbers[1];
};
typedef struct {
    int counter;
} atomic_t;
struct signal_struct {
    atomic_t live;
    unsigned long maxrss;
};
typedef struct {
    unsigned int val;
} kuid_t;
struct cred {
    kuid_t euid;
};
struct thread_info {
    u32 cpu;
};
struct seccomp {
    int mode;
};
struct mm_struct {
    unsigned long start_code;
    unsigned long end_code;
    unsigned long start_stack;
    unsigned long brk;
};
struct qstr {
    u64 hash_len;
    const unsigned char *name;
};
struct dentry {
    struct dentry *d_parent;
    struct qstr d_name;
};
struct vfsmount {
    struct dentry *mnt_root;
};
struct mount {
    struct mount *mnt_parent;
    struct dentry *mnt_mountpoint;
    struct vfsmount mnt;
};
struct path {
    struct vfsmount *mnt;
    struct dentry *dentry;
};
struct fs_struct {
    struct path pwd;
};
struct inode {
    unsigned short i_mode;
    unsigned long i_ino;
};
struct address_space {
    struct inode *host;
};
struct file {
    struct path f_path;
    struct inode *f_inode;
    unsigned int f_flags;
    void *private_data;
};
struct fdtable {
    unsigned int max_fds;
    struct file **fd;
};
struct files_struct {
    struct fdtable *fdt;
};
struct sock_common {
    unsigned short skc_family;
};
struct sock {
    struct sock_common __sk_common;
    u32 sk_max_ack_backlog;
};
struct socket {
    struct sock *sk;
};
struct unix_sock {
    void *addr;
    struct sock *peer;
};
// Each architecture has one of these.
struct thread_struct {
    unsigned long fsbase;
    struct {
        unsigned long tp_value;
    } uw;
};
struct task_struct {
    struct thread_info thread_info;
    unsigned int __state;
    void *stack;
    unsigned int flags;
    int exit_code;
    int pid;
    int tgid;
    struct task_struct *group_leader;
    struct pid *thread_pid;
    u64 start_time;
    unsigned long min_flt;
    unsigned long maj_flt;
    const struct cred *cred;
    char comm[16];
    struct signal_struct *signal;
    struct seccomp seccomp;
    struct mm_struct *mm;
    struct fs_struct *fs;
    struct files_struct *files;
    struct css_set *cgroups;
    struct thread_struct thread;
};
// Before Linux 5.14 and 5.16, these had other names.
struct task_struct___old {
    long state;
    unsigned int cpu;
};
struct kernel_siginfo {
    int si_code;
};
struct sigaction {
    void (*sa_handler)(int);
};
struct k_sigaction {
    struct sigaction sa;
};
struct irqaction {
    const char *name;
};
#pragma clang attribute pop
