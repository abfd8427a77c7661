"""Warnings, low resource limits, and paths that are pipes."""

import os
import re
import resource
import tempfile
from pathlib import Path

from tests.faults.job import FaultCase, Job, eventually

WORK = "sum:1 sum:100003 all_to_all:3"


def shell(words: str) -> list[str]:
    """In `words`, "$@" is the rank."""
    return ["bash", "-c", words, "bash"]


def ulimit(flags: str) -> list[str]:
    return shell(f'ulimit {flags}; exec "$@"')


class FolderCase(FaultCase):
    def setUp(self) -> None:
        scratch = tempfile.TemporaryDirectory()
        self.addCleanup(scratch.cleanup)
        self.folder = Path(scratch.name)


class Warnings(FolderCase):
    def errors_of_rank_0(self, steps: str, **env: str) -> str:
        job = Job(self, 2, **env)
        job.start_rank(0, steps, shell(f'exec "$@" 2>{self.folder}/errors'))
        job.start_rank(1, steps)
        job.succeed()
        self.assertNotIn("WARN", job[0].output())
        return (self.folder / "errors").read_text()

    def test_a_healthy_job_prints_nothing(self) -> None:
        job = Job(self, 3).start(f"{WORK} split")
        job.succeed()
        self.assertEqual(job.output(), "rank 0: done\nrank 1: done\nrank 2: done\n")

    def test_a_misspelt_setting_is_on_standard_error_once(self) -> None:
        for level, count in (("", 1), ("VERSION", 1), ("NONE", 0)):
            errors = self.errors_of_rank_0("churn:2", CCL_TIMOUT="5", CCL_DEBUG=level)
            self.assertEqual(errors.count("did you mean CCL_TIMEOUT?"), count, errors)

    def test_a_rank_that_is_late_for_a_call_is_on_standard_error_once(self) -> None:
        errors = self.folder / "errors"
        job = Job(self, 2, CCL_TIMEOUT="6")
        job.start_rank(0, "barrier sum:5", shell(f'exec "$@" 2>{errors}'))
        job.start_rank(1, "barrier pause sum:5")
        eventually(lambda: errors.exists() and errors.read_text())
        job.resume()
        job.succeed()
        self.assertRegex(errors.read_text(), r"\A[^\n]* WARN [^\n]*rank 1[^\n]*\n\Z")

    def test_a_rank_that_is_late_to_join_is_named_once(self) -> None:
        jobs = [Job(self, 2, CCL_TIMEOUT="4") for _ in range(2)]
        for early, job in enumerate(jobs):
            job.start_rank(early, "sum:5")
        for early, job in enumerate(jobs):
            eventually(job.output)
            job.start_rank(1 - early, "sum:5")
        for early, job in enumerate(jobs):
            job.succeed()
            self.assertEqual(len(re.findall(f"WARN rank {1 - early} .*did not", job.output())), 1)

    def test_a_warning_that_nobody_reads_ends_no_process(self) -> None:
        job = Job(self, 1, CCL_TIMOUT="5")
        job.start_rank(0, "sum:5", shell('exec 2> >(true); wait $!; exec "$@"'))
        job.succeed()


