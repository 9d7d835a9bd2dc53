// Runs two functions that it has generated, and names them in a perf map as it exits. An argument is the
// map's owner.
#include <sys/mman.h>

#include "workload.h"

enum { INNER = 64, SIZE = 4096 };

// Both keep a frame pointer. The outer one calls the inner, which counts its argument down.
#ifdef __x86_64__
static const unsigned char outer[] = {0x55, 0x48, 0x89, 0xe5, 0xe8, INNER - 9, 0, 0, 0, 0x5d, 0xc3};
static const unsigned char inner[] = {0x55, 0x48, 0x89, 0xe5, 0x48, 0xff, 0xcf, 0x75, 0xfb, 0x5d, 0xc3};
#else
static const uint32_t outer[] = {0xa9bf7bfd, 0x910003fd, 0x94000000 | (INNER - 8) / 4, 0xa8c17bfd,
                                 0xd65f03c0};
static const uint32_t inner[] = {0xa9bf7bfd, 0x910003fd, 0xf1000400, 0x54ffffe1, 0xa8c17bfd, 0xd65f03c0};
#endif

int main(int argc, char **argv) {
    char *code = mmap(NULL, SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    REQUIRE(code != MAP_FAILED);
    memcpy(code, outer, sizeof outer);
    memcpy(code + INNER, inner, sizeof inner);
    __builtin___clear_cache(code, code + SIZE);
    REQUIRE(mprotect(code, SIZE, PROT_READ | PROT_EXEC) == 0);
    for (long long end = now_ns() + 600 * MS; now_ns() < end;) {
        ((void (*)(long))code)(10000000);
    }
    char path[64];
    snprintf(path, sizeof path, "/tmp/perf-%d.map", getpid());
    FILE *map = fopen(path, "w");
    REQUIRE(map != NULL);
    fprintf(map, "%lx %x JS:*outer app.js:1\n%lx %x count\033[2J down\n", (long)code, INNER,
            (long)code + INNER, INNER);
    REQUIRE(argc == 1 || fchown(fileno(map), strtol(argv[1], NULL, 10), 0) == 0);
    REQUIRE(fclose(map) == 0);
    SAY("\"map\": \"%s\"", path);
    return 0;
}
