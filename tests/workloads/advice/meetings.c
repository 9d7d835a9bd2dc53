// Rank 0 is late, and rank 1 waits for it in the way that the argument names.
#include <mpi.h>

#include "planted.h"

static int rank, out[8], in[8];
static struct marks marks;

static void arrive(void) {
    if (rank == 0) {
        rebuild_tables();
    }
    mark(&marks);
}

static void one_sided(void) {
    int *memory = NULL, other = 1 - rank;
    MPI_Win window;
    MPI_Group world, peer;
    MPI_Win_allocate(sizeof in, sizeof(int), MPI_INFO_NULL, MPI_COMM_WORLD, (void *)&memory, &window);
    MPI_Comm_group(MPI_COMM_WORLD, &world);
    MPI_Group_incl(world, 1, &other, &peer);
    for (int step = 0; step < STEPS; step++) {
        if (is("fence")) {
            arrive();
            MPI_Win_fence(0, window);
        } else if (is("lock")) {
            if (rank == 0) {
                MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 1, 0, window);
                MPI_Put(out, 8, MPI_INT, 1, 0, 8, MPI_INT, window);
                MPI_Win_flush(1, window);
            }
            MPI_Barrier(MPI_COMM_WORLD);
            arrive();
            if (rank == 1) {
                MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 1, 0, window);
            }
            MPI_Win_unlock(1, window);
            MPI_Barrier(MPI_COMM_WORLD);
        } else if ((rank == 0) == is("complete")) {
            MPI_Barrier(MPI_COMM_WORLD);
            arrive();
            MPI_Win_start(peer, 0, window);
            MPI_Put(out, 8, MPI_INT, other, 0, 8, MPI_INT, window);
            MPI_Win_complete(window);
        } else {
            MPI_Barrier(MPI_COMM_WORLD);
            arrive();
            MPI_Win_post(peer, 0, window);
            MPI_Win_wait(window);
        }
    }
    MPI_Group_free(&peer);
    MPI_Group_free(&world);
    MPI_Win_free(&window);
}

static void neighbours(void) {
    int size = 2, is_periodic = 0, other = 1 - rank, weight = 1;
    MPI_Comm comm;
    if (is("grid")) {
        MPI_Cart_create(MPI_COMM_WORLD, 1, &size, &is_periodic, 0, &comm);
    } else {
        MPI_Dist_graph_create_adjacent(MPI_COMM_WORLD, 1, &other, &weight, 1, &other, &weight, MPI_INFO_NULL,
                                       0, &comm);
    }
    for (int step = 0; step < STEPS; step++) {
        arrive();
        MPI_Neighbor_alltoall(out, 4, MPI_INT, in, 4, MPI_INT, comm);
    }
}

static void io(void) {
    MPI_File file;
    int mode = MPI_MODE_CREATE | MPI_MODE_WRONLY | MPI_MODE_DELETE_ON_CLOSE;
    REQUIRE(MPI_File_open(MPI_COMM_WORLD, "meetings.dat", mode, MPI_INFO_NULL, &file) == MPI_SUCCESS);
    for (int step = 0; step < STEPS; step++) {
        arrive();
        // Not every MPI holds a rank back in so small a write.
        MPI_File_set_view(file, 0, MPI_BYTE, MPI_BYTE, "native", MPI_INFO_NULL);
        MPI_File_write_at_all(file, (2L * step + rank) * 32, out, 8, MPI_INT, MPI_STATUS_IGNORE);
    }
    MPI_File_close(&file);
}

// The child stands for rank 0.
static void spawn(char **argv) {
    MPI_Comm other;
    MPI_Comm_get_parent(&other);
    rank = other == MPI_COMM_NULL;
    if (rank == 1) {
        MPI_Comm_spawn(argv[0], &argv[1], 1, MPI_INFO_NULL, 0, MPI_COMM_SELF, &other, MPI_ERRCODES_IGNORE);
    }
    for (int step = 0; step < STEPS; step++) {
        arrive();
        rank == 0 ? MPI_Send(out, 8, MPI_INT, 0, 0, other)
                  : MPI_Recv(in, 8, MPI_INT, MPI_ANY_SOURCE, 0, other, MPI_STATUS_IGNORE);
    }
    MPI_Comm_disconnect(&other);
}

static volatile int calls;

KEEP static void sync_all(void) {
    MPI_Barrier(MPI_COMM_WORLD);
    calls++;
}

KEEP static void set_up(void) {
    sleep_ns(200 * MS);
    sync_all();
    calls++;
}

KEEP static void solve(void) {
    arrive();
    sync_all();
    calls++;
}

int main(int argc, char **argv) {
    read_arguments(argc, argv);
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    if (is("wrapper")) {
        set_up();
        for (int step = 0; step < STEPS; step++) {
            solve();
        }
    } else if (is("spawn")) {
        spawn(argv);
    } else if (is("io")) {
        io();
    } else {
        is("grid") || is("graph") ? neighbours() : one_sided();
    }
    MPI_Finalize();
    say_marks(rank, &marks);
    return 0;
}