class Limits(FolderCase):
    def test_a_low_file_size_limit_leads_to_tcp_with_one_warning(self) -> None:
        job = Job(self, 3)
        for rank in range(3):
            job.start_rank(rank, f"{WORK} split", ulimit("-f 64") if rank == 1 else ())
        job.succeed()
        warnings = re.findall("WARN.*", job[1].output())
        self.assertEqual(len(warnings), 1, warnings)
        self.assertRegex(warnings[0], "slower than shared memory.*ulimit -f is 64 KiB")

    def test_files_at_the_size_limit_raise_no_signal(self) -> None:
        log = self.folder / "log"
        job = Job(self, 1, CCL_DEBUG="TRACE", CCL_DEBUG_FILE=str(log))
        job.start_rank(0, "sum:5 " * 50, ulimit("-f 1"))
        job.succeed()
        self.assertEqual(log.stat().st_size, 1024)

        job = Job(self, 1, CCL_TOPO_DUMP_FILE=str(self.folder / "dump"))
        job.start_rank(0, "sum:5", shell('(ulimit -f 0; exec "$@") 2>&1 | cat'))
        job.hear([0], ".*cannot write .*ulimit -f is 0")

    def test_a_rank_without_descriptors_for_a_link_is_named(self) -> None:
        for stack in ("shm", "tcp"):
            for poor in (0, 2):
                job = Job(self, 3, stack).start("ready pause all_to_all:3").ready()
                pid = job[poor].process.pid
                free = min(set(range(999)) - set(map(int, os.listdir(f"/proc/{pid}/fd"))))
                resource.prlimit(pid, resource.RLIMIT_NOFILE, (free, free))
                job.resume()
                job.hear(range(3), f"system by {poor}: .*rank {poor}.*ulimit -n is {free}")

    def test_more_splits_live_than_there_are_descriptors(self) -> None:
        job = Job(self, 4, CCL_DEBUG="WARN", CCL_DEBUG_FILE=str(self.folder / "log"))
        for rank in range(4):
            job.start_rank(rank, "splits:140 use_splits:1001", ulimit("-n 128"))
        job.succeed()

    def join_under(self, poor: int, flag: str, limit: int) -> bool:
        """Whether it works. If not, the rank names its limit, and the other names the rank."""
        job = Job(self, 2)
        job.start_rank(1 - poor, "sum:1")
        # A rank that cannot join waits only a moment for those whom it would tell.
        files = f"/proc/{job[1 - poor].process.pid}/fd"
        eventually(lambda: len(os.listdir(files)) >= 10)
        job.start_rank(poor, "sum:1", ulimit(f"{flag} {limit}"))
        job.end()
        if job.said(poor, "done"):
            return True
        job.hear([poor], f"system by {poor}: .*rank {poor}.*ulimit {flag[-2:]} is {limit}")
        job.hear([1 - poor], f"(system|peer_lost) by {poor}:")
        return False

    def test_a_rank_without_descriptors_to_join_is_named(self) -> None:
        for poor in range(2):
            enough = next(n for n in range(10, 40, 2) if self.join_under(poor, "-n", n))
            self.assertGreater(enough, 10)

    def test_a_rank_without_address_space_for_a_thread_is_named(self) -> None:
        for poor in range(2):
            # A thread's stack is as large as the limit on the first one's.
            self.assertFalse(self.join_under(poor, "-s 2000000 -v", 1000000))


class Pipes(FolderCase):
    def test_the_timeout_holds_for_a_pipe_without_another_end(self) -> None:
        pipe = self.folder / "pipe"
        os.mkfifo(pipe)
        for name in ("CCL_CONF_FILE", "CCL_TOPO_FILE", "CCL_TOPO_DUMP_FILE", "CCL_DEBUG_FILE"):
            job = Job(self, 1, CCL_TIMEOUT="0.1", CCL_DEBUG="WARN", **{name: str(pipe)})
            job.start("sum:5").hear([0], f".*{pipe}.*within the timeout")
        job = Job(self, 1, CCL_TIMEOUT="0.1", NCCL_CONF_FILE=str(pipe)).start("sum:5")
        job.succeed()
        self.assertRegex(job.output(), f"WARN .*{pipe}.*within the timeout")

    def test_a_pipe_is_read_whenever_its_writer_comes(self) -> None:
        pipe = self.folder / "pipe"
        os.mkfifo(pipe)
        line = "echo CCL_LOCAL_RANK=5"
        for words in (
            f'exec 7< <({line}); wait $!; CCL_CONF_FILE=/dev/fd/7 exec "$@"',
            f'exec env CCL_CONF_FILE=<(sleep 0.2; {line}) "$@"',
            f'(sleep 0.2; {line} >{pipe}) & CCL_CONF_FILE={pipe} exec "$@"',
        ):
            job = Job(self, 1)
            job.start_rank(0, "place", shell(words))
            job.hear([0], "one of 1, local rank 5")
