"""Prints the times of what PyTorch programs do with NCCL. Run it once with each library preloaded.

Each is the median of 7 loops, in microseconds, on the slowest rank.
"""

import functools
import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from job import RANK, RANKS, REHEARSAL, say, start
from model import Transformer, batch, train_step

CALLS_PER_GRAPH = 20


def measure(name: str, run: Callable[[], object], calls: int = 1, loops: int = 50) -> None:
    def loop() -> float:
        dist.barrier()
        began = time.perf_counter()
        for _ in range(loops):
            run()
        if not REHEARSAL:
            torch.cuda.synchronize()
        return (time.perf_counter() - began) / loops / calls * 1e6

    loop()
    times: list[float] = [0.0] * RANKS
    dist.all_gather_object(times, statistics.median(loop() for _ in range(7)))
    say(f"time {name:40} {max(times):10.1f} us")


def measure_captured(name: str, step: Callable[[], object]) -> None:
    step()
    if REHEARSAL:
        return measure(name, step, loops=1)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(CALLS_PER_GRAPH):
            step()
    measure(name, graph.replay, CALLS_PER_GRAPH)


def multiply_and_sum(x: torch.Tensor) -> None:
    dist.all_reduce(x.mul_(1 / RANKS))


def decode(x: torch.Tensor, layers: list[tuple[torch.Tensor, torch.Tensor]]) -> torch.Tensor:
    """One token through layers that are split by columns and then by rows."""
    for up, down in layers:
        partial = torch.relu(x @ up) @ down
        dist.all_reduce(partial)
        x = x + partial
    return x


def main() -> None:
    device = start()
    loops, width = (1, 64) if REHEARSAL else (200, 4096)

    def noise(*shape: int) -> torch.Tensor:
        """A GPU multiplies zeros faster than real data."""
        return torch.randn(shape, dtype=torch.bfloat16, device=device) / 64

    for kib in (16, 64, 256, 1024):
        measure_captured(f"captured multiply and AllReduce, {kib} KiB", functools.partial(multiply_and_sum, noise(kib * 512)))
    measure("eager AllReduce, 16 KiB", functools.partial(dist.all_reduce, noise(8192)), loops=loops)
    layers = [(noise(width, width // RANKS), noise(width // RANKS, width)) for _ in range(8)]
    measure_captured("tensor-parallel decode, 8 layers", functools.partial(decode, noise(1, width), layers))
    model = DistributedDataParallel(Transformer(width=max(width // 8, 64), depth=4).to(device))
    optimiser = torch.optim.AdamW(model.parameters())
    measure("DDP step", functools.partial(train_step, model, optimiser, batch(0, RANK, device)), loops=max(loops // 20, 1))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
