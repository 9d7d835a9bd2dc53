// How the doubles of CUPTI and NCCL reach the double of the driver. It has one thread and no device: each
// command is given its times as it is enqueued, and a wait sleeps until then.
#pragma once

#include <cupti.h>

#include "workload.h"

// Something that gets an activity record. Its times are on the host's clock.
struct activity {
    CUpti_ActivityKind kind;
    // A CUpti_ActivityMemcpyKind or a CUpti_ActivitySynchronizationType.
    int type;
    uint32_t correlation, stream, event, graph;
    long long start, end;
    size_t bytes;
    const char *name;
};

struct tool {
    void (*call)(CUpti_CallbackId id, CUpti_ApiCallbackSite site, uint32_t correlation);
    void (*activity)(const struct activity *activity);
};

extern struct tool double_tool;

// Launches a kernel that runs until `until` returns, and a millisecond more.
void double_launch_until(const char *name, void (*until)(void));
