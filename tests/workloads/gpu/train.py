"""Twenty training steps on a GPU. Given a path, it exports the profile of five more there."""

import sys

import torch

model = torch.nn.Sequential(torch.nn.Linear(1024, 1024), torch.nn.ReLU(), torch.nn.Linear(1024, 1)).cuda()
optimiser = torch.optim.SGD(model.parameters(), lr=0.01)


def train(steps: int) -> None:
    for _ in range(steps):
        with torch.cuda.nvtx.range("step"):
            model(torch.ones(256, 1024).cuda()).sum().backward()
            optimiser.step()
    torch.cuda.synchronize()


train(20)
if len(sys.argv) > 1:
    with torch.profiler.profile() as profile:
        train(5)
    profile.export_chrome_trace(sys.argv[1])
