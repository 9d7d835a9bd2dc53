// A double of NCCL's all-reduce, for the ranks of one folder. Its kernel runs until all have launched theirs.
#include <fcntl.h>
#include <sys/mman.h>

#include "double.h"

static void await_others(void) {
    static _Atomic int *arrivals;
    static int due;
    if (arrivals == NULL) {
        int file = open("arrivals", O_RDWR | O_CREAT, 0600);
        REQUIRE(file >= 0 && ftruncate(file, sizeof *arrivals) == 0);
        arrivals = mmap(NULL, sizeof *arrivals, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    }
    const char *ranks = getenv("WORLD_SIZE");
    REQUIRE(ranks != NULL);
    due += atoi(ranks);
    for (++*arrivals; *arrivals < due;) {
    }
}

int ncclAllReduce(const void *from, void *to, size_t count, int type, int operation, void *comm,
                  CUstream stream) {
    double_launch_until("ncclDevKernel_AllReduce_Sum_f32_RING_LL", await_others);
    return 0;
}

int ncclGroupEnd(void) {
    return 0;
}
