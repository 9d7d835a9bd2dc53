"""Two threads take turns with the GIL, unless they are healthy and hash without it: gil.py [healthy]."""

import hashlib
import json
import os
import sys
import threading
import time

DATA = b"\1" * (2 << 20)
waits: list[int] = []


def crunch() -> None:
    total = 0
    for number in range(10_000):
        total += number * number


def digest() -> None:
    hashlib.sha256(DATA).digest()


def work() -> None:
    began, until = time.monotonic_ns() - time.thread_time_ns(), time.thread_time() + 0.4
    while time.thread_time() < until:
        (digest if "healthy" in sys.argv else crunch)()
    waits.append(time.monotonic_ns() - time.thread_time_ns() - began)


if "start" in os.environ.get("GATES", ""):
    print(json.dumps({"pid": os.getpid(), "gate": "start"}), flush=True)
    while not os.path.exists("start.gate"):
        time.sleep(0.002)
other = threading.Thread(target=work)
other.start()
work()
other.join()
print(json.dumps({"pid": os.getpid(), "waited": sum(waits)}))
