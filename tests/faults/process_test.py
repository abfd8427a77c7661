"""Forks, exits, signals, containers and limits."""

import os
import subprocess
import time
from pathlib import Path

from tests.faults.job import FaultCase, Job, free_address

WORK = "sum:1 sum:100003 others:3"


def cpu_seconds(pid: int) -> float:
    tasks = Path(f"/proc/{pid}/task").iterdir()
    return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e9


class Processes(FaultCase):
    def test_a_forked_child_does_not_hide_its_parents_death(self) -> None:
        for stack in ("shm", "tcp"):
            job = Job(self, 3, stack).start(f"{WORK} fork_loader@1 {WORK} ready watch").ready()
            job.hear([1], "the child has 0 sockets and 0 shared mappings")
            job[1].kill()
            job.hear([0, 2], "peer_lost by 1")
            job.end()

    def test_a_death_is_noticed_while_the_sockets_are_still_open(self) -> None:
        job = Job(self, 3, "shm").start("sum:1 clone_loader@1 ready watch").ready()
        job[1].kill()
        job.hear([0, 2], "peer_lost by 1")
        job.end()

    def test_a_forked_child_cannot_harm_its_parent(self) -> None:
        job = Job(self, 3, "host").start(f"{WORK} fork_and_call run_child {WORK} healthy")
        job.succeed()
        job.hear(range(3), "invalid_argument .* forked from")
        self.assertNotRegex(job.output(), "socket:|anon_inode|memfd")

    def test_a_rank_that_exits_when_it_is_done_harms_no_one(self) -> None:
        for stack in ("shm", "tcp"):
            steps = "sum:20011 exit@0 sleep:600 healthy send_to:2@1 recv_from:1@2 exit"
            Job(self, 3, stack).start(steps).succeed()

    def test_a_rank_that_exits_too_early_is_named(self) -> None:
        job = Job(self, 3, "shm").start("barrier exit@1 barrier")
        job.hear([0, 2], "peer_lost by 1")
        job.end()

    def test_signals_change_nothing(self) -> None:
        for stack in ("shm", "tcp"):
            steps = f"{WORK} sleep:300@1 {WORK} split barrier abort@0 watch rescue shrink {WORK}"
            Job(self, 3, stack, RANK_WORKER_SIGNALS="1").start(steps).succeed()

    def test_time_in_which_a_job_is_suspended_counts_toward_no_timeout(self) -> None:
        calling, shrinking, threads = (
            Job(self, 3, stack, CCL_TIMEOUT="3").start(steps).ready()
            for stack, steps in [
                ("shm", "barrier ready pause@2 sum:1"),
                ("tcp", "abort watch rescue ready pause@2 shrink"),
                ("in_process", "barrier ready pause@2 sum:1"),
            ]
        )
        joining = Job(self, 3, "host", CCL_TIMEOUT="3")
        for rank in (0, 1):
            joining.start_rank(rank, "sum:1")
        jobs = [calling, shrinking, threads, joining]
        children = [child for job in jobs for child in job.children.values()]
        time.sleep(0.3)
        for child in children:
            child.stop()
        time.sleep(4)
        for child in children:
            child.wake()
        time.sleep(0.2)
        joining.start_rank(2, "sum:1")
        for job in jobs:
            job.resume()
        for job in jobs:
            job.succeed()
        shrinking.hear(range(3), "shrunk to 0 1 2[.]")

    def test_idle_and_waiting_ranks_use_under_two_percent_of_a_core(self) -> None:
        jobs = [
            Job(self, 3, stack).start("sum:1 ready pause@1 sum:1001").ready()
            for stack in ("shm", "tcp")
        ]
        pids = [job[rank].process.pid for job in jobs for rank in range(3)]
        if not Path(f"/proc/{pids[0]}/schedstat").exists():
            self.skipTest("this kernel does not tell a thread's time")
        before = list(map(cpu_seconds, pids))
        time.sleep(3)
        # This is processor time, which a busy machine does not raise.
        self.assertLess(
            max(cpu_seconds(pid) - start for pid, start in zip(pids, before, strict=True)), 0.06
        )
        for job in jobs:
            job.resume()
            job.succeed()

    def test_a_thousand_communicators_leave_nothing_behind(self) -> None:
        files = set(os.listdir("/dev/shm"))
        # Each round makes two.
        Job(self, 2, "host").start("churn:500").succeed()
        self.assertEqual(
            {name for name in set(os.listdir("/dev/shm")) - files if "ccl" in name}, set()
        )

    def test_256_ranks_under_a_limit_of_1024_descriptors(self) -> None:
        job = Job(self, 256, "host", RANK_WORKER_DESCRIPTORS="1024")
        job.start("sum:1 sum:1001 gather_to:0 barrier ready pause@7 barrier").ready()
        job[7].kill()
        job.hear(job.others(7), "peer_lost by 7")
        job.end()

    def test_a_wrong_secret_gets_no_one_in(self) -> None:
        job = Job(self, 2, "host", CCL_COMM_ID=free_address())
        job.start_rank(0, WORK)
        stranger = Job(self, 2, "host", CCL_COMM_ID=job.env["CCL_COMM_ID"])
        stranger.start_rank(1, WORK)
        stranger.hear([1], "mismatch .* CCL_SECRET differs")
        job.start_rank(1, WORK)
        job.succeed()


class Containers(FaultCase):
    def unshare(self, flags: str, script: str = "true") -> list[str]:
        prefix = [
            "unshare",
            "--user",
            "--map-root-user",
            *flags.split(),
            "sh",
            "-c",
            f'{script} && exec "$@"',
            "sh",
        ]
        probe = subprocess.run([*prefix, "true"], capture_output=True, text=True, check=False)
        if probe.returncode != 0:
            self.skipTest(f"no namespaces: {probe.stderr.strip()}")
        return prefix

    def test_own_pid_and_ipc_namespaces_share_memory(self) -> None:
        job = Job(self, 3, "host")
        for rank in range(3):
            job.start_rank(
                rank, f"describe {WORK}", self.unshare("--ipc --pid --kill-child --mount-proc")
            )
        job.succeed()
        job.hear([0], r"to rank 1 \(process 1 on .*: Shm")

    def test_no_room_in_dev_shm_and_no_process_vm_readv(self) -> None:
        job = Job(self, 2, "shm", RANK_WORKER_SECCOMP="1")
        for rank, options in enumerate(["ro", "size=4k"]):
            job.start_rank(
                rank, WORK, self.unshare("--mount", f"mount -t tmpfs -o {options} none /dev/shm")
            )
        job.succeed()
