"""Calls the given library by many paths, and prints each as `traceback` has it. Then it computes."""

import ctypes
import json
import sys
import threading
import time
import traceback
from collections.abc import Iterator

library = ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL)


def say() -> None:
    path = [[frame.name, frame.filename, frame.lineno] for frame in traceback.extract_stack()[:-1]]
    print(json.dumps({"path": path[::-1]}), flush=True)


def use() -> None:
    say() or library.use_apis()  # type: ignore[func-returns-value]


def größe(depth: int) -> None:
    if depth == 0:
        use()
    else:
        größe(depth - 1)


def steps() -> Iterator[int]:
    yield 1
    use()
    yield 2


class Solver:
    def __init__(self, is_last: bool) -> None:
        if is_last:
            use()


def slow(seconds: float) -> None:
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        total = 0
        for i in range(100_000):
            total += i * i * i * i  # the hot line


library.start()
for _ in range(2):
    use()
    use()
    größe(30)
größe(200)
sorted(steps(), key=lambda _: library.call_back(ctypes.CFUNCTYPE(None)(use)))
# The interpreter specialises a constructor that it has often called.
for count in range(100):
    Solver(count == 99)
thread = threading.Thread(target=use)
thread.start()
thread.join()
# Each of these is freed, so that the next may get its address. The last has a long table of lines.
for length in (1, 2, 3, 1000):
    exec(compile("count += 1\n" * length + "use()", f"<{length} lines>", "exec"))
slow(0.5)
# Some hosts hide a switch now and then, and with it the length of a sleep.
for _ in range(5):
    time.sleep(0.02)  # the sleep
library.finish()
