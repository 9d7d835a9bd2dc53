// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Joins the programs of the kernel's own events into one object.

#include "interrupts.bpf.h"
#include "processes.bpf.h"
#include "scheduler.bpf.h"
#include "syscalls.bpf.h"

char LICENSE[] SEC("license") = "Dual MIT/GPL";
