// Makes MPI calls at a rate or in a number that strains a recorder: messages MODE COUNT.
#include <mpi.h>

#include "../workload.h"

enum { BYTES = 64 };

static int rank;
static int left;
static int right;

static void halo(int steps) {
    static char halos[3][BYTES];
    for (int step = 0; step < steps; step++) {
        MPI_Request requests[4];
        MPI_Irecv(halos[0], BYTES, MPI_CHAR, left, 0, MPI_COMM_WORLD, &requests[0]);
        MPI_Irecv(halos[1], BYTES, MPI_CHAR, right, 1, MPI_COMM_WORLD, &requests[1]);
        MPI_Isend(halos[2], BYTES, MPI_CHAR, right, 0, MPI_COMM_WORLD, &requests[2]);
        MPI_Isend(halos[2], BYTES, MPI_CHAR, left, 1, MPI_COMM_WORLD, &requests[3]);
        MPI_Waitall(4, requests, MPI_STATUSES_IGNORE);
    }
}

// Has `count` receives and as many sends open at once, and completes them one by one or all together.
static void crowd(int count, int has_wildcards) {
    MPI_Request *requests = calloc(2 * (size_t)count, sizeof(MPI_Request));
    int *values = calloc(count, sizeof *values);
    REQUIRE(requests != NULL && values != NULL);
    for (int i = 0; i < count; i++) {
        int source = has_wildcards ? MPI_ANY_SOURCE : left;
        int tag = has_wildcards ? MPI_ANY_TAG : i;
        MPI_Irecv(&values[i], 1, MPI_INT, source, tag, MPI_COMM_WORLD, &requests[i]);
    }
    MPI_Barrier(MPI_COMM_WORLD);
    for (int i = 0; i < count; i++) {
        MPI_Isend(&rank, 1, MPI_INT, right, i, MPI_COMM_WORLD, &requests[count + i]);
    }
    for (int done = 0, index = 0; done < 2 * count && !has_wildcards; done++) {
        MPI_Waitany(2 * count, requests, &index, MPI_STATUS_IGNORE);
    }
    MPI_Waitall(2 * count, requests, MPI_STATUSES_IGNORE);
    free(requests);
    free(values);
}

// Rank 0 waits for two sends in two calls, and small sends can have one handle. Rarely, the first call ends a
// receive too.
static void in_turn(int steps) {
    enum { RARELY = 20011 };
    for (int step = 1, value = 0; step <= steps; step++) {
        MPI_Request first[2] = {MPI_REQUEST_NULL, MPI_REQUEST_NULL};
        MPI_Request second;
        if (rank == 1) {
            MPI_Recv(&value, 1, MPI_INT, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
            MPI_Recv(&value, 1, MPI_INT, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
            MPI_Send(&value, 1, MPI_INT, step % RARELY == 0 ? 0 : MPI_PROC_NULL, 0, MPI_COMM_WORLD);
            continue;
        }
        MPI_Isend(&rank, 1, MPI_INT, 1, 0, MPI_COMM_WORLD, &first[0]);
        MPI_Isend(&rank, 1, MPI_INT, 1, 0, MPI_COMM_WORLD, &second);
        if (step % RARELY == 0) {
            MPI_Irecv(&value, 1, MPI_INT, 1, 0, MPI_COMM_WORLD, &first[1]);
        }
        MPI_Waitall(2, first, MPI_STATUSES_IGNORE);
        MPI_Wait(&second, MPI_STATUS_IGNORE);
    }
}

// Rank 1 asks for a request's status until rank 0 sends, which is after `ms`.
static void ask(int ms) {
    int value = 0;
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 0) {
        sleep_ns(ms * MS);
        MPI_Send(&value, 1, MPI_INT, 1, 0, MPI_COMM_WORLD);
        return;
    }
    MPI_Request request;
    long long polls = 0;
    long long start = now_ns();
    MPI_Irecv(&value, 1, MPI_INT, 0, 0, MPI_COMM_WORLD, &request);
    for (int is_done = 0; !is_done; polls++) {
        MPI_Request_get_status(request, &is_done, MPI_STATUS_IGNORE);
    }
    SAY("\"polls\": %lld, \"waited\": %lld", polls, now_ns() - start);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
}

static long long peak_bytes(void) {
    char line[256];
    long long kib = 0;
    FILE *status = fopen("/proc/self/status", "r");
    REQUIRE(status != NULL);
    while (fgets(line, sizeof line, status) != NULL) {
        kib = strncmp(line, "VmHWM:", 6) == 0 ? strtoll(line + 6, NULL, 10) : kib;
    }
    fclose(status);
    return kib * 1024;
}

int main(int argc, char **argv) {
    REQUIRE(argc == 3);
    int size = 0;
    int count = atoi(argv[2]);
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    left = (rank + size - 1) % size;
    right = (rank + 1) % size;
    if (strcmp(argv[1], "halo") == 0) {
        halo(count);
    } else if (strcmp(argv[1], "in_turn") == 0) {
        in_turn(count);
    } else if (strcmp(argv[1], "status") == 0) {
        ask(count);
    } else {
        crowd(count, strcmp(argv[1], "wildcards") == 0);
    }
    SAY("\"memory\": %lld", peak_bytes());
    MPI_Finalize();
    return 0;
}
