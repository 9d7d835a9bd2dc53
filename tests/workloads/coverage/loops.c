// The rarer kinds of OpenMP loop, with the calls that GCC makes of them. Each checks its own result.
#include "recording/account.h"

enum { ROUNDS = 20 };

static volatile unsigned long long many = ROUNDS;

static void count_calls(const char *name, int calls) {
    for (int call = 0; call < calls; call++) {
        count_call(name);
    }
}

// The wait has an argument for each of the eight loops, so two of them are on the stack.
static KEEP void doacross(void) {
    int done = 0;
#define TWICE(index) for (int(index) = 0; (index) < 2; (index)++)
#pragma omp parallel for ordered(8) schedule(static, 1) num_threads(2)
    for (int i = 0; i < ROUNDS; i++) {
        TWICE(a) TWICE(b) TWICE(c) TWICE(d) TWICE(e) TWICE(f) TWICE(g) {
            static int seen[ROUNDS][128];
            int place = a << 6 | b << 5 | c << 4 | d << 3 | e << 2 | f << 1 | g;
#pragma omp ordered depend(sink : i - 1, a, b, c, d, e, f, g)
            seen[i][place] = i == 0 ? 1 : seen[i - 1][place] + 1;
            if (i == ROUNDS - 1) {
                done += seen[i][place];
            }
#pragma omp ordered depend(source)
        }
    }
    REQUIRE(done == ROUNDS * 128);
    count_calls("GOMP_loop_doacross_static_start", 2);
    count_calls("GOMP_doacross_wait", (ROUNDS - 1) * 128);
    count_calls("GOMP_doacross_post", ROUNDS * 128);
}

static KEEP void ordered(void) {
    unsigned long long next = 0;
    unsigned long long end = many;
#pragma omp parallel for ordered schedule(dynamic) num_threads(2)
    for (unsigned long long i = 0; i < end; i++) {
#pragma omp ordered
        REQUIRE(i == next++);
    }
    count_calls("GOMP_loop_ull_ordered_dynamic_start", 2);
    count_calls("GOMP_loop_ull_ordered_dynamic_next", ROUNDS);
    count_calls("GOMP_ordered_start", ROUNDS);
}

static KEEP void task_reduction(void) {
    int sum = 0;
#pragma omp parallel num_threads(2)
#pragma omp for reduction(task, + : sum) schedule(dynamic)
    for (int i = 0; i < ROUNDS; i++) {
#pragma omp task in_reduction(+ : sum)
        sum += 2;
    }
    REQUIRE(sum == 2 * ROUNDS);
    count_calls("GOMP_loop_start", 2);
    count_calls("GOMP_task", ROUNDS);
}

int main(void) {
    doacross();
    ordered();
    task_reduction();
#ifdef TEAMS
#pragma omp teams num_teams(2)
    many = 0;
#endif
    say_account(-1);
    return 0;
}
