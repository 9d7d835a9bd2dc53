// Computes, while a second thread waits with a timeout over and over. It answers the first halfway, and at
// the end.

#include <pthread.h>
#include <time.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t asked = PTHREAD_COND_INITIALIZER, answered = PTHREAD_COND_INITIALIZER;
static int questions, answers;

static void *beat(void *unused) {
    pthread_mutex_lock(&lock);
    while (answers < 2) {
        struct timespec deadline;
        clock_gettime(CLOCK_REALTIME, &deadline);
        deadline.tv_nsec += 30000000;
        deadline.tv_sec += deadline.tv_nsec / 1000000000;
        deadline.tv_nsec %= 1000000000;
        pthread_cond_timedwait(&asked, &lock, &deadline);
        if (answers < questions) {
            answers = questions;
            pthread_cond_signal(&answered);
        }
    }
    pthread_mutex_unlock(&lock);
    return unused;
}

__attribute__((noinline)) static void crunch(void) {
    clock_t end = clock() + CLOCKS_PER_SEC * 315 / 1000;
    while (clock() < end) {
        for (volatile int i = 0; i < 1000000; i++) {
        }
    }
}

int main(void) {
    pthread_t thread;
    pthread_create(&thread, NULL, beat, NULL);
    for (int round = 0; round < 2; round++) {
        crunch();
        pthread_mutex_lock(&lock);
        questions++;
        pthread_cond_signal(&asked);
        while (answers < questions) {
            pthread_cond_wait(&answered, &lock);
        }
        pthread_mutex_unlock(&lock);
    }
    return pthread_join(thread, NULL);
}
