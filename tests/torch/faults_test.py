"""A fault gives an error that names the call and the rank, and a wrong argument does no harm."""

import atexit
import contextlib
import json
import os
import re
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from datetime import timedelta
from pathlib import Path

import pytest

from scripts.process import BUILD, run
from scripts.toolchain import built
from tests.faults.job import eventually
from tests.torch.ranks import LIMIT_S, dist, fork_ranks, join, meet, on_ranks, torch

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

# More elements than the back end's chunk.
LONG = 3 << 19
SHORTLY = timedelta(milliseconds=300)


def fails(pattern: str) -> contextlib.AbstractContextManager:
    return pytest.raises(dist.DistBackendError, match=pattern)


@contextlib.contextmanager
def once_the_gil_is_free(action: Callable[[], object]) -> Iterator[None]:
    """Runs `action` on another thread, which gets the GIL only if the body gives it up."""
    go = threading.Lock()
    go.acquire()
    thread = threading.Thread(target=lambda: go.acquire() and action())
    sys.setswitchinterval(LIMIT_S)
    thread.start()
    go.release()
    yield
    thread.join()


def press_ctrl_c() -> None:
    os.kill(os.getpid(), signal.SIGINT)


def test_a_killed_rank_is_named() -> None:
    def body(rank: int, store: object) -> None:
        join(store, rank, 3)
        pair = dist.new_group([0, 2])
        meet("joined")
        if rank == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        with fails(r"all_reduce of 5 x float32 failed \(peer_lost\): rank 2 .* died"):
            dist.all_reduce(torch.ones(5))
        if rank == 0:
            with pytest.raises(RuntimeError, match="rank 1 of this group is global rank 2"):
                dist.barrier(pair, async_op=True).get_future().wait()
        dist.destroy_process_group()

    assert fork_ranks(3, body) == [0, 0, -signal.SIGKILL]


@pytest.mark.parametrize("limit_on", ["group", "call", "monitored_barrier"])
@on_ranks(2)
def test_a_late_rank_is_named(limit_on: str) -> None:
    if dist.get_rank() == 0:
        with fails(r"failed \(timeout\): rank 1 .* is late"):
            if limit_on == "group":
                dist.group.WORLD.set_timeout(SHORTLY)
                dist.recv(torch.ones(1), 1)
            elif limit_on == "call":
                options = dist.AllreduceOptions()
                options.timeout = SHORTLY
                dist.group.WORLD.allreduce([torch.ones(1)], options).wait()
            else:
                dist.group.WORLD.monitored_barrier(SHORTLY)
    meet("failed")


@on_ranks(4)
def test_a_monitored_barrier_names_every_late_rank() -> None:
    world = dist.group.WORLD
    world.monitored_barrier(timedelta(seconds=LIMIT_S))
    meet("passed")
    if dist.get_rank() == 2:
        store = world.get_group_store()
        with once_the_gil_is_free(lambda: store.set("waiting", "")), fails("is late"):
            world.monitored_barrier(timedelta(seconds=LIMIT_S))
    elif dist.get_rank() == 0:
        world.get_group_store().wait(["waiting"])
        with fails("is late.*; global ranks that have not arrived: 1, 3$"):
            world.monitored_barrier(timedelta(seconds=2), wait_all_ranks=True)
    meet("failed")


@on_ranks(2)
def test_a_wait_that_times_out_leaves_the_call_pending() -> None:
    tensor = torch.ones(1)
    if dist.get_rank() == 0:
        work, message = dist.all_reduce(tensor, async_op=True), ""
        while "is late" not in message:
            with fails("wait for all_reduce of 1 x float32 timed out after 300 ms") as raised:
                work.wait(SHORTLY)
            message = str(raised.value)
        assert "rank 1 (" in message and not work.is_completed()
    meet("timed out")
    work.wait() if dist.get_rank() == 0 else dist.all_reduce(tensor)
    assert tensor.item() == 2


