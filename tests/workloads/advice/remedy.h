// What the programs with a remedy share. Each takes a mode, and "mended" for the same with the remedy
// applied.
#pragma once

#include "workload.h"

static const char *mode;
static int mended;
static _Thread_local volatile double sink;

static inline void read_arguments(int argc, char **argv) {
    REQUIRE(argc > 1);
    mode = argv[1];
    mended = argc > 2;
}

static inline int is(const char *name) {
    return strcmp(mode, name) == 0;
}

// A fixed amount of arithmetic, of about two nanoseconds a step.
#define KERNEL(name)                                                                                         \
    KEEP __attribute__((unused)) static void name(long steps) {                                              \
        double x = sink + __COUNTER__;                                                                       \
        for (long i = 0; i < steps; i++) {                                                                   \
            x = x * 0.999999 + 1e-6;                                                                         \
        }                                                                                                    \
        sink = x;                                                                                            \
    }

KERNEL(forces)
KERNEL(fluxes)
KERNEL(gradients)
KERNEL(limiters)
KERNEL(sources)
KERNEL(integrate)
KERNEL(viscosity)
KERNEL(boundaries)
KERNEL(pressure)
KERNEL(energy)

// Work with no hot spot. Its parts are rotated, so that they do not keep step with the sampling timer.
static inline void work(long steps) {
    static void (*const parts[])(long) = {forces,    fluxes,    gradients,  limiters, sources,
                                          integrate, viscosity, boundaries, pressure, energy};
    static _Thread_local unsigned turn;
    turn = turn * 1103515245 + 12345;
    for (unsigned part = 0; part < 10; part++) {
        parts[(part + (turn >> 16)) % 10](steps / 10);
    }
}

static inline void say_time(long long started) {
    SAY("\"elapsed\": %lld", now_ns() - started);
}
