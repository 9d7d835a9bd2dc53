// Kernels whose speed has one known limit each. The argument names one, and a comment marks its hot line.
#include <pthread.h>
#include <stdatomic.h>

#include "workload.h"

enum { LARGE = 8 << 20, SMALL = 512, RUN_NS = 600 * MS };

typedef double vector __attribute__((vector_size(16)));

static volatile double sink;
static atomic_long counter;
static volatile int is_over;

static unsigned long next_random(void) {
    static unsigned long state = 88172645463325252;
    state = state * 6364136223846793005 + 1442695040888963407;
    return state >> 33;
}

KEEP static void chase(const long *next) {
    static long at;
    long here = at;
    long sum = 0;
    for (long step = 0; step < 100000; step++) {
        here = next[here]; // the line of chase
        sum += step * 3;
    }
    at = here;
    sink = (double)sum;
}

KEEP static void stream(double *restrict a, const double *restrict b, const double *restrict c) {
    for (long i = 0; i < LARGE; i++) {
        a[i] = b[i] + 3 * c[i]; // the line of stream
    }
}

KEEP static void scalar(void) {
    double x = sink;
    for (long step = 0; step < 1000000; step++) { // the loop of scalar
        x = (x * 0.5 + 0.25) * 0.75 + 0.125;      // the line of scalar
    }
    sink = x;
}

KEEP static void vectorised(void) {
    vector x = {sink, sink + 1};
    for (long step = 0; step < 1000000; step++) { // the loop of vectorised
        x = (x * 0.5 + 0.25) * 0.75 + 0.125;      // the line of vectorised
    }
    sink = x[0] + x[1];
}

KEEP static void divide(const double *values) {
    double x = 1 + sink;
    long odd = 0;
    for (long step = 0; step < 1000000; step++) {
        double value = values[step % SMALL];
        x = value / x; // the line of divide
        odd += step & 1;
    }
    sink = x + (double)odd;
}

KEEP static void mispredict(const unsigned char *bits) {
    long ones = 0;
    long zeros = 0;
    for (long i = 0; i < 1000000; i++) {
        if (bits[i] & 1) { // the line of mispredict
            ones += i;
            __asm__ volatile("" : "+r"(ones));
        } else {
            zeros ^= i;
            __asm__ volatile("" : "+r"(zeros));
        }
    }
    sink = (double)(ones + zeros);
}

KEEP static void atomic(void) {
    long sum = 0;
    for (long step = 0; step < 100000; step++) {
        counter += step; // the line of atomic
        sum += step * step;
    }
    sink = (double)sum;
}

static void *end_later(void *unused) {
    sleep_ns(RUN_NS);
    is_over = 1;
    return unused;
}

KEEP static void spin(void) {
    while (!is_over) { // the line of spin
    }
}

int main(int argc, char **argv) {
    REQUIRE(argc > 1);
    const char *name = argv[1];
    double *a = malloc(sizeof(double) * 3 * LARGE);
    long *next = (long *)a;
    unsigned char *bits = (unsigned char *)a;
    REQUIRE(a != NULL);
    for (long i = 0; i < (strcmp(name, "stream") == 0 ? 3L * LARGE : SMALL); i++) {
        a[i] = 1.5 + (double)(i % 7);
    }
    // One cycle through all the places, since the multiplier is 1 more than a multiple of 4.
    for (long i = 0; i < LARGE && strcmp(name, "chase") == 0; i++) {
        next[i] = (i * 1664525 + 1013904223) % LARGE;
    }
    for (long i = 0; i < 1000000 && strcmp(name, "mispredict") == 0; i++) {
        bits[i] = (unsigned char)next_random();
    }
    pthread_t other;
    REQUIRE(pthread_create(&other, NULL, end_later, NULL) == 0);
    while (!is_over) {
        if (strcmp(name, "chase") == 0) {
            chase(next);
        } else if (strcmp(name, "stream") == 0) {
            stream(a, a + LARGE, a + 2L * LARGE);
        } else if (strcmp(name, "scalar") == 0) {
            scalar();
        } else if (strcmp(name, "vectorised") == 0) {
            vectorised();
        } else if (strcmp(name, "divide") == 0) {
            divide(a);
        } else if (strcmp(name, "mispredict") == 0) {
            mispredict(bits);
        } else {
            strcmp(name, "atomic") == 0 ? atomic() : spin();
        }
    }
    pthread_join(other, NULL);
    free(a);
    return 0;
}