@pytest.mark.parametrize(
    ("usual", "odd"),
    [
        (torch.empty(4), torch.empty(5)),
        (torch.empty(4), torch.empty(4, dtype=torch.int32)),
        (torch.empty(4), torch.empty(LONG)),
        (torch.empty(1 << 21), torch.empty(3 << 20)),
        (torch.empty(1 << 21), torch.empty(3 << 20, 2)[:, 0]),
    ],
)
@on_ranks(3)
def test_a_mismatch_names_the_odd_rank(usual: torch.Tensor, odd: torch.Tensor) -> None:
    with fails(r"all_reduce of .* failed \(mismatch\): ranks disagree: rank 1 "):
        dist.all_reduce(odd if dist.get_rank() == 1 else usual)
    meet("failed")


@pytest.mark.parametrize(("sent", "expected"), [(1 << 21, 1 << 20), (1 << 20, 1 << 21), (2, 3)])
@on_ranks(2)
def test_a_message_of_another_size_is_a_mismatch(sent: int, expected: int) -> None:
    if dist.get_rank() == 0:
        dist.isend(torch.empty(sent), 1)
    else:
        with fails(r"recv of .* failed \(mismatch\)"):
            dist.recv(torch.empty(expected), 0)
    meet("failed")


@pytest.mark.parametrize("wait", ["call", "work", "future"])
@on_ranks(2)
def test_ctrl_c_ends_a_wait_and_tells_the_others(wait: str) -> None:
    if dist.get_rank() == 0:
        tensor = torch.ones(1)
        handle = None if wait == "call" else dist.all_reduce(tensor, async_op=True)
        handle = handle.get_future() if wait == "future" else handle
        options = dist.AllreduceOptions()
        options.asyncOp = False
        with pytest.raises(KeyboardInterrupt), once_the_gil_is_free(press_ctrl_c):
            try:
                handle.wait() if handle else dist.group.WORLD.allreduce([tensor], options)
            finally:
                # Python raises KeyboardInterrupt here if the wait ended with another error.
                os.getpid()
    else:
        with fails(r"recv .* \(aborted\): rank 0 aborted"):
            dist.recv(torch.ones(1), 0)
    meet("failed")


@on_ranks(2)
def test_another_thread_can_abort() -> None:
    work = dist.irecv(torch.ones(1), 1 - dist.get_rank())
    meet("waiting")
    action = dist.group.WORLD.abort if dist.get_rank() == 1 else lambda: None
    with once_the_gil_is_free(action), fails("rank 1 aborted"):
        work.wait()
    meet("failed")


@on_ranks(2)
def test_wrong_arguments_leave_the_group_usable() -> None:
    ones, world = torch.ones, dist.group.WORLD
    peer = 1 - dist.get_rank()
    freed = ones(4)
    freed.untyped_storage().resize_(0)
    shrunk = ones(4, 4).t()
    shrunk.untyped_storage().resize_(60)
    refused: dict[str, Callable[[], object]] = {
        "cannot use ReduceOp.BAND with the dtype Float": lambda: dist.all_reduce(
            ones(1), dist.ReduceOp.BAND
        ),
        "the root is 2": lambda: world.broadcast(ones(1), 2),
        "the peer is -1": lambda: world.send([ones(1)], -1, 0),
        "the tag is -1": lambda: dist.send(ones(1), peer, tag=-1),
        "the number of outputs is 1, but must be 2": lambda: dist.all_gather([ones(1)], ones(1)),
        "4 bytes in the input, but 8": lambda: dist.all_gather_into_tensor(ones(4), ones(1)),
        "one dtype": lambda: dist.all_gather_into_tensor(ones(2).long(), ones(1)),
        "shared equally": lambda: dist.all_to_all_single(ones(3), ones(3)),
        "do not divide": lambda: dist.all_to_all_single(ones(2), ones(2), [3, -1], [1, 1]),
        r"expand\(\)": lambda: dist.all_reduce(ones(1).expand(3)),
        "needs 16 bytes of its storage, which has 0": lambda: dist.all_reduce(freed),
        "needs 64 bytes of its storage, which has 60": lambda: dist.all_reduce(shrunk),
        "sparse tensors can only": lambda: dist.all_reduce(ones(1).to_sparse(), dist.ReduceOp.MAX),
    }
    for message, call in refused.items():
        with pytest.raises(RuntimeError, match=message):
            call()
    tensor = ones(1)
    dist.all_reduce(tensor)
    assert tensor.item() == 2


