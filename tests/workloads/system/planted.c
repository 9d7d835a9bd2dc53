// Plain programs that each lose time to one cause, unless they are healthy: planted CAUSE [healthy].
// Each says how long it has waited for that cause.
#define _GNU_SOURCE
#include <fcntl.h>
#include <netinet/in.h>
#include <pthread.h>
#include <sched.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>

#include "../workload.h"

enum { ROUNDS = 150, BLOCK = 4096, POOL = 4 };
#define STEP (4 * MS)

static int is_healthy;
static _Atomic long long waited;

#define WAIT(call)                                                                                           \
    do {                                                                                                     \
        long long began_ = now_ns();                                                                         \
        call;                                                                                                \
        waited += now_ns() - began_;                                                                         \
    } while (0)

static KEEP void slow_part(void) {
    BURN(STEP);
}

static KEEP void other_part(long long ns) {
    BURN(ns);
}

static void side_by_side(void *(*first)(void *), void *(*second)(void *)) {
    pthread_t threads[2];
    REQUIRE(pthread_create(threads, NULL, first, NULL) == 0 &&
            pthread_create(threads + 1, NULL, second, NULL) == 0);
    REQUIRE(pthread_join(threads[0], NULL) == 0 && pthread_join(threads[1], NULL) == 0);
}

// Runs `child` in a process of its own, on one of two descriptors, and `parent` here on the other.
static void in_two_processes(void (*child)(int), int childs, void (*parent)(int), int parents) {
    pid_t pid = fork();
    if (pid == 0) {
        close(parents);
        child(childs);
        _exit(0);
    }
    close(childs);
    parent(parents);
    close(parents);
    REQUIRE(pid > 0 && waitpid(pid, NULL, 0) == pid);
}

pthread_mutex_t table_lock = PTHREAD_MUTEX_INITIALIZER;

static void *update(void *unused) {
    for (int round = 0; round < ROUNDS / 2; round++) {
        WAIT(pthread_mutex_lock(&table_lock)); // mutex waits
        if (!is_healthy) {
            slow_part();
        }
        pthread_mutex_unlock(&table_lock);
        other_part(is_healthy ? STEP : STEP / 8);
    }
    return unused;
}

pthread_rwlock_t index_lock = PTHREAD_RWLOCK_INITIALIZER;
static _Atomic int is_over;

static void *rebuild(void *unused) {
    for (int round = 0; round < ROUNDS; round++) {
        WAIT(pthread_rwlock_wrlock(&index_lock));
        if (!is_healthy) {
            slow_part();
        }
        pthread_rwlock_unlock(&index_lock);
        other_part(is_healthy ? STEP : STEP / 8);
    }
    is_over = 1;
    return unused;
}

static void *look_up(void *unused) {
    while (!is_over) {
        WAIT(pthread_rwlock_rdlock(&index_lock)); // rwlock waits
        pthread_rwlock_unlock(&index_lock);
        other_part(STEP / 8);
    }
    return unused;
}

static char block[BLOCK];

static void produce_slowly(int out) {
    for (int round = 0; round < ROUNDS; round++) {
        slow_part();
        REQUIRE(write(out, block, BLOCK) == BLOCK);
    }
}

static void consume(int in) {
    for (int round = 0; round < ROUNDS; round++) {
        WAIT(REQUIRE(read(in, block, BLOCK) == BLOCK)); // producer waits
        other_part(is_healthy ? STEP : STEP / 8);
    }
}

static void consume_slowly(int in) {
    while (read(in, block, BLOCK) > 0) {
        slow_part();
    }
}

static void produce(int out) {
    for (int round = 0; round < ROUNDS; round++) {
        other_part(is_healthy ? STEP : STEP / 8);
        WAIT(REQUIRE(write(out, block, BLOCK) == BLOCK)); // consumer waits
    }
}

static void through_pipe(int is_consumer_slow) {
    int ends[2];
    REQUIRE(pipe(ends) == 0);
    if (is_consumer_slow) {
        in_two_processes(consume_slowly, ends[0], produce, ends[1]);
    } else {
        in_two_processes(produce_slowly, ends[1], consume, ends[0]);
    }
}

static void serve(int listener) {
    int client = accept(listener, NULL, NULL);
    while (read(client, block, 1) == 1) {
        if (!is_healthy) {
            slow_part();
        }
        REQUIRE(write(client, block, 1) == 1);
    }
}

static void ask(int server) {
    for (int round = 0; round < ROUNDS; round++) {
        other_part(is_healthy ? STEP : STEP / 8);
        WAIT(REQUIRE(write(server, block, 1) == 1 && read(server, block, 1) == 1)); // server waits
    }
}

