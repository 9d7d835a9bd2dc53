// Stands in for libgomp, which Debian does not build for musl. Each region gets one thread.

void GOMP_parallel(void (*region)(void *), void *data, unsigned threads, unsigned flags) {
    (void)threads;
    (void)flags;
    region(data);
}
