// Every way to send a message, on four ranks. The arguments name the parts to run.
#include "account.h"

#include <mpi.h>

#define WORLD MPI_COMM_WORLD
#define IGNORE MPI_STATUS_IGNORE
// GCC takes MPICH's MPI_STATUSES_IGNORE for an array that is too short.
#pragma GCC diagnostic ignored "-Wpragmas"
#pragma GCC diagnostic ignored "-Wunknown-warning-option"
#pragma GCC diagnostic ignored "-Wstringop-overflow"

enum { RANKS = 4, ROOM = 1 << 16 };

static int rank, next, previous;
static int out[ROOM], in[ROOM];

static void blocking(void) {
    static char spare[ROOM];
    int partner = rank ^ 1, size = 0;
    void *detached = NULL;
    CALL(MPI_Buffer_attach, spare, sizeof spare);
    if (rank % 2 == 0) {
        CALL(MPI_Send, out, ROOM, MPI_INT, partner, 1, WORLD);
        CALL(MPI_Ssend, out, 3, MPI_DOUBLE, partner, 2, WORLD);
        CALL(MPI_Bsend, out, 5, MPI_SHORT, partner, 3, WORLD);
        CALL(MPI_Send, out, 0, MPI_CHAR, partner, 4, WORLD);
        sent(partner, 4LL * ROOM), sent(partner, 24), sent(partner, 10), sent(partner, 0);
    } else {
        MPI_Status status;
        CALL(MPI_Recv, in, ROOM, MPI_INT, partner, 1, WORLD, IGNORE);
        CALL(MPI_Recv, in, 100, MPI_DOUBLE, partner, MPI_ANY_TAG, WORLD, &status);
        CALL(MPI_Recv, in, 100, MPI_CHAR, partner, 4, WORLD, IGNORE);
        CALL(MPI_Recv, in, 100, MPI_SHORT, MPI_ANY_SOURCE, 3, WORLD, &status);
        REQUIRE(status.MPI_SOURCE == partner && status.MPI_TAG == 3);
    }
    CALL(MPI_Buffer_detach, &detached, &size);
    CALL(MPI_Sendrecv, out, 7 + rank, MPI_INT, next, 5, in, 100, MPI_INT, previous, 5, WORLD, IGNORE);
    CALL(MPI_Sendrecv_replace, in, 9, MPI_INT, previous, 6, next, 6, WORLD, IGNORE);
    CALL(MPI_Sendrecv, out, 2, MPI_INT, rank, 7, in, 2, MPI_INT, rank, 7, WORLD, IGNORE);
    sent(next, 28 + 4 * rank), sent(previous, 36), sent(rank, 8);
    CALL(MPI_Send, out, 1, MPI_INT, MPI_PROC_NULL, 0, WORLD);
    CALL(MPI_Recv, in, 1, MPI_INT, MPI_PROC_NULL, 0, WORLD, IGNORE);
}

// Small sends finish at once, and both MPIs then give them all one handle.
static void post(int count, MPI_Request *requests) {
    for (int i = 0; i < count / 2; i++) {
        CALL(MPI_Irecv, &in[i * 200], 200, MPI_INT, previous, 10, WORLD, &requests[2 * i]);
        CALL(MPI_Isend, out, i + 1, MPI_INT, next, 10, WORLD, &requests[2 * i + 1]);
        sent(next, 4LL * (i + 1));
    }
}

static void pause_unless(int done) {
    if (!done) {
        sleep_ns(MS / 5);
    }
}

static void requests(void) {
    enum { FEW = 6, MANY = 200 };
    MPI_Request all[MANY];
    MPI_Status statuses[FEW];
    int index = 0, indices[FEW], done = 0;
    post(MANY, all);
    CALL(MPI_Waitall, MANY, all, MPI_STATUSES_IGNORE);
    post(FEW, all);
    for (int i = 0; i < FEW; i++) {
        CALL(MPI_Waitany, FEW, all, &index, IGNORE);
    }
    post(FEW, all);
    for (int left = FEW; left > 0; left -= done) {
        CALL(MPI_Waitsome, FEW, all, &done, indices, statuses);
    }
    post(FEW, all);
    for (int left = FEW; left > 0; left -= done, pause_unless(done)) {
        CALL(MPI_Testsome, FEW, all, &done, indices, MPI_STATUSES_IGNORE);
    }
    post(FEW, all);
    for (int left = FEW; left > 0; left -= done, pause_unless(done)) {
        CALL(MPI_Testany, FEW, all, &index, &done, statuses);
    }
    post(FEW, all);
    for (done = 0; !done; pause_unless(done)) {
        CALL(MPI_Testall, FEW, all, &done, statuses);
    }
    post(2, all);
    CALL(MPI_Request_free, &all[1]);
    for (done = 0; !done; pause_unless(done)) {
        CALL(MPI_Test, &all[0], &done, IGNORE);
    }
    CALL(MPI_Irecv, in, 1, MPI_INT, previous, 11, WORLD, &all[0]);
    CALL(MPI_Cancel, &all[0]);
    CALL(MPI_Wait, &all[0], statuses);
}

