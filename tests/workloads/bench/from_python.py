"""Runs from_python.c under 30 frames. It takes that library, the rounds, and 1 for a native thread."""

import ctypes
import sys


def descend(depth: int) -> None:
    if depth < 30:
        descend(depth + 1)
    else:
        ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL).run(int(sys.argv[2]), int(sys.argv[3]))


descend(2)