@pytest.mark.parametrize("use", ["call", "wait", "future", "abort"])
@on_ranks(1)
def test_a_forked_child_is_refused_and_does_no_harm(use: str) -> None:
    world, tensor = dist.group.WORLD, torch.zeros(1)
    work = world.recv([tensor], 0, 0)
    uses = {
        "call": lambda: dist.all_reduce(torch.ones(1)),
        "wait": lambda: work.wait(SHORTLY),
        "future": work.get_future,
        "abort": world.abort,
    }

    def child(_rank: int, _store: object) -> None:
        with pytest.raises(RuntimeError, match="forked child"):
            uses[use]()
        dist.destroy_process_group()

    assert fork_ranks(1, child) == [0]
    world.send([torch.ones(1)], 0, 0).wait()
    assert work.wait() and tensor.item() == 1


def test_ranks_that_do_not_join_are_named_and_a_second_try_works() -> None:
    def body(rank: int, store: object) -> None:
        if rank == 0:
            with fails("ranks 1, 2 did not join within 0.1 s"):
                join(store, rank, 3, limit=0.1)
            # It stands for a rank 0 that was killed while the ranks were joining.
            dist.PrefixStore("default_pg/0//cpu/", store).add("ccl/session", 5)
            store.set("gave up", "")
        store.wait(["gave up"])
        dist.distributed_c10d._world.group_count = 0
        join(store, rank, 3)
        dist.barrier()

    assert fork_ranks(3, body) == [0, 0, 0]


def test_a_wrong_setting_on_one_rank_is_reported_on_all() -> None:
    def body(rank: int, store: object) -> None:
        os.environ["CCL_ALGO"] = ["auto", "rng"][rank]
        with fails(["rank 1 could not join: .*", ""][rank] + 'CCL_ALGO .*is "rng"'):
            join(store, rank, 2)

    assert fork_ranks(2, body) == [0, 0]


def test_ctrl_c_ends_joining() -> None:
    def body(rank: int, store: object) -> None:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.2, press_ctrl_c).start()
            join(store, rank, 2)

    assert fork_ranks(1, body) == [0]


def test_a_send_is_delivered_though_the_program_ends_without_waiting() -> None:
    def body(rank: int, store: object) -> None:
        atexit._clear()
        join(store, rank, 2)
        if rank == 0:
            dist.irecv(torch.ones(1), 1)
            dist.isend(torch.ones(LONG, 2)[:, 0], 1)
            store.set("ending", "")
            atexit._run_exitfuncs()
        else:
            store.wait(["ending"])
            tensor = torch.zeros(LONG)
            dist.recv(tensor, 0)
            assert tensor.all()

    assert fork_ranks(2, body) == [0, 0]