static void persistent(void) {
    MPI_Request pair[2];
    CALL(MPI_Recv_init, in, 100, MPI_INT, next, 20, WORLD, &pair[0]);
    CALL(MPI_Send_init, out, 11, MPI_INT, previous, 20, WORLD, &pair[1]);
    for (int i = 0; i < 6; i++) {
        if (i % 2 == 0) {
            CALL(MPI_Startall, 2, pair);
        } else {
            CALL(MPI_Start, &pair[0]);
            CALL(MPI_Start, &pair[1]);
        }
        sent(previous, 44);
        CALL(MPI_Waitall, 2, pair, MPI_STATUSES_IGNORE);
    }
    // Waiting for an inactive request completes nothing.
    CALL(MPI_Wait, &pair[0], IGNORE);
    CALL(MPI_Request_free, &pair[0]);
    CALL(MPI_Request_free, &pair[1]);
}

static void probes(void) {
    MPI_Request sends[4], receive;
    MPI_Status status;
    MPI_Message message;
    for (int i = 0; i < 4; i++) {
        CALL(MPI_Isend, out, 20 + i, MPI_INT, next, 30 + i, WORLD, &sends[i]);
        sent(next, 80 + 4 * i);
    }
    CALL(MPI_Probe, MPI_ANY_SOURCE, 30, WORLD, &status);
    CALL(MPI_Recv, in, 100, MPI_INT, status.MPI_SOURCE, 30, WORLD, IGNORE);
    for (int found = 0; !found; pause_unless(found)) {
        CALL(MPI_Iprobe, previous, 31, WORLD, &found, IGNORE);
    }
    CALL(MPI_Recv, in, 100, MPI_INT, previous, 31, WORLD, IGNORE);
    CALL(MPI_Mprobe, MPI_ANY_SOURCE, 32, WORLD, &message, &status);
    CALL(MPI_Mrecv, in, 100, MPI_INT, &message, IGNORE);
    for (int found = 0; !found; pause_unless(found)) {
        CALL(MPI_Improbe, previous, 33, WORLD, &found, &message, &status);
    }
    CALL(MPI_Imrecv, in, 100, MPI_INT, &message, &receive);
    CALL(MPI_Wait, &receive, IGNORE);
    CALL(MPI_Waitall, 4, sends, MPI_STATUSES_IGNORE);
}

// Sends the world rank around `comm`, then frees it. The answer tells the account who the peer really was.
static void circulate(MPI_Comm *comm, int inter) {
    int own = 0, size = 0, peer = -1, other = -1;
    CALL(MPI_Comm_rank, *comm, &own);
    CALL(MPI_Comm_size, *comm, &size);
    int up = inter ? own : (own + 1) % size, down = inter ? own : (own + size - 1) % size;
    int words[3] = {rank, 0, 0};
    CALL(MPI_Sendrecv, words, 1, MPI_INT, up, 40, &other, 1, MPI_INT, down, 40, *comm, IGNORE);
    CALL(MPI_Sendrecv, words, 3, MPI_INT, down, 41, in, 3, MPI_INT, up, 41, *comm, IGNORE);
    peer = in[0];
    sent(peer, 4), sent(other, 12);
    CALL(MPI_Barrier, *comm);
    CALL(MPI_Comm_free, comm);
}

static void communicators(void) {
    MPI_Comm comm, half, bridge, merged;
    // Each gets the handle that the one before it had.
    CALL(MPI_Comm_split, WORLD, 0, -rank, &comm);
    circulate(&comm, 0);
    CALL(MPI_Comm_split, WORLD, rank % 2, 0, &comm);
    circulate(&comm, 0);
    CALL(MPI_Comm_dup, WORLD, &comm);
    circulate(&comm, 0);
    CALL(MPI_Cart_create, WORLD, 2, (int[]){2, 2}, (int[]){1, 1}, 0, &comm);
    circulate(&comm, 0);

    MPI_Group everyone, some;
    CALL(MPI_Comm_group, WORLD, &everyone);
    CALL(MPI_Group_incl, everyone, 3, (int[]){3, 0, 2}, &some);
    CALL(MPI_Comm_create, WORLD, some, &comm);
    if (comm != MPI_COMM_NULL) {
        circulate(&comm, 0);
    }

    CALL(MPI_Comm_split, WORLD, rank / 2, -rank, &half);
    CALL(MPI_Intercomm_create, half, 0, WORLD, rank < 2 ? 3 : 1, 42, &bridge);
    CALL(MPI_Intercomm_merge, bridge, rank < 2, &merged);
    circulate(&bridge, 1);
    circulate(&merged, 0);
    CALL(MPI_Comm_dup, half, &comm);
    circulate(&comm, 0);
}

