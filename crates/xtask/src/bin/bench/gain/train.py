"""One rank of a small training job. Rank 0 prints the nanoseconds that its steps take."""

import os
import time

import torch
import torch.distributed as dist
from torch import nn

WIDTH, BATCH, WARM_UP, STEPS = 512, 256, 3, 20


def main() -> None:
    report = os.dup(1)
    os.dup2(2, 1)  # gloo prints too
    dist.init_process_group("gloo")
    layers = [layer for _ in range(4) for layer in (nn.Linear(WIDTH, WIDTH), nn.ReLU())]
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
    batch = torch.randn(BATCH, WIDTH)

    def train(steps: int) -> None:
        for _ in range(steps):
            model.zero_grad()
            model(batch).square().mean().backward()

    train(WARM_UP)
    start = time.perf_counter_ns()
    train(STEPS)
    if dist.get_rank() == 0:
        os.write(report, f"{time.perf_counter_ns() - start}\n".encode())
    dist.destroy_process_group()


main()
