"""NVTX's ranges from Python, as a decorator and as a context."""

import json
import time

import nvtx


def load() -> None:
    time.sleep(0.02)


annotated_load = nvtx.annotate("load", domain="data")(load)
loading = 0
for _ in range(10):
    with nvtx.annotate("step"):
        began = time.monotonic_ns()
        annotated_load()
        loading += time.monotonic_ns() - began
print(json.dumps({"loading": loading}))