// Sends two of `type`, then frees it.
static void pass(MPI_Datatype *type, int size) {
    CALL(MPI_Type_commit, type);
    CALL(MPI_Sendrecv, out, 2, *type, next, 50, in, 2, *type, previous, 50, WORLD, IGNORE);
    sent(next, 2LL * size);
    CALL(MPI_Type_free, type);
}

static void datatypes(void) {
    MPI_Datatype type, inner;
    CALL(MPI_Type_vector, 3, 2, 5, MPI_DOUBLE, &type);
    pass(&type, 48);
    CALL(MPI_Type_indexed, 2, (int[]){1, 4}, (int[]){0, 9}, MPI_INT, &type);
    pass(&type, 20);
    CALL(MPI_Type_contiguous, 5, MPI_SHORT, &inner);
    CALL(MPI_Type_create_struct, 2, (int[]){3, 1}, (MPI_Aint[]){0, 64}, (MPI_Datatype[]){inner, MPI_DOUBLE},
         &type);
    pass(&type, 38);
    CALL(MPI_Type_create_resized, inner, 0, 128, &type);
    pass(&type, 10);
    CALL(MPI_Type_create_subarray, 2, (int[]){8, 8}, (int[]){2, 3}, (int[]){1, 1}, MPI_ORDER_C, MPI_FLOAT,
         &type);
    pass(&type, 24);
    CALL(MPI_Sendrecv, out, 3, MPI_DOUBLE_INT, next, 51, in, 3, MPI_DOUBLE_INT, previous, 51, WORLD, IGNORE);
    sent(next, 36);
}

