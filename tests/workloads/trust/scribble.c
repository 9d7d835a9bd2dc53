// Writes seeded garbage over its own buffer, as a program with a wild pointer might: scribble SEED BYTES.
// First it changes bytes of real blocks, so that they reach the decoders. At the end it breaks the header
// too.
#define _GNU_SOURCE
#include "workload.h"

#include <mpi.h>
#include <sys/mman.h>

enum {
    HEADER_BYTES = 48 << 10,
    SLOT_BYTES = 64 << 10,
    BLOCK_HEADER_BYTES = 64,
    TIMES = 28 << 10,
    NOTES = 44 << 10
};

static uint64_t state;

static uint64_t below(uint64_t bound) {
    state = state * 6364136223846793005ULL + 1442695040888963407ULL;
    return (state >> 24) % bound;
}

static unsigned char *find_buffer(void) {
    FILE *maps = fopen("/proc/self/maps", "r");
    char line[512];
    uint64_t largest = 0, buffer = 0;
    REQUIRE(maps != NULL);
    while (fgets(line, sizeof line, maps) != NULL) {
        char *rest = NULL;
        uint64_t start = strtoull(line, &rest, 16), size = strtoull(rest + 1, NULL, 16) - start;
        if (strstr(line, "/memfd:weft") != NULL && size > largest) {
            largest = size;
            buffer = start;
        }
    }
    fclose(maps);
    REQUIRE(buffer != 0);
    // A second mapping stays when the library lets go of its own.
    void *alias = mremap((void *)buffer, 0, largest, MREMAP_MAYMOVE); // NOLINT(*-int-to-ptr)
    REQUIRE(alias != MAP_FAILED);
    return alias;
}

static void exchange(int count) {
    for (int i = 0; i < count; i++) {
        int value = 0;
        MPI_Request requests[2];
        MPI_Irecv(&value, 1, MPI_INT, 0, i, MPI_COMM_WORLD, &requests[0]);
        MPI_Isend(&i, 1, MPI_INT, 0, i, MPI_COMM_WORLD, &requests[1]);
        MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
        REQUIRE(value == i);
    }
}

int main(int argc, char **argv) {
    REQUIRE(argc == 3);
    state = strtoull(argv[1], NULL, 10);
    MPI_Init(NULL, NULL);
    unsigned char *buffer = find_buffer();
    exchange(5000);
    sleep_ns(300 * MS);
    const size_t areas[] = {BLOCK_HEADER_BYTES, BLOCK_HEADER_BYTES, TIMES, NOTES};
    for (long left = atol(argv[2]); left > 0; left--) {
        exchange(100);
        // One run in two spares the notes, where garbage soon ends the reading.
        size_t area = areas[below(3 + atoi(argv[1]) % 2)];
        buffer[HEADER_BYTES + below(4) * SLOT_BYTES + area + below(area == NOTES ? 256 : 4096)] = below(256);
    }
    for (int i = 0; i < HEADER_BYTES; i++) {
        buffer[i] = below(256);
    }
    exchange(5000);
    sleep_ns(300 * MS);
    MPI_Finalize();
    return 0;
}
