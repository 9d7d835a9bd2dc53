// Lambdas that are inlined into a loop template, as portability layers have them.
static volatile int sink;

template <class Body> __attribute__((noinline)) void each(int count, Body body) {
    for (int i = 0; i < count; i++) {
        body(i);
    }
}

static void pressure(int count) {
    each(count, [](int i) { sink = 2 * i; });
}

namespace fluid {
struct Grid {
    static void relax(int count);
};

void Grid::relax(int count) {
    each(count, [](int i) { sink = 3 * i; });
}
} // namespace fluid

int main(int argc, char ** /*argv*/) {
    pressure(argc);
    fluid::Grid::relax(argc);
}
