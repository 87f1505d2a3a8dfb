"""One rank of a small training job. It prints what torch and the kernel say of its place."""

import os
import sys

import torch
import torch.distributed as dist


class Places(torch.utils.data.Dataset):
    """Each item is the process that loaded it, and that one's CPUs."""

    def __len__(self):
        return 4

    def __getitem__(self, _):
        return os.getpid(), sorted(os.sched_getaffinity(0))


def distinct(sets):
    return sorted({tuple(sorted(cpus)) for cpus in sets})


if "--pin-rank" in sys.argv:
    import pinfold

    pinfold.pin_rank()

report = os.dup(1)
os.dup2(2, 1)  # gloo prints too
dist.init_process_group("gloo")
total = torch.tensor([dist.get_rank() + 1])
dist.all_reduce(total)

torch.ones(1 << 18).exp().sum()  # large enough to start the pool
threads = distinct(os.sched_getaffinity(int(thread)) for thread in os.listdir("/proc/self/task"))
loader = torch.utils.data.DataLoader(
    Places(), batch_size=None, num_workers=2, multiprocessing_context="fork"
)
workers = dict(iter(loader))
line = (
    f"rank {dist.get_rank()}: sum {total.item()}, {torch.get_num_threads()} threads on {threads}, "
    f"{len(workers)} workers on {distinct(workers.values())}\n"
)
os.write(report, line.encode())
dist.destroy_process_group()
