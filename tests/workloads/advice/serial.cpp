// A serial program that computes in a header's kernel, touches new memory once, or aborts.
#include <vector>

#include "kernel.hpp"
#include "workload.h"

namespace solver {
KEEP double iterate(const std::vector<double> &values) {
    double sum = 0;
    for (int step = 0; step < 3000; step++) {
        sum = smooth(values.data(), static_cast<long>(values.size()), sum);
    }
    return sum;
}
} // namespace solver

KEEP static void touch(volatile char *memory, long bytes) {
    for (long at = 0; at < bytes; at += 4096) {
        memory[at] = 1;
    }
}

int main(int argc, char **argv) {
    REQUIRE(argc == 2);
    if (strcmp(argv[1], "kernel") == 0) {
        return solver::iterate(std::vector<double>(100000, argc)) < 0;
    }
    if (strcmp(argv[1], "abort") == 0) {
        abort(); // the call of abort
    }
    const long bytes = 800L << 20;
    char *memory = static_cast<char *>(malloc(bytes));
    REQUIRE(memory != nullptr);
    touch(memory, bytes);
    free(memory);
    return 0;
}
