// An MPI that weft has never heard of, whose handles point nowhere. With -DLIBRARY it is the library, and
// otherwise a program that calls it.
#include "account.h"

int MPI_Init(int *argc, char ***argv);
int MPI_Send(const void *data, int count, long type, int to, int tag, long comm);
int MPI_Barrier(long comm);
int MPI_Comm_rank(long comm, int *rank);
int MPI_Finalize(void);

#ifdef LIBRARY
#define DEFINE(name, ns, ...)                                                                                \
    int P##name(__VA_ARGS__) {                                                                               \
        sleep_ns(ns);                                                                                        \
        return 0;                                                                                            \
    }                                                                                                        \
    int name(__VA_ARGS__) __attribute__((weak, alias("P" #name)));
DEFINE(MPI_Init, 1, int *argc, char ***argv)
DEFINE(MPI_Send, 2, const void *data, int count, long type, int to, int tag, long comm)
DEFINE(MPI_Barrier, 10 * MS, long comm)
DEFINE(MPI_Finalize, 3, void)
DEFINE(MPI_Comm_rank, 4, long comm, int *rank)
#else
int main(int argc, char **argv) {
    CALL(MPI_Init, &argc, &argv);
    for (int i = 0; i < 5; i++) {
        CALL(MPI_Send, argv, 1, 0x77770000, 0, 0, 0x66660000);
        CALL(MPI_Barrier, 0x66660000);
    }
    CALL(MPI_Finalize, );
    say_account(-1);
    return 0;
}
#endif