static void through_socket(struct sockaddr *address, socklen_t size) {
    int listener = socket(address->sa_family, SOCK_STREAM, 0),
        client = socket(address->sa_family, SOCK_STREAM, 0);
    REQUIRE(bind(listener, address, size) == 0 && listen(listener, 1) == 0);
    size = address->sa_family == AF_UNIX ? sizeof(struct sockaddr_un) : size;
    REQUIRE(getsockname(listener, address, &size) == 0 && connect(client, address, size) == 0);
    in_two_processes(serve, listener, ask, client);
}

static pthread_mutex_t queue_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t has_items = PTHREAD_COND_INITIALIZER;
static int items;

static void put(int count) {
    pthread_mutex_lock(&queue_lock);
    items += count;
    pthread_mutex_unlock(&queue_lock);
    pthread_cond_broadcast(&has_items);
}

static void *take(void *unused) {
    pthread_mutex_lock(&queue_lock);
    while (items == 0) {
        WAIT(pthread_cond_wait(&has_items, &queue_lock)); // queue waits
    }
    items--;
    pthread_mutex_unlock(&queue_lock);
    return unused;
}

static void *fill_queue(void *unused) {
    for (int round = 0; round < ROUNDS; round++) {
        slow_part();
        put(1);
    }
    return unused;
}

static void *empty_queue(void *unused) {
    for (int round = 0; round < ROUNDS; round++) {
        take(NULL);
        other_part(is_healthy ? STEP : STEP / 4);
    }
    return unused;
}

static void *stand_by(void *unused) {
    for (int task = 0; task < ROUNDS / 10; task++) {
        take(NULL);
    }
    return unused;
}

// The workers get a tiny task now and then, from a thread that is busy throughout.
static void keep_idle_pool(void) {
    pthread_t threads[POOL];
    for (int i = 0; i < POOL; i++) {
        REQUIRE(pthread_create(threads + i, NULL, stand_by, NULL) == 0);
    }
    for (int task = 0; task < ROUNDS / 10; task++) {
        other_part(10 * STEP);
        put(POOL);
    }
    for (int i = 0; i < POOL; i++) {
        REQUIRE(pthread_join(threads[i], NULL) == 0);
    }
}

static void commit(const char *path) {
    REQUIRE(path != NULL);
    int journal = open(path, O_CREAT | O_WRONLY | O_TRUNC, 0600);
    for (long long end = now_ns() + ROUNDS * STEP; now_ns() < end;) {
        REQUIRE(pwrite(journal, block, BLOCK, 0) == BLOCK);
        if (is_healthy) {
            slow_part();
        } else {
            WAIT(REQUIRE(fsync(journal) == 0)); // fsync waits
        }
    }
    unlink(path);
}

static void compute_on(int nth) {
    cpu_set_t allowed, chosen;
    REQUIRE(sched_getaffinity(0, sizeof allowed, &allowed) == 0);
    CPU_ZERO(&chosen);
    for (int cpu = 0; cpu < CPU_SETSIZE && CPU_COUNT(&chosen) == 0; cpu++) {
        if (CPU_ISSET(cpu, &allowed) && nth-- == 0) {
            CPU_SET(cpu, &chosen);
        }
    }
    REQUIRE(sched_setaffinity(0, sizeof chosen, &chosen) == 0);
    WAIT(other_part(ROUNDS * STEP / 2));
    SAY("\"waited\": %lld", waited - ROUNDS * STEP / 2);
}

static void starve(void) {
    pid_t pid = fork();
    compute_on(pid == 0 && is_healthy);
    _exit(pid > 0 && waitpid(pid, NULL, 0) != pid);
}

int main(int argc, char **argv) {
    REQUIRE(argc >= 2);
    const char *cause = argv[1];
    is_healthy = argc > 2;
    gate("start");
    if (strcmp(cause, "mutex") == 0) {
        side_by_side(update, update);
    } else if (strcmp(cause, "rwlock") == 0) {
        side_by_side(rebuild, look_up);
    } else if (strcmp(cause, "producer") == 0 || strcmp(cause, "consumer") == 0) {
        through_pipe(cause[0] == 'c');
    } else if (strcmp(cause, "server") == 0) {
        // With no name, the kernel makes one up.
        struct sockaddr_un address = {.sun_family = AF_UNIX};
        through_socket((struct sockaddr *)&address, sizeof address.sun_family);
    } else if (strcmp(cause, "tcp") == 0) {
        struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
        through_socket((struct sockaddr *)&address, sizeof address);
    } else if (strcmp(cause, "queue") == 0) {
        side_by_side(fill_queue, empty_queue);
    } else if (strcmp(cause, "pool") == 0) {
        keep_idle_pool();
    } else if (strcmp(cause, "fsync") == 0) {
        commit(getenv("JOURNAL"));
    } else {
        REQUIRE(strcmp(cause, "starvation") == 0);
        starve();
    }
    SAY("\"waited\": %lld", waited);
    return 0;
}
