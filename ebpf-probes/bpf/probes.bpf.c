// SPDX-License-Identifier: MIT OR GPL-2.0-only
// The same programs as system.bpf.c, and the uprobes'.

#include "calls.bpf.h"
#include "system.bpf.c" // NOLINT(bugprone-suspicious-include)
