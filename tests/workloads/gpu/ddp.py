"""Trains with DDP on gloo. Rank 1 loads each batch slowly. The argument is the number of loader processes."""

import json
import os
import sys
import time

import torch
import torch.distributed as dist


def decode_images() -> None:
    total = 0
    for i in range(500_000):
        total += i * i


def load(batch: list[int]) -> torch.Tensor:
    if rank == 1:
        decode_images()
    return torch.ones(8, 64)


torch.set_num_threads(1)
rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
dist.init_process_group("gloo", init_method=os.environ.get("STORE"), rank=rank, world_size=ranks)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64))
optimiser = torch.optim.SGD(model.parameters(), lr=0.01)
backward_ns = 0
for batch in torch.utils.data.DataLoader(range(100), collate_fn=load, num_workers=int(sys.argv[1])):
    loss = model(batch).sum()
    began = time.monotonic_ns()
    loss.backward()
    backward_ns += time.monotonic_ns() - began
    optimiser.step()
os.write(1, f"{json.dumps({'rank': rank, 'backward_ns': backward_ns})}\n".encode())
dist.barrier()
# PyTorch's own threads can abort the process while the interpreter shuts down.
os._exit(0)
