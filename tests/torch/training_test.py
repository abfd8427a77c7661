"""PyTorch's ways to train in parallel give the losses that Gloo and a single process give."""

from collections.abc import Callable

import pytest

from tests.torch.ranks import dist, on_ranks, torch

# The ranks inherit these imports, which take seconds.
pipelining = pytest.importorskip("torch.distributed.pipelining")
parallel = pytest.importorskip("torch.distributed.tensor.parallel")
fsdp = pytest.importorskip("torch.distributed.fsdp")
power_sgd = pytest.importorskip("torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook")
pytest.importorskip("torch._dynamo")

nn = torch.nn
loss_of = nn.functional.mse_loss
# Does the forward and the backward pass on a batch, and returns this rank's share of the loss.
Step = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
Method = Callable[[nn.Sequential, dist.ProcessGroup], tuple[nn.Module, Step]]


def train(method: Method, group: dist.ProcessGroup | None) -> list[float]:
    torch.manual_seed(1)
    # The odd sizes give shards that differ in size.
    layers = [nn.Embedding(31, 15), nn.Linear(15, 32), nn.Tanh(), nn.Linear(32, 7)]
    tokens, targets = torch.randint(31, (16,)), torch.randn(16, 7)
    model, step = method(nn.Sequential(*layers), group)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, foreach=False)
    losses = []
    for _ in range(6):
        optimizer.zero_grad()
        loss = step(tokens, targets).detach().clone()
        if group is not None:
            dist.all_reduce(loss, group=group)
        losses.append(loss.item())
        optimizer.step()
    return losses


def stepping(model: nn.Module, shards: int = 1, shard: int = 0, copies: int = 1) -> tuple:
    def step(tokens: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        loss = loss_of(model(tokens.chunk(shards)[shard]), targets.chunk(shards)[shard])
        loss.backward()
        return loss / shards / copies

    return model, step


def ddp(model: nn.Sequential, group: dist.ProcessGroup) -> tuple:
    if group.rank() != 0:
        nn.init.zeros_(model[1].weight)
    shared = nn.parallel.DistributedDataParallel(model, process_group=group, bucket_cap_mb=0.001)
    return stepping(shared, group.size(), group.rank())


def ddp_with_sparse_gradients(model: nn.Sequential, group: dist.ProcessGroup) -> tuple:
    model[0].sparse = True
    return ddp(model, group)


def fsdp2(model: nn.Sequential, group: dist.ProcessGroup) -> tuple:
    mesh = dist.DeviceMesh.from_group(group, "cpu")
    for module in (model[0], model[1], model):
        fsdp.fully_shard(module, mesh=mesh)
    return stepping(model, group.size(), group.rank())


def tensor_parallel(model: nn.Sequential, group: dist.ProcessGroup) -> tuple:
    plan = {"1": parallel.ColwiseParallel(), "3": parallel.RowwiseParallel()}
    parallel.parallelize_module(model, dist.DeviceMesh.from_group(group, "cpu"), plan)
    return stepping(model, copies=group.size())


def pipeline(model: nn.Sequential, group: dist.ProcessGroup) -> tuple:
    part = [model[:2], model[2:]][group.rank()]
    stage = pipelining.PipelineStage(part, group.rank(), 2, torch.device("cpu"), group=group)
    schedule = pipelining.Schedule1F1B(stage, 4, loss_fn=loss_of)

    def step(tokens: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        losses: list[torch.Tensor] = []
        schedule.step(tokens) if stage.is_first else schedule.step(target=targets, losses=losses)
        return sum(losses, torch.zeros(())) / 4

    return part, step


@pytest.mark.parametrize(
    "method", [ddp, ddp_with_sparse_gradients, fsdp2, tensor_parallel, pipeline]
)
@on_ranks(2)
def test_losses(method: Method) -> None:
    alone = train(lambda model, _: stepping(model), None)
    assert alone[-1] < 0.8 * alone[0]
    losses = train(method, dist.group.WORLD)
    assert losses == pytest.approx(alone, rel=1e-5)
    assert losses == train(method, dist.new_group(backend="gloo"))


@on_ranks(2)
def test_a_hook_that_chains_futures() -> None:
    def compressed(model: nn.Sequential, group: dist.ProcessGroup) -> tuple:
        shared = nn.parallel.DistributedDataParallel(model, process_group=group)
        state = power_sgd.PowerSGDState(group, start_powerSGD_iter=2)
        shared.register_comm_hook(state, power_sgd.powerSGD_hook)
        return stepping(shared, group.size(), group.rank())

    assert train(compressed, dist.group.WORLD) == train(compressed, dist.new_group(backend="gloo"))
