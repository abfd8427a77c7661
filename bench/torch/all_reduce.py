"""Times torch.distributed.all_reduce of bfloat16 on the CPU, over Gloo and over ccl.

torchrun --nproc-per-node 2 bench/torch/all_reduce.py

The back ends take turns. A round checks one call and then times many, and its time is that of the
slowest rank. A cell is the median of the rounds.
"""

import argparse
import statistics
import time

import torch
import torch.distributed as dist

SIZES = [8, 1 << 10, 32 << 10, 256 << 10, 1 << 20, 16 << 20, 64 << 20]
ROUND_S = 0.1


def check(tensor: torch.Tensor, group: dist.ProcessGroup) -> None:
    """The sums are at most 256, so bfloat16 holds them exactly."""
    pattern = torch.arange(len(tensor), dtype=torch.int32) % 7
    ranks = range(min(group.size(), 36))
    tensor.copy_((pattern + group.rank()) % 8 * (group.rank() in ranks))
    dist.all_reduce(tensor, group=group)
    if not torch.equal(tensor.int(), sum((pattern + rank) % 8 for rank in ranks)):
        raise SystemExit(f"{dist.get_backend(group)} gave a wrong sum")


def seconds_per_call(tensor: torch.Tensor, group: dist.ProcessGroup, calls: int) -> float:
    # Other values would overflow, since each call adds up the results of the one before.
    tensor.zero_()
    dist.barrier(group)
    start = time.perf_counter()
    for _ in range(calls):
        dist.all_reduce(tensor, group=group)
    slowest = torch.tensor((time.perf_counter() - start) / calls)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return float(slowest)


def measure(size: int, groups: list[dist.ProcessGroup], rounds: int) -> list[float]:
    tensor = torch.empty(size // 2, dtype=torch.bfloat16)
    calls = []
    for group in groups:
        seconds_per_call(tensor, group, 2)
        calls.append(max(2, int(ROUND_S / seconds_per_call(tensor, group, 3))))
    times: list[list[float]] = [[] for _ in groups]
    for _ in range(rounds):
        for group, count, own in zip(groups, calls, times, strict=True):
            check(tensor, group)
            own.append(seconds_per_call(tensor, group, count))
    return [statistics.median(own) for own in times]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--bytes", type=int, nargs="+", default=SIZES)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    dist.init_process_group("ccl")
    groups = [dist.new_group(backend="gloo"), dist.group.WORLD]
    lines = [f"PyTorch {torch.__version__}, {dist.get_world_size()} ranks", ""]
    lines += ["| Bytes | Gloo, µs | ccl, µs | Ratio |", "|---|---|---|---|"]
    ratios = []
    for size in options.bytes:
        gloo, ccl = measure(size, groups, options.rounds)
        ratios.append(gloo / ccl)
        lines.append(f"| {size} | {gloo * 1e6:.1f} | {ccl * 1e6:.1f} | {ratios[-1]:.1f} |")
    mean = statistics.geometric_mean(ratios)
    if dist.get_rank() == 0:
        print(*lines, "", f"Geometric mean {mean:.1f}, least {min(ratios):.1f}", sep="\n")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
