"""usage: torch_pipeline.py MICROBATCHES INIT_METHOD, with RANK and WORLD_SIZE set.

Each rank is a stage that alternates forward and backward passes. Its gradients must be those of the
whole model in one process.
"""

import copy
import os
import sys

import torch  # type: ignore[import-not-found, unused-ignore]
import torch.distributed as dist  # type: ignore[import-not-found, unused-ignore]

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
BEFORE, AFTER = RANK - 1, RANK + 1
# More than the queues between two ranks hold.
SHAPE = (8192, 512)


def swap(peer: int, sent: torch.Tensor | None, receives: bool) -> torch.Tensor | None:
    """Tensors go in halves, so that a batch has several transfers each way."""
    if not 0 <= peer < SIZE:
        return None
    received = torch.empty(SHAPE, device=DEVICE) if receives else None
    batch = [
        dist.P2POp(op, half, peer)
        for op, tensor in ((dist.isend, sent), (dist.irecv, received))
        if tensor is not None
        for half in tensor.detach().chunk(2)
    ]
    for request in dist.batch_isend_irecv(batch):
        request.wait()
    return received


def run_stage(layer: torch.nn.Module, batches: list[torch.Tensor]) -> None:
    in_flight: list[tuple[torch.Tensor, torch.Tensor]] = []
    unused = iter(batches)

    def forward(received: torch.Tensor | None) -> torch.Tensor:
        start = (next(unused).clone() if received is None else received).requires_grad_()
        in_flight.append((start, layer(start)))
        return in_flight[-1][1]

    def backward(gradient: torch.Tensor | None) -> torch.Tensor | None:
        start, end = in_flight.pop(0)
        if gradient is None:
            end.square().sum().backward()
        else:
            end.backward(gradient)
        return start.grad

    ahead = SIZE - 1 - RANK
    for _ in range(ahead):
        swap(AFTER, forward(swap(BEFORE, None, True)), False)
    received = swap(BEFORE, None, True)
    for left in reversed(range(len(batches) - ahead)):
        gradient = swap(AFTER, forward(received), True)
        received = swap(BEFORE, backward(gradient), left > 0)
    for _ in range(ahead):
        swap(BEFORE, backward(swap(AFTER, None, True)), False)


def main(microbatches: int) -> None:
    torch.manual_seed(1)
    stages = [
        torch.nn.Sequential(torch.nn.Linear(SHAPE[1], SHAPE[1]), torch.nn.Tanh())
        for _ in range(SIZE)
    ]
    whole = torch.nn.Sequential(*stages).to(DEVICE)
    batches = [torch.randn(SHAPE).to(DEVICE) for _ in range(microbatches)]
    own = copy.deepcopy(whole[RANK])
    for batch in batches:
        whole(batch).square().sum().backward()
    run_stage(own, batches)
    for actual, expected in zip(own.parameters(), whole[RANK].parameters(), strict=True):
        assert actual.grad is not None and expected.grad is not None
        error = ((actual.grad - expected.grad).norm() / expected.grad.norm()).item()
        assert error < 1e-5, f"the gradient is off by {error}"


if __name__ == "__main__":
    DEVICE = torch.device("cuda", RANK % torch.cuda.device_count())
    torch.cuda.set_device(DEVICE)
    dist.init_process_group("nccl", sys.argv[2], rank=RANK, world_size=SIZE, device_id=DEVICE)
    main(int(sys.argv[1]))
    dist.destroy_process_group()
