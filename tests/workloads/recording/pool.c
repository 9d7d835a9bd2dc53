// Says how many buffers of weft's the process has, as each thread of its first region begins its share.
#include <omp.h>

#include "../workload.h"

static int count_buffers(void) {
    FILE *maps = fopen("/proc/self/maps", "r");
    REQUIRE(maps != NULL);
    int count = 0;
    for (char line[512]; fgets(line, sizeof line, maps) != NULL;) {
        count += strstr(line, "/memfd:weft ") != NULL;
    }
    REQUIRE(fclose(maps) == 0);
    return count;
}

int main(void) {
#pragma omp parallel num_threads(32)
    SAY("\"buffers\": %d", count_buffers());
    return 0;
}