def test_sys_exit_waits_for_pending_calls_only_with_status_0(tmp_path: Path) -> None:
    """The ranks are forked by hand, since multiprocessing does not let Python shut down."""
    program = f"""if True:
        import os, sys, time, torch, torch.distributed as dist

        def join(name, rank):
            store = dist.FileStore(f"{tmp_path}/{{name}}", -1)
            dist.init_process_group("ccl", store=store, rank=rank, world_size=2)
            return store

        class Witness:
            def __init__(self, path):
                self.leave_mark = lambda make=os.mkdir: make(path)

            def __del__(self):
                self.leave_mark()

        for case, status in (("idle", 3), ("pending", 4), ("late", 0), ("lost", 0)):
            gone = f"{tmp_path}/{{case}} shut down"
            if (child := os.fork()) == 0:
                store = join(case, 0)
                witness = Witness(gone)
                if case != "idle":
                    work = dist.all_reduce(torch.ones({LONG}, 2)[:, 0], async_op=True)
                store.set("ending", "")
                sys.exit(status)
            store = join(case, 1)
            store.wait(["ending"])
            while case != "lost" and not os.path.exists(gone):
                time.sleep(0.01)
            if status != 0:
                assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == status
            tensor = torch.ones({LONG})
            try:
                dist.group.WORLD.abort() if case == "lost" else dist.all_reduce(tensor)
                print(case, tensor.min().item(), flush=True)
            except dist.DistBackendError as error:
                print(case, error, flush=True)
            if status == 0:
                assert os.waitpid(child, 0)[1] == 0
            dist.destroy_process_group()
    """
    finished = run([sys.executable, "-c", program], LIMIT_S, {"OMP_NUM_THREADS": "1"})
    assert finished.status == 0, finished.describe()
    for expected in (
        r"idle .*\(peer_lost\).*rank 0",
        r"pending .*\(aborted\).*rank 0",
        r"late 2\.0",
        r"never waited for failed \(aborted\).*rank 1",
    ):
        assert re.search(expected, finished.output), finished.describe()


def test_a_program_may_end_while_a_daemon_thread_and_a_callback_wait() -> None:
    program = """if True:
        import ccl_torch  # It is not needed, but must do no harm before PyTorch's own import.
        import threading, torch, torch.distributed as dist
        dist.init_process_group("ccl", store=dist.HashStore(), rank=0, world_size=1)
        for group in (dist.group.WORLD, dist.new_group()):
            group.recv([torch.ones(1)], 0, 1).get_future().then(lambda future: None)
        threading.Thread(target=group.recv([torch.ones(1)], 0, 2).wait, daemon=True).start()
    """
    finished = run([sys.executable, "-c", program], LIMIT_S)
    assert (finished.status, finished.output) == (0, "")


def test_another_pytorch_is_refused_only_when_the_back_end_is_used() -> None:
    def body(rank: int, store: object) -> None:
        assert "ccl_torch._native" not in sys.modules
        torch.__version__ = "2.99.0+cpu"
        join(store, rank, 1, "gloo")
        with pytest.raises(ImportError, match=r"built for PyTorch .* not 2\.99\.0.*pip install"):
            dist.new_group(backend="ccl")

    assert fork_ranks(1, body) == [0]


def test_the_build_finds_pytorch_behind_pips_isolation_or_says_what_to_run(tmp_path: Path) -> None:
    hidden = "import sys; sys.path = [path for path in sys.path if 'site-packages' not in path]"
    (tmp_path / "sitecustomize.py").write_text(hidden)
    script = "bindings/torch/find_torch.py"
    found = run([sys.executable, script], LIMIT_S, {"PYTHONPATH": str(tmp_path)})
    assert found.output.startswith(torch.__version__), found.describe()
    missing = run([sys.executable, "-S", script], LIMIT_S, {"PYTHONPATH": ""})
    assert missing.status == 1 and "pip install --no-build-isolation" in missing.output


@pytest.mark.skipif(not built("tools/ccl-status"), reason="no CLI11, or no nlohmann-json")
@on_ranks(3)
def test_ccl_status_follows_waits_across_groups() -> None:
    pair = dist.new_group([1, 2])
    if dist.get_rank() == 2:

        def culprits() -> dict[int, int | None]:
            output = run([BUILD / "tools/ccl-status", "--json", str(os.getpid())], 60).output
            return {job["size"]: job["culprit"] for job in json.loads(output)["jobs"]}

        assert eventually(lambda: culprits() == {3: 2, 2: 1}), culprits()
    if dist.get_rank() > 0:
        dist.barrier(pair)
    if dist.get_rank() < 2:
        (dist.recv if dist.get_rank() == 0 else dist.send)(torch.ones(1), 1 - dist.get_rank())
