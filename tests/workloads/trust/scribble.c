// Fills its own ring with seeded garbage, as a program with a wild pointer might: scribble SEED RECORDS.
// The records are framed well, so that they reach the decoders. At the end it breaks the framing too.
#include "workload.h"

#include <mpi.h>
#include <stdatomic.h>

enum { ENTER = 1, EXIT = 2, REPEAT = 10, KINDS = 12, FUNCTIONS = 900, NUMBERS = 6 };
enum { HEADER_WORDS = 512, READ_AT = 16, MOST_WORDS = 256 };

static uint64_t state;
static uint64_t telling[8];

static uint64_t next(void) {
    state = state * 6364136223846793005ULL + 1442695040888963407ULL;
    return (state ^ state >> 32) * 0xd6e8feb86659fd93ULL ^ state >> 29;
}

static uint64_t below(uint64_t bound) {
    return (next() >> 16) % bound;
}

// Mostly values that mean something to a decoder.
static uint64_t word(void) {
    const uint64_t edges[] = {-1ULL, -2ULL, INT32_MAX, 1ULL << 31, UINT32_MAX, INT64_MAX, 1ULL << 63};
    switch (below(8)) {
    case 0:
        return next();
    case 1:
        return edges[below(sizeof edges / sizeof *edges)];
    case 2:
        return below(4) << 32 | below(4);
    case 3:
    case 4:
        return telling[below(sizeof telling / sizeof *telling)];
    default:
        return below(below(2) != 0 ? 3 : 24);
    }
}

// Which numbers a record has been given.
static uint64_t numbered;

// Repeats of neighbouring numbers, which are often an entry and its exit.
static size_t repeats(uint64_t *out, uint64_t time) {
    size_t words = 0;
    for (uint64_t number = below(NUMBERS); words < 8 && (numbered >> number & 1) != 0; number ^= 1) {
        out[words++] = REPEAT | number << 8 | time << 17;
    }
    return words;
}

static size_t record(uint64_t *out, uint64_t kind, uint64_t function, uint64_t time) {
    if (kind == REPEAT) {
        return repeats(out, time);
    }
    size_t words = 2;
    uint64_t extra = kind == EXIT ? 0 : below(15);
    if (kind == ENTER || kind == EXIT) {
        out[words++] = 4096 - 16 * (function % 3);
        out[words++] = kind == EXIT && below(8) != 0 ? 0 : word();
    }
    for (uint64_t count = kind > EXIT ? below(24) : extra; count > 0; count--) {
        out[words++] = word();
    }
    for (uint64_t position = 0; position < 13 && kind <= EXIT; position += 1 + below(2)) {
        uint64_t length = below(9);
        out[words++] = below(200) == 0 ? word() : length << 32 | length * 8 << 8 | position;
        while (length-- > 0) {
            out[words++] = word();
        }
    }
    out[0] = kind | extra << 8 | function << 16 | (uint64_t)words << 32;
    out[1] = time;
    if (kind <= EXIT) {
        uint64_t number = function % (NUMBERS / 2) * 2 + kind - ENTER;
        out[0] |= (number + 1) << 48;
        numbered |= 1 << number;
    }
    return words;
}

static uint64_t *find_ring(size_t *capacity) {
    FILE *maps = fopen("/proc/self/maps", "r");
    char line[512];
    uint64_t *ring = NULL;
    REQUIRE(maps != NULL);
    while (fgets(line, sizeof line, maps) != NULL) {
        char *rest = NULL;
        uint64_t start = strtoull(line, &rest, 16), words = (strtoull(rest + 1, NULL, 16) - start) / 8;
        if (strstr(line, "/memfd:weft") != NULL && words - HEADER_WORDS > *capacity) {
            *capacity = words - HEADER_WORDS;
            ring = (uint64_t *)start; // NOLINT(*-int-to-ptr)
        }
    }
    fclose(maps);
    REQUIRE(ring != NULL);
    return ring;
}

int main(int argc, char **argv) {
    REQUIRE(argc == 3);
    state = strtoull(argv[1], NULL, 10);
    MPI_Init(NULL, NULL);
    uint64_t known[] = {(uint64_t)MPI_COMM_WORLD, (uint64_t)MPI_COMM_WORLD, (uint64_t)MPI_COMM_SELF,
                        (uint64_t)MPI_INT,        (uint64_t)MPI_IN_PLACE,   (uint64_t)MPI_REQUEST_NULL,
                        (uint64_t)main,           (uint64_t)MPI_Barrier};
    memcpy(telling, known, sizeof known);
    // Nothing after this writes to the ring.
    MPI_Finalize();

    size_t capacity = 0;
    uint64_t *header = find_ring(&capacity), *data = header + HEADER_WORDS;
    _Atomic uint64_t *written = (_Atomic uint64_t *)header, *read = written + READ_AT;
    uint64_t position = *written, time = data[1], function = 0, kind = 0;
    for (long left = atol(argv[2]); left > 0 && position + 2ULL * MOST_WORDS < capacity; left--) {
        if (kind == ENTER && below(8) != 0) {
            kind = EXIT;
        } else {
            kind = below(2) != 0 ? ENTER : 1 + below(KINDS);
            function = below(100) == 0 ? below(1 << 16) : below(FUNCTIONS);
        }
        position += record(data + position, kind, function, time + below(1000));
    }
    *written = position;
    while (*read != position) {
        sleep_ns(MS);
    }
    for (int i = 1; i < HEADER_WORDS + MOST_WORDS; i++) {
        header[i] = next();
    }
    *written = next();
    SAY("\"words\": %llu", (unsigned long long)position);
    return 0;
}