static void collectives(void) {
    int counts[RANKS] = {2, 2, 2, 2}, places[RANKS] = {0, 2, 4, 6};
    MPI_Request request;
#define BOTH(name, lower, ...)                                                                               \
    CALL(MPI_##name, __VA_ARGS__);                                                                           \
    CALL(MPI_I##lower, __VA_ARGS__, &request);                                                               \
    CALL(MPI_Wait, &request, IGNORE)
    BOTH(Barrier, barrier, WORLD);
    BOTH(Bcast, bcast, in, 100, MPI_INT, 2, WORLD);
    BOTH(Reduce, reduce, out, in, 10, MPI_INT, MPI_SUM, 1, WORLD);
    BOTH(Allreduce, allreduce, MPI_IN_PLACE, in, 10, MPI_INT, MPI_MAX, WORLD);
    BOTH(Scatter, scatter, out, 2, MPI_INT, in, 2, MPI_INT, 3, WORLD);
    BOTH(Scatterv, scatterv, out, counts, places, MPI_INT, in, 2, MPI_INT, 3, WORLD);
    BOTH(Gather, gather, out, 2, MPI_INT, in, 2, MPI_INT, 0, WORLD);
    BOTH(Gatherv, gatherv, out, 2, MPI_INT, in, counts, places, MPI_INT, 0, WORLD);
    BOTH(Allgather, allgather, out, 2, MPI_INT, in, 2, MPI_INT, WORLD);
    BOTH(Allgatherv, allgatherv, out, 2, MPI_INT, in, counts, places, MPI_INT, WORLD);
    BOTH(Alltoall, alltoall, out, 2, MPI_INT, in, 2, MPI_INT, WORLD);
    BOTH(Alltoallv, alltoallv, out, counts, places, MPI_INT, in, counts, places, MPI_INT, WORLD);
    BOTH(Reduce_scatter, reduce_scatter, out, in, counts, MPI_INT, MPI_SUM, WORLD);
    BOTH(Reduce_scatter_block, reduce_scatter_block, out, in, 2, MPI_INT, MPI_SUM, WORLD);
    BOTH(Scan, scan, out, in, 2, MPI_INT, MPI_SUM, WORLD);
    BOTH(Exscan, exscan, out, in, 2, MPI_INT, MPI_SUM, WORLD);
}

static void *complete(void *posted) {
    CALL(MPI_Waitall, 8, (MPI_Request *)posted, MPI_STATUSES_IGNORE);
    return NULL;
}

static void threads(void) {
    for (int i = 0; i < 3; i++) {
        MPI_Request posted[8];
        pthread_t other;
        post(8, posted);
        REQUIRE(pthread_create(&other, NULL, complete, posted) == 0 && pthread_join(other, NULL) == 0);
    }
}

static void windows_and_files(void) {
    MPI_Win window;
    int *memory = NULL;
    CALL(MPI_Win_allocate, 4096, 4, MPI_INFO_NULL, WORLD, &memory, &window);
    CALL(MPI_Win_fence, 0, window);
    CALL(MPI_Put, out, 25, MPI_INT, next, 0, 25, MPI_INT, window);
    CALL(MPI_Get, in, 5, MPI_DOUBLE, next, 100, 5, MPI_DOUBLE, window);
    CALL(MPI_Win_fence, 0, window);
    CALL(MPI_Win_free, &window);

    MPI_File file;
    CALL(MPI_File_open, WORLD, "shared.dat", MPI_MODE_CREATE | MPI_MODE_RDWR, MPI_INFO_NULL, &file);
    CALL(MPI_File_write_at_all, file, rank * 1000LL, out, 250, MPI_INT, IGNORE);
    CALL(MPI_File_read_at, file, rank * 1000LL, in, 50, MPI_INT, IGNORE);
    CALL(MPI_File_close, &file);
}

// What the calls' arguments do not tell: only the library knows these senders, members and sizes.
static void hidden(void) {
    if (rank == 0) {
        for (int i = 1; i < RANKS; i++) {
            CALL(MPI_Recv, in, 100, MPI_INT, MPI_ANY_SOURCE, 60, WORLD, IGNORE);
        }
    } else {
        CALL(MPI_Send, out, rank, MPI_INT, 0, 60, WORLD);
        sent(0, 4LL * rank);
    }
    MPI_Comm grid, comm;
    CALL(MPI_Cart_create, WORLD, 2, (int[]){2, 2}, (int[]){0, 0}, 0, &grid);
    CALL(MPI_Cart_sub, grid, (int[]){1, 0}, &comm);
    circulate(&comm, 0);
    CALL(MPI_Comm_split_type, WORLD, MPI_COMM_TYPE_SHARED, -rank, MPI_INFO_NULL, &comm);
    circulate(&comm, 0);
    MPI_Datatype type;
    CALL(MPI_Type_create_darray, RANKS, rank, 1, (int[]){40}, (int[]){MPI_DISTRIBUTE_BLOCK},
         (int[]){MPI_DISTRIBUTE_DFLT_DARG}, (int[]){RANKS}, MPI_ORDER_C, MPI_INT, &type);
    pass(&type, 40);
}

// The very same calls again and again, while what their handles stand for changes.
static void repeats(void) {
    for (int round = 1; round <= 6; round++) {
        MPI_Comm ring = MPI_COMM_NULL;
        MPI_Datatype block = MPI_DATATYPE_NULL;
        int forwards = round % 2, place = forwards ? rank : RANKS - 1 - rank;
        CALL(MPI_Comm_split, WORLD, 0, place, &ring);
        CALL(MPI_Type_contiguous, round, MPI_INT, &block);
        CALL(MPI_Type_commit, &block);
        for (int i = 0; i < 20; i++) {
            if (place == 0) {
                for (int from = 1; from < RANKS; from++) {
                    CALL(MPI_Recv, in, 1, block, from, 50, ring, IGNORE);
                }
            } else {
                CALL(MPI_Send, out, 1, block, 0, 50, ring);
                sent(forwards ? 0 : RANKS - 1, 4LL * round);
            }
        }
        CALL(MPI_Type_free, &block);
        CALL(MPI_Comm_free, &ring);
    }
    // More different calls than a thread has numbers for, each of them three times.
    for (int i = 0; i < 3 * 400; i++) {
        CALL(MPI_Sendrecv, out, i / 3, MPI_INT, rank, 51, in, ROOM, MPI_INT, rank, 51, WORLD, IGNORE);
        sent(rank, 4LL * (i / 3));
    }
}

int main(int argc, char **argv) {
    const struct {
        const char *name;
        void (*run)(void);
    } parts[] = {
        {"blocking", blocking}, {"requests", requests},       {"persistent", persistent},
        {"probes", probes},     {"datatypes", datatypes},     {"communicators", communicators},
        {"threads", threads},   {"collectives", collectives}, {"windows_and_files", windows_and_files},
        {"hidden", hidden},     {"repeats", repeats},
    };
    int provided = 0, size = 0;
    CALL(MPI_Init_thread, &argc, &argv, MPI_THREAD_MULTIPLE, &provided);
    CALL(MPI_Comm_rank, WORLD, &rank);
    CALL(MPI_Comm_size, WORLD, &size);
    REQUIRE(size == RANKS && provided == MPI_THREAD_MULTIPLE);
    next = (rank + 1) % RANKS, previous = (rank + RANKS - 1) % RANKS;
    for (int arg = 1; arg < argc; arg++) {
        size_t part = 0;
        while (strcmp(parts[part].name, argv[arg]) != 0) {
            part++;
            REQUIRE(part < sizeof parts / sizeof parts[0]);
        }
        parts[part].run();
        CALL(MPI_Barrier, WORLD);
    }
    CALL(MPI_Finalize, );
    say_account(rank);
    return 0;
}
