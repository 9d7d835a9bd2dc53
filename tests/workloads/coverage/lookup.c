// Calls libgomp by name, and through an address that `dlsym` gave before the test attached. With an argument
// it takes that address from a second copy of libgomp, in a namespace of its own.
#define _GNU_SOURCE
#include <dlfcn.h>

#include "workload.h"

void GOMP_barrier(void);

int main(int argc, char **argv) {
    void *library = argc > 1 ? dlmopen(LM_ID_NEWLM, argv[1], RTLD_NOW) : RTLD_DEFAULT;
    void (*wait_for_tasks)(void) = (void (*)(void))dlsym(library, "GOMP_taskwait");
    REQUIRE(wait_for_tasks != NULL);
    GOMP_barrier();
    gate("start");
    for (int round = 0; round < 50; round++) {
        GOMP_barrier();
        sleep_ns(MS);
        wait_for_tasks();
    }
    SAY("\"rounds\": %d", 50);
    gate("end");
    return 0;
}
