"""usage: torch_rank.py SCENARIO INIT_METHOD, with RANK and WORLD_SIZE set."""

import os
import signal
import sys

import torch  # type: ignore[import-not-found, unused-ignore]
import torch.distributed as dist  # type: ignore[import-not-found, unused-ignore]

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
RANKS = range(SIZE)


def held_by(rank: int, count: int) -> torch.Tensor:
    return (torch.arange(count, device="cuda") % 3 + rank + 1).float()


def same(actual: torch.Tensor, expected: torch.Tensor) -> None:
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def reductions(count: int) -> None:
    everyone = torch.stack([held_by(rank, count) for rank in RANKS])
    total = everyone.sum(0)
    for op, expected in [
        (dist.ReduceOp.SUM, total),
        (dist.ReduceOp.PRODUCT, everyone.prod(0)),
        (dist.ReduceOp.MIN, everyone[0]),
        (dist.ReduceOp.MAX, everyone[-1]),
        (dist.ReduceOp.AVG, total / SIZE),
    ]:
        for dtype in (torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.int64):
            data = held_by(RANK, count).to(dtype)
            dist.all_reduce(data, op)
            same(data, expected.to(dtype))
    for factor in (0.5, torch.tensor([0.5], device="cuda")):
        data = held_by(RANK, count)
        dist.all_reduce(data, dist._make_nccl_premul_sum(factor))
        same(data, total / 2)
    data = held_by(RANK, count)
    dist.reduce(data, 1)
    same(data, total if RANK == 1 else everyone[RANK])
    dist.reduce_scatter_tensor(data, everyone.flatten())
    same(data, everyone[RANK] * SIZE)


def moves(count: int) -> None:
    everyone = torch.stack([held_by(rank, count) for rank in RANKS])
    own, parts = held_by(RANK, count), torch.zeros_like(everyone)
    dist.all_gather_into_tensor(parts, own)
    same(parts, everyone)
    dist.all_to_all_single(parts, everyone * (RANK + 1))
    same(parts, torch.stack([own * (rank + 1) for rank in RANKS]))
    dist.gather(own, list(parts) if RANK == 0 else None, 0)
    if RANK == 0:
        same(parts, everyone)
    dist.scatter(own, list(everyone * 2) if RANK == 1 else None, 1)
    same(own, everyone[RANK] * 2)
    dist.broadcast(own, 1)
    same(own, everyone[1] * 2)

    def share(source: int, target: int) -> int:
        return (source + 2 * target) % 3 * count

    sent, received = [share(RANK, r) for r in RANKS], [share(r, RANK) for r in RANKS]
    uneven = torch.zeros(sum(received), device="cuda")
    dist.all_to_all_single(uneven, torch.cat([held_by(RANK, n) for n in sent]), received, sent)
    same(uneven, torch.cat([held_by(rank, received[rank]) for rank in RANKS]))
    exchange = [
        dist.P2POp(dist.isend, everyone[RANK], (RANK + 1) % SIZE),
        dist.P2POp(dist.irecv, own, (RANK - 1) % SIZE),
    ]
    for request in dist.batch_isend_irecv(exchange):
        request.wait()
    same(own, everyone[RANK - 1])


def collectives() -> None:
    for count in (1, 1000, 3_000_001):
        reductions(count)
        moves(count)
    members = list(RANKS)[SIZE // 4 :]
    group = dist.new_group(members)
    if RANK in members:
        data = held_by(RANK, 5)
        dist.all_reduce(data, group=group)
        same(data, torch.stack([held_by(rank, 5) for rank in members]).sum(0))
    gathered = [None] * SIZE
    dist.all_gather_object(gathered, RANK)
    assert gathered == list(RANKS)
    dist.barrier()


def last_rank_dies() -> None:
    for step in range(10):
        if step == 5 and RANK == SIZE - 1:
            os.kill(os.getpid(), signal.SIGKILL)
        data = held_by(RANK, 1000)
        dist.all_reduce(data)
        print(f"step {step} gave {data[0].item()}", flush=True)


if __name__ == "__main__":
    device = torch.device("cuda", RANK % torch.cuda.device_count())
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", sys.argv[2], rank=RANK, world_size=SIZE, device_id=device)
    {"collectives": collectives, "last_rank_dies": last_rank_dies}[sys.argv[1]]()
    dist.destroy_process_group()
