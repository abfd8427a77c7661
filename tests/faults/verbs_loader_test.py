"""The workers load libibverbs at run time, as libnccl.so.2 does."""

import tempfile
import unittest
from pathlib import Path

from scripts.toolchain import has_verbs
from tests.faults.job import FaultCase, Job


@unittest.skipUnless(has_verbs(), "no rdma-core")
class VerbsLoader(FaultCase):
    def test_without_libibverbs_ranks_use_tcp_and_say_why(self) -> None:
        folder = self.enterContext(tempfile.TemporaryDirectory())
        # The loader takes the first file of a name, and fails on an empty one.
        Path(folder, "libibverbs.so.1").touch()
        job = Job(self, 2, "rdma", LD_LIBRARY_PATH=folder)
        for rank in range(2):
            job.start_rank(rank, "sum:1001 describe", CCL_HOSTID=f"host{rank}")
        job.succeed()
        job.hear([0], "to rank 1 .*: Tcp.*libibverbs.so.1 is missing")
