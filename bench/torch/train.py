"""usage: train.py ddp|fully_shard [INIT_METHOD], with RANK and WORLD_SIZE set, as by torchrun.

Trains a small network, checks its weights against a run in one process, and prints the step time.
"""

import copy
import os
import statistics
import sys
import time

import torch
import torch.distributed as dist
from torch.distributed import fsdp

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
WIDTH, LAYERS, BATCH, STEPS = 2048, 4, 256, 25


def train(model: torch.nn.Module, batches: torch.Tensor) -> float:
    """Returns the median time of a step, in milliseconds."""
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    times = []
    for batch in batches:
        start = time.perf_counter()
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(batch), batch.tanh()).backward()
        optimizer.step()
        torch.cuda.synchronize()
        times.append(1000 * (time.perf_counter() - start))
    return statistics.median(times)


def distribute(model: torch.nn.Sequential, method: str) -> torch.nn.Module:
    if method == "ddp":
        return torch.nn.parallel.DistributedDataParallel(model)
    if method != "fully_shard":
        sys.exit(__doc__)
    for layer in model:
        fsdp.fully_shard(layer)
    return fsdp.fully_shard(model)


def main(method: str, init_method: str = "env://") -> None:
    device = torch.device("cuda", RANK % torch.cuda.device_count())
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", init_method, rank=RANK, world_size=SIZE, device_id=device)
    torch.manual_seed(1)
    layers = [torch.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)]
    alone = torch.nn.Sequential(*(torch.nn.Sequential(one, torch.nn.Tanh()) for one in layers))
    alone.to(device)
    batches = torch.randn(STEPS, BATCH, WIDTH).to(device)
    initial = copy.deepcopy(alone)
    shared = distribute(copy.deepcopy(alone), method)
    train(alone, batches)
    dist.barrier()
    step_ms = train(shared, batches.chunk(SIZE, 1)[RANK])
    worst = 0.0
    models = (initial, alone, shared)
    for start, expected, weights in zip(*(model.parameters() for model in models), strict=True):
        whole = weights.full_tensor() if method == "fully_shard" else weights
        worst = max(worst, ((whole - expected).norm() / (expected - start).norm()).item())
    if RANK == 0:
        print(f"{method}, {SIZE} ranks: {step_ms:.2f} ms a step; off by {worst:.1e} of the update")
    dist.destroy_process_group()
    if not worst < 1e-3:
        sys.exit("the weights differ from those of one process")


if __name__ == "__main__":
    main(*sys.argv[1:])
