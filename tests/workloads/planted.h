// What the programs with a planted fault share. Each takes a mode, and "twin" for the same without the fault.
#pragma once

#include "workload.h"

enum { STEPS = 10, MAX_MARKS = 64 };

static const char *mode;
static int planted;

static inline void read_arguments(int argc, char **argv) {
    REQUIRE(argc > 1);
    mode = argv[1];
    planted = argc == 2;
}

static inline int is(const char *name) {
    return strcmp(mode, name) == 0;
}

// The twin runs longer steps, so that it is as long as the planted run.
KEEP __attribute__((unused)) static void smooth(void) {
    BURN((planted ? 10 : 25) * MS);
}

KEEP __attribute__((unused)) static void rebuild_tables(void) {
    BURN(25 * MS);
}

// How long the calling thread has waited for a CPU so far, by the kernel's account.
static inline long long delayed_ns(void) {
    char text[128] = "";
    char *second = NULL;
    FILE *file = fopen("/proc/thread-self/schedstat", "r");
    REQUIRE(file != NULL && fgets(text, sizeof text, file) != NULL && fclose(file) == 0);
    (void)strtoll(text, &second, 10);
    return strtoll(second, NULL, 10);
}

// The moments at which one rank or thread reached the place where one waits for the other.
struct marks {
    long long times[MAX_MARKS];
    int count;
};

static inline void mark(struct marks *marks) {
    REQUIRE(marks->count < MAX_MARKS);
    marks->times[marks->count++] = now_ns();
}

static inline void say_marks(int who, const struct marks *marks) {
    for (int i = 0; i < marks->count; i++) {
        SAY("\"who\": %d, \"step\": %d, \"arrived\": %lld", who, i, marks->times[i]);
    }
}
