"""Every call gives the right result, whatever the tensors' types, sizes and layouts."""

import ctypes
import functools
import gc
import itertools
import os
import random
from collections.abc import Callable
from pathlib import Path

import pytest

from tests.torch.ranks import dist, fork_ranks, join, on_ranks, torch

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

Tensor = torch.Tensor
Op = dist.ReduceOp
# The back end's chunk, in float32 elements.
CHUNK = 1 << 20
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]


def data(rank: int, count: int, salt: int = 0) -> Tensor:
    """Whole numbers, so that sums are exact."""
    return (torch.arange(count, dtype=torch.int32) % 9973 + 10000 * rank + 7 * salt).float()


def laid_out(values: Tensor, choose: random.Random) -> Tensor:
    """Returns a copy with one of several layouts. Only the order of the elements is kept."""
    count = values.numel()
    width = next(width for width in (5, 3, 2, 1) if count % width == 0)
    layouts: list[Callable[[], Tensor]] = [
        lambda: torch.empty(count),
        lambda: torch.empty(count),
        lambda: torch.empty(2 * count + 1)[1::2],
        lambda: torch.empty(width, count // width).t(),
        lambda: torch.empty(count // width, width + 1)[:, :width],
    ]
    tensor = choose.choice(layouts)()
    return tensor.copy_(values.view(tensor.shape))


def same(tensor: Tensor, expected: Tensor) -> bool:
    return torch.equal(tensor.flatten(), expected.flatten())


class RandomCalls:
    """Each method starts a call and returns its work, its outputs and their right values.

    The ranks choose the same calls and sizes, but each chooses its own layouts.
    """

    def __init__(self, seed: int, sizes: list[int]) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.ranks = range(self.size)
        self.shared, self.own = random.Random(seed), random.Random(f"{seed} {self.rank}")
        self.sizes = sizes

    def count(self) -> int:
        return self.shared.choice(self.sizes)

    def counts(self) -> list[int]:
        even = self.shared.random() < 0.5
        return [self.count()] * self.size if even else [self.count() for _ in self.ranks]

    def full(self, count: int, salt: int = 0) -> Tensor:
        return laid_out(data(self.rank, count, salt), self.own)

    def blank(self, count: int) -> Tensor:
        return laid_out(torch.full((count,), -1.0), self.own)

    def total(self, count: int, salt: int = 0) -> Tensor:
        return sum(data(rank, count, salt) for rank in self.ranks)

    def all_reduce(self, **how: bool) -> tuple:
        tensor = self.full(self.count())
        return dist.all_reduce(tensor, **how), [tensor], [self.total(tensor.numel())]

    def reduce(self, **how: bool) -> tuple:
        count, root = self.count(), self.shared.choice(self.ranks)
        tensor = self.full(count)
        expected = self.total(count) if self.rank == root else data(self.rank, count)
        return dist.reduce(tensor, root, **how), [tensor], [expected]

    def broadcast(self, **how: bool) -> tuple:
        tensor, root = self.full(self.count()), self.shared.choice(self.ranks)
        return dist.broadcast(tensor, root, **how), [tensor], [data(root, tensor.numel())]

    def all_gather(self, **how: bool) -> tuple:
        counts = self.counts()
        outputs = [self.blank(count) for count in counts]
        work = dist.all_gather(outputs, self.full(counts[self.rank]), **how)
        return work, outputs, [data(rank, counts[rank]) for rank in self.ranks]

    def all_gather_into_tensor(self, **how: bool) -> tuple:
        count = self.count()
        output = self.blank(count * self.size)
        work = dist.all_gather_into_tensor(output, self.full(count), **how)
        return work, [output], [torch.cat([data(rank, count) for rank in self.ranks])]

    def gather(self, **how: bool) -> tuple:
        counts, root = self.counts(), self.shared.choice(self.ranks)
        senders = self.ranks if self.rank == root else []
        outputs = [self.blank(counts[rank]) for rank in senders]
        work = dist.gather(self.full(counts[self.rank]), outputs or None, root, **how)
        return work, outputs, [data(rank, counts[rank]) for rank in senders]

    def scatter(self, **how: bool) -> tuple:
        counts, root = self.counts(), self.shared.choice(self.ranks)
        inputs = [self.full(counts[rank], rank) for rank in self.ranks if self.rank == root]
        output = self.blank(counts[self.rank])
        work = dist.scatter(output, inputs or None, root, **how)
        return work, [output], [data(root, output.numel(), self.rank)]

    def reduce_scatter(self, **how: bool) -> tuple:
        counts = self.counts()
        output = self.blank(counts[self.rank])
        inputs = [self.full(counts[rank], rank) for rank in self.ranks]
        work = dist.reduce_scatter(output, inputs, **how)
        return work, [output], [self.total(output.numel(), self.rank)]

    def reduce_scatter_tensor(self, **how: bool) -> tuple:
        count = self.count()
        output = self.blank(count)
        work = dist.reduce_scatter_tensor(output, self.full(count * self.size), **how)
        return work, [output], [self.total(count * self.size).view(self.size, count)[self.rank]]

    def all_to_all(self, **how: bool) -> tuple:
        sent = [self.counts() for _ in self.ranks]
        inputs = [self.full(sent[self.rank][rank], rank) for rank in self.ranks]
        expected = [data(rank, sent[rank][self.rank], self.rank) for rank in self.ranks]
        outputs = [self.blank(part.numel()) for part in expected]
        return dist.all_to_all(outputs, inputs, **how), outputs, expected

    def all_to_all_single(self, **how: bool) -> tuple:
        sent = [self.counts() for _ in self.ranks]
        parts = [data(self.rank, sent[self.rank][rank], rank) for rank in self.ranks]
        expected = [data(rank, sent[rank][self.rank], self.rank) for rank in self.ranks]
        received = [part.numel() for part in expected]
        output = torch.zeros(sum(received), self.own.choice([1, 2]))[:, 0]
        work = dist.all_to_all_single(output, torch.cat(parts), received, sent[self.rank], **how)
        return work, [output], [torch.cat(expected)]

    def ring(self, **_: bool) -> tuple:
        count, tag = self.count(), self.shared.choice([0, 1, 2**31 - 1])
        before, after = (self.rank - 1) % self.size, (self.rank + 1) % self.size
        output = self.blank(count)
        # The program drops the send's work and tensor.
        dist.isend(self.full(count, tag % 5), after, tag=tag)
        work = dist.irecv(output, self.own.choice([before, None]), tag=tag)
        return work, [output], [data(before, count, tag % 5)]

    def check(self, names: list[str]) -> None:
        """Keeps several calls pending, and ends each in one of three ways."""
        pending = []
        for name in names:
            pending.append((name, *getattr(self, name)(async_op=self.own.random() < 0.7)))
            if self.shared.random() < 0.4:
                self.finish(pending)
        self.finish(pending)

    def finish(self, pending: list[tuple]) -> None:
        self.own.shuffle(pending)
        while pending:
            name, work, outputs, expected = pending.pop()
            if work is not None:
                self.own.choice([work.wait, lambda work=work: work.get_future().wait()])()
                assert work.is_completed()
            assert all(itertools.starmap(same, zip(outputs, expected, strict=True))), name


CALLS = ["all_reduce", "reduce", "broadcast", "all_gather", "all_gather_into_tensor", "gather"]
CALLS += ["scatter", "reduce_scatter", "reduce_scatter_tensor", "all_to_all", "all_to_all_single"]
CALLS += ["ring"]


@pytest.mark.parametrize("size", [1, 2, 3])
def test_random_small_calls(size: int) -> None:
    names = random.Random(size).choices(CALLS, k=300)
    on_ranks(size)(lambda: RandomCalls(size, [0, 1, 6, 30, 1001, 40000]).check(names))()


def test_random_calls_between_hosts_that_meet_through_a_tcp_store() -> None:
    def body(rank: int, files: object) -> None:
        os.environ["CCL_HOSTID"] = f"host {rank % 2}"
        port = 0 if rank == 0 else int(files.get("port"))
        store = dist.TCPStore("127.0.0.1", port, is_master=rank == 0, wait_for_workers=False)
        files.set("port", str(store.port))
        join(store, rank, 3)
        RandomCalls(1, [0, 1, 30, 100000]).check(CALLS * 3)
        dist.destroy_process_group()

    assert fork_ranks(3, body) == [0, 0, 0]


@on_ranks(2)
def test_random_calls_of_several_chunks() -> None:
    RandomCalls(1, [7, CHUNK // 2, CHUNK // 2 + 1, CHUNK, CHUNK + 14]).check(CALLS * 3)


@on_ranks(3)
def test_every_op_and_dtype() -> None:
    ordered = {Op.SUM: torch.add, Op.PRODUCT: torch.mul, Op.MIN: torch.min, Op.MAX: torch.max}
    bitwise = {Op.BAND: torch.bitwise_and, Op.BOR: torch.bitwise_or, Op.BXOR: torch.bitwise_xor}
    rank = dist.get_rank()
    values = torch.randint(-2, 4, (3, 150), generator=torch.Generator().manual_seed(1))
    for dtype in [*FLOATS, *INTEGERS, torch.bool]:
        inputs = values.to(dtype)
        for op, fold in (ordered if dtype in FLOATS else ordered | bitwise).items():
            tensor = inputs[rank].clone()
            dist.all_reduce(tensor, op)
            assert same(tensor, functools.reduce(fold, inputs)), (dtype, op)
    for dtype in [*FLOATS, torch.int64, torch.complex64]:
        tensor = (3 * values[rank]).to(dtype)
        dist.all_reduce(tensor, Op.AVG)
        assert same(tensor, values.sum(0).to(dtype)), dtype
    tensor = values[rank].float()
    dist.all_reduce(tensor, dist._make_nccl_premul_sum(0.5))
    assert same(tensor, values.sum(0) / 2)


@on_ranks(2)
def test_any_dtype_can_be_moved() -> None:
    for dtype in [torch.complex128, torch.uint32, torch.float8_e4m3fn, torch.float8_e5m2fnuz]:
        rows = torch.arange(128, dtype=torch.uint8).view(2, 64)
        output = torch.zeros_like(rows)
        strided = output.view(dtype)[:, ::2]
        dist.group.WORLD.allgather([list(strided)], [rows.view(dtype)[dist.get_rank(), ::2]]).wait()
        items = functools.partial(torch.reshape, shape=(-1, dtype.itemsize))
        assert same(items(output)[::2], items(rows)[::2]) and not items(output)[1::2].any()


@on_ranks(2)
def test_inputs_may_overlap_outputs() -> None:
    rank = dist.get_rank()
    for count, start in itertools.product([4, CHUNK], [0, 1, None]):
        whole = torch.zeros(2 * count)
        part = whole[rank * count if start is None else start :][:count]
        part.copy_(data(rank, count))
        dist.all_gather_into_tensor(whole, part)
        assert same(whole, torch.cat([data(0, count), data(1, count)]))
        dist.all_to_all_single(whole, whole)
        assert same(whole, data(rank, count).repeat(2))
        dist.reduce_scatter_tensor(part, whole)
        assert same(part, data(0, count) + data(1, count))


@on_ranks(2)
def test_pending_collectives_on_one_tensor_run_in_order() -> None:
    tensor = torch.ones(6)
    for view in [tensor, tensor[::2], tensor, tensor[::2], tensor]:
        dist.all_reduce(view, async_op=True)
    dist.barrier()
    assert tensor.tolist() == [32, 8] * 3


@on_ranks(3)
def test_tags_and_any_source() -> None:
    if dist.get_rank() != 0:
        works = [dist.isend(data(dist.get_rank(), CHUNK + 1, tag), 0, tag=tag) for tag in (1, 2)]
        assert all(work.wait() for work in works)
        return
    for tag in (2, 1):
        tensors = [torch.empty(CHUNK + 1), torch.empty(CHUNK + 1, 2)[:, 0]]
        works = [dist.irecv(tensor, tag=tag) for tensor in tensors]
        sources = [work.wait() and work._source_rank() for work in works]
        assert sorted(sources) == [1, 2]
        assert all(map(same, tensors, [data(source, CHUNK + 1, tag) for source in sources]))


@on_ranks(2)
def test_coalesced_calls_and_objects() -> None:
    rank = dist.get_rank()
    tensors = [data(rank, 3), data(rank, 4).long()]
    gathered = [torch.empty(6), torch.empty(8, dtype=torch.long)]
    with dist._coalescing_manager():
        for tensor, output in zip(tensors, gathered, strict=True):
            dist.all_gather_into_tensor(output, tensor)
    with dist._coalescing_manager():
        for tensor, output in zip(tensors, gathered, strict=True):
            dist.reduce_scatter_tensor(tensor, output)
    dist.group.WORLD.allreduce_coalesced(tensors).wait()
    for tensor in tensors:
        assert same(tensor.float(), 2 * (data(0, len(tensor)) + data(1, len(tensor))))
    objects = [None, None]
    dist.all_gather_object(objects, {"text": "x" * rank})
    assert objects == [{"text": ""}, {"text": "x"}]


@on_ranks(2)
def test_several_tensors_for_each_rank() -> None:
    rank, group = dist.get_rank(), dist.group.WORLD
    tensors = [torch.tensor([2.0 * rank + i], requires_grad=True) for i in range(2)]
    outputs = [[torch.empty(1) for _ in range(4)] for _ in range(2)]
    group.allgather(outputs, tensors).wait()
    assert [torch.cat(each).tolist() for each in outputs] == [[0, 1, 2, 3]] * 2
    options = dist.BroadcastOptions()
    options.rootRank = options.rootTensor = 1
    group.broadcast(tensors, options).wait()
    group.allreduce(tensors).wait()
    assert torch.cat(tensors).tolist() == [12, 12]


@on_ranks(3)
def test_sparse_all_reduce() -> None:
    dense = [
        torch.arange(24.0).view(6, 4) * (torch.arange(6) < 2 * rank)[:, None] for rank in range(3)
    ]
    for sparse_dimensions in (1, 2):
        tensor = dense[dist.get_rank()].to_sparse(sparse_dimensions)
        dist.all_reduce(tensor)
        assert same(tensor.to_dense(), sum(dense))


@on_ranks(2)
def test_a_callback_may_wait_for_another_call() -> None:
    def again(future: torch.Future) -> Tensor:
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

    for _ in range(20):
        future = dist.all_reduce(torch.ones(1), async_op=True).get_future().then(again)
        assert future.wait().item() == 4


@on_ranks(3)
def test_subgroups() -> None:
    rank = dist.get_rank()
    groups = {(0, 2): dist.new_group([0, 2]), (1, 2): dist.new_group([1, 2], backend="cpu:ccl")}
    groups[0, 1] = dist.group.WORLD.split_group([0, 1])
    for members, group in groups.items():
        if rank in members:
            tensor = torch.tensor([rank])
            group.allreduce([tensor]).wait()
            assert tensor.item() == sum(members)


@on_ranks(1)
def test_a_group_that_names_its_devices_has_a_default_back_end() -> None:
    assert dist.new_group(backend="cpu:gloo")._get_backend_name() == "gloo"
    assert dist.new_group(backend="cpu:ccl")._get_backend_name() == "custom"


def status_kib(name: str) -> int:
    return int(Path("/proc/self/status").read_text().split(f"{name}:")[1].split()[0])


@on_ranks(2)
def test_memory_is_bounded() -> None:
    rank, count = dist.get_rank(), 8 * CHUNK
    strided, other = torch.ones(count, 2).unbind(1)
    parts = [torch.ones(count), torch.ones(count)]
    before = status_kib("VmRSS") - status_kib("RssFile")
    dist.all_reduce(strided)
    dist.all_gather(parts, strided)
    dist.reduce_scatter(other, parts)
    dist.all_to_all(parts, [strided, other])
    dist.send(strided, 1) if rank == 0 else dist.recv(strided)
    # One copy of a tensor would be 32 MiB.
    assert status_kib("VmHWM") - status_kib("RssFile") - before < 28 * 1024


class MallocInfo(ctypes.Structure):
    """glibc's mallinfo2."""

    _fields_ = (("values", ctypes.c_size_t * 10),)


def resources() -> tuple[list[int], int]:
    """Returns the numbers of threads, descriptors and shared mappings, and the bytes allocated."""
    gc.collect()
    counts = [len(list(Path("/proc/self", name).iterdir())) for name in ("task", "fd")]
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = MallocInfo
    values = mallinfo().values
    return [*counts, Path("/proc/self/maps").read_text().count("memfd")], values[4] + values[7]


def test_groups_leak_nothing() -> None:
    def use_groups(store: object, rank: int, times: int) -> object:
        for _ in range(times):
            join(store, rank, 2)
            group = dist.new_group()
            dist.all_reduce(torch.ones(50000)[::2], group=group, async_op=True).get_future().wait()
            dist.irecv(torch.ones(50000), 1 - rank)
            dist.destroy_process_group()
        return group

    def body(rank: int, store: object) -> None:
        # PyTorch's flight recorder would keep the latest 2000 calls.
        os.environ["TORCH_FR_BUFFER_SIZE"] = "0"
        gc.freeze()
        counts_before, _ = resources()
        use_groups(store, rank, 5)
        _, bytes_before = resources()
        # A reference to a destroyed group must not keep its threads or descriptors.
        group = use_groups(store, rank, 20)
        counts, allocated = resources()
        assert group is not None and counts == counts_before
        # The allocator's own caches account for a few kilobytes.
        assert allocated - bytes_before < 20000

    assert fork_ranks(2, body) == [0, 0]


@pytest.mark.parametrize("order", ["rank", "pairwise"])
def test_the_reproducible_orders_hold_at_every_size(
    order: str, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setenv("CCL_REPRODUCIBLE", order)

    @on_ranks(4)
    def check() -> None:
        torch.manual_seed(0)
        a, b, c, d = terms = torch.randn(4, CHUNK + 5)
        expected = a + b + c + d if order == "rank" else (a + b) + (c + d)
        for count in (100, 20_000, CHUNK + 5):
            tensor = terms[dist.get_rank(), :count].clone()
            dist.all_reduce(tensor)
            assert same(tensor, expected[:count])

    check()
