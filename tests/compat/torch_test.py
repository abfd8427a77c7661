"""PyTorch's nccl back end, with the library preloaded."""

import importlib.util
import sys
import tempfile
import unittest
from concurrent.futures import ThreadPoolExecutor

from scripts.process import Finished, run
from scripts.toolchain import built, has_gpu

LIBRARY = built("compat/libnccl.so.2")


def run_ranks(size: int, script: str, scenario: str, **extra: str) -> list[Finished]:
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(size) as pool:
        command = [sys.executable, script, scenario, f"file://{scratch}/store"]
        env = {"WORLD_SIZE": str(size), "LD_PRELOAD": str(LIBRARY), "CCL_DEBUG": "VERSION"}
        # PyTorch would otherwise wait a minute for its own dump before it raises an error.
        env["TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"] = "100"
        env |= extra
        return list(pool.map(lambda r: run(command, 150, {**env, "RANK": str(r)}), range(size)))


@unittest.skipUnless(LIBRARY and has_gpu(), "no GPU")
@unittest.skipUnless(importlib.util.find_spec("torch"), "no PyTorch")
class Torch(unittest.TestCase):
    def succeeds(
        self, script: str, scenario: str, sizes: tuple[int, ...] = (2, 4), **env: str
    ) -> str:
        """Returns all that the ranks printed."""
        output = ""
        for size in sizes:
            ranks = run_ranks(size, script, scenario, **env)
            output += "".join(f"rank {r}: {rank.describe()}\n" for r, rank in enumerate(ranks))
            self.assertEqual([rank.status for rank in ranks], size * [0], output)
            self.assertRegex(ranks[0].output, "VERSION.*ccl")
        return output

    def test_collectives(self) -> None:
        self.succeeds("tests/compat/torch_rank.py", "collectives")

    def test_distributed_data_parallel_trains_as_one_process_does(self) -> None:
        self.succeeds("bench/torch/train.py", "ddp")

    def test_fully_shard_trains_as_one_process_does(self) -> None:
        self.succeeds("bench/torch/train.py", "fully_shard")

    def test_a_pipeline_has_the_gradients_of_one_process(self) -> None:
        self.succeeds("tests/compat/torch_pipeline.py", "5", (3,))

    def test_a_pipeline_through_the_proxy(self) -> None:
        self.succeeds("tests/compat/torch_pipeline.py", "5", (3,), CCL_P2P_DISABLE="1")

    def test_idle_groups_are_aborted_and_destroyed_in_any_order(self) -> None:
        output = self.succeeds("tests/compat/torch_teardown.py", "idle", (3,))
        self.assertNotRegex(output, "ccl: |ccl WARN (aborted|peer_lost)")

    def test_groups_end_beside_one_that_is_stuck(self) -> None:
        # As PyTorch's manual asks of those who abort a group that has work.
        env = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0"}
        output = self.succeeds("tests/compat/torch_teardown.py", "stuck", (3,), **env)
        self.assertIn("rank 0 aborted", output)

    def test_a_killed_rank_is_named_and_nothing_runs_on_a_partial_sum(self) -> None:
        for size in (2, 4):
            for rank in run_ranks(size, "tests/compat/torch_rank.py", "last_rank_dies")[:-1]:
                self.assertNotIn(rank.status, (0, None), rank.describe())
                self.assertRegex(rank.output, f"ccl: .*rank {size - 1}\\b")
                self.assertIn("step 3 gave", rank.output)
                self.assertNotIn("step 5 gave", rank.output)
