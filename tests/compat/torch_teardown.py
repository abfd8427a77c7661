"""usage: torch_teardown.py SCENARIO INIT_METHOD, with RANK and WORLD_SIZE set."""

import itertools
import os
import random
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch  # type: ignore[import-not-found, unused-ignore]
import torch.distributed as dist  # type: ignore[import-not-found, unused-ignore]

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
EVERYONE = list(range(SIZE))
DEVICE = torch.device("cuda", RANK % torch.cuda.device_count())
abort = dist.distributed_c10d._abort_process_group
ENDINGS: list[Callable[[dist.ProcessGroup | None], None]] = [
    abort,
    dist.destroy_process_group,
]
rounds = itertools.count()


@contextmanager
def in_turn(store: dist.Store) -> Iterator[None]:
    """The ranks run the body one after another, and then all go on. None of this uses ccl."""
    name = f"round {next(rounds)}"
    if RANK > 0:
        store.wait([f"{name} {RANK - 1}"])
        # Bad news of the rank before, if any, gets the time to arrive.
        time.sleep(0.2)
    yield
    store.set(f"{name} {RANK}", "done")
    store.wait([f"{name} {SIZE - 1}"])


def check_sum(members: list[int], group: dist.ProcessGroup | None = None) -> None:
    data = torch.full((1000,), RANK + 1.0, device=DEVICE)
    dist.all_reduce(data, group=group)
    assert data.tolist() == 1000 * [sum(members) + len(members)]
    torch.cuda.synchronize()


def used_groups(*memberships: list[int]) -> list[dist.ProcessGroup]:
    """Those of them that this rank is in."""
    groups = []
    for members in memberships:
        group = dist.new_group(members)
        if RANK in members:
            check_sum(members, group)
            groups.append(group)
    return groups


def any_order(store: dist.Store) -> None:
    """Each rank has its own order, and aborts all, destroys all, or does some of each."""
    chance = random.Random(RANK)
    for endings in (ENDINGS[:1], ENDINGS[1:], ENDINGS):
        groups = used_groups(EVERYONE, EVERYONE, EVERYONE[:2], EVERYONE[-2:])
        chance.shuffle(groups)
        with in_turn(store):
            for number, group in enumerate(groups):
                endings[(RANK + number) % len(endings)](group)
        check_sum(EVERYONE)


def send_and_abort(store: dist.Store) -> None:
    (group,) = used_groups(EVERYONE)
    data = torch.full((100,), RANK + 1.0, device=DEVICE)
    with in_turn(store):
        if RANK < 2:
            transfer = dist.P2POp(dist.irecv if RANK else dist.isend, data, 1 - RANK, group)
            dist.batch_isend_irecv([transfer])[0].wait()
            assert data.tolist() == 100 * [1.0]
        ENDINGS[min(RANK, 1)](group)


def idle(store: dist.Store) -> None:
    any_order(store)
    send_and_abort(store)


def stuck(store: dist.Store) -> None:
    """Only rank 0 makes a call, and it ends its idle groups first."""
    *others, doomed = used_groups(EVERYONE, EVERYONE, EVERYONE)
    data = torch.ones(1000, device=DEVICE)
    with in_turn(store):
        if RANK == 0:
            dist.all_reduce(data, group=doomed, async_op=True)
        for ending, group in zip(ENDINGS, others, strict=True):
            ending(group)
        abort(doomed)
        torch.cuda.synchronize()
    check_sum(EVERYONE)


if __name__ == "__main__":
    torch.cuda.set_device(DEVICE)
    dist.init_process_group("nccl", sys.argv[2], rank=RANK, world_size=SIZE, device_id=DEVICE)
    turns = dist.FileStore(sys.argv[2].removeprefix("file://") + "-turns")
    {"idle": idle, "stuck": stuck}[sys.argv[1]](turns)
    used_groups(EVERYONE)
    with in_turn(turns):
        ENDINGS[RANK % 2](None)
