"""Nested launchers, jobs that run at once, and ranks of other runs and users."""

import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from tests.faults.job import Child, FaultCase, Job, eventually, free_address
from tests.faults.network import Host, Lab

INHERITED = {"RANK": "0", "WORLD_SIZE": "1"}
# A step of one task, as under `srun -n 1`.
STEP = {
    "SLURM_JOB_ID": "7",
    "SLURM_STEP_ID": "0",
    "SLURM_PROCID": "0",
    "SLURM_LOCALID": "0",
    "SLURM_STEP_NUM_TASKS": "1",
    "SLURM_STEP_NUM_NODES": "1",
}
# What each launcher sets for rank $r of 3.
VARIABLES = {
    "settings": "CCL_RANK=$r CCL_SIZE=3",
    "bare": "RANK=$r WORLD_SIZE=3",
    "torchrun": "RANK=$r WORLD_SIZE=3 LOCAL_WORLD_SIZE=3 TORCHELASTIC_RUN_ID=run$$",
    "srun": "SLURM_JOB_ID=$$ SLURM_STEP_ID=1 SLURM_PROCID=$r SLURM_LOCALID=$r "
    "SLURM_STEP_NUM_TASKS=3 SLURM_STEP_NUM_NODES=1",
}
MPIRUN_FLAGS = {
    "mpirun.openmpi": "--oversubscribe --allow-run-as-root --bind-to none "
    "--mca oob_tcp_if_include lo",
    "mpirun.mpich": "-launcher fork -hosts 127.0.0.1 -localhost 127.0.0.1",
}


class LaunchCase(FaultCase):
    """No process here has a CCL_SECRET unless its test is about that."""

    def worker(self, steps: str = "sum:5 place") -> list[str]:
        return [str(self.build / "tests/rank_worker"), "host", "launched", *steps.split()]

    def start(self, command: Sequence[str], **env: str) -> Child:
        child = Child(command, {"CCL_TIMEOUT": "30", **env})
        self.addCleanup(child.close)
        return child

    def script(self, words: str, steps: str = "sum:5 place") -> list[str]:
        """In `words`, "$@" is the worker."""
        return ["bash", "-c", words, "bash", *self.worker(steps)]

    def mpirun(self, ranks: int, name: str = "mpirun.openmpi") -> list[str]:
        if shutil.which(name) is None:
            self.skipTest(f"no {name}")
        return [name, *MPIRUN_FLAGS[name].split(), "-np", str(ranks)]

    def output_of(self, child: Child) -> str:
        self.assertTrue(eventually(child.has_ended), child.output())
        return child.output()

    def check_ranks(self, child: Child, size: int, count: int | None = None) -> None:
        output = self.output_of(child)
        self.assertEqual(output.count(f": one of {size},"), count or size, output)

    def folder(self) -> Path:
        scratch = tempfile.TemporaryDirectory()
        self.addCleanup(scratch.cleanup)
        return Path(scratch.name)


class Nesting(LaunchCase):
    def test_mpirun_counts_whatever_it_inherits(self) -> None:
        torchrun = {**INHERITED, "TORCHELASTIC_RUN_ID": "old"}
        for name in MPIRUN_FLAGS:
            for outer in (INHERITED, torchrun, {"CCL_RANK": "0", "CCL_SIZE": "1"}, STEP):
                self.check_ranks(self.start([*self.mpirun(3, name), *self.worker()], **outer), 3)

    def test_the_inner_of_two_mpiruns_counts(self) -> None:
        command = [*self.mpirun(1), *self.mpirun(3, "mpirun.mpich"), *self.worker()]
        self.check_ranks(self.start(command), 3)

    def test_each_launcher_counts_under_the_others(self) -> None:
        for name, variables in VARIABLES.items():
            script = self.script(f'for r in 0 1 2; do {variables} "$@" & done; wait')
            with self.subTest(name):
                self.check_ranks(self.start(script, **INHERITED), 3)
                self.check_ranks(self.start(script, **STEP), 3)
                # Three jobs, in each of which one rank has the same number as under mpirun.
                self.check_ranks(self.start([*self.mpirun(3), *script]), 3, count=9)

    def test_a_wrapper_may_rename_the_launchers_rank(self) -> None:
        for ending in ('exec "$@"', '"$@"; true', '"$@" | cat'):
            script = self.script(f"export RANK=$OMPI_COMM_WORLD_RANK WORLD_SIZE=3; {ending}")
            self.check_ranks(self.start([*self.mpirun(3), *script]), 3)

    def test_launchers_that_cannot_be_told_apart_are_both_named(self) -> None:
        step = {**STEP, "SLURM_STEP_NUM_TASKS": "3"}
        self.assertIn(
            "RANK and WORLD_SIZE say rank 0 of 1, but SLURM_PROCID and SLURM_STEP_NUM_TASKS say "
            "rank 0 of 3",
            self.output_of(self.start(self.worker(), **INHERITED, **step)),
        )
        file = self.folder() / "settings"
        file.write_text("CCL_RANK=0\nCCL_SIZE=1\n")
        self.assertRegex(
            self.output_of(self.start(self.worker(), CCL_CONF_FILE=str(file), **step)),
            "invalid_argument .* CCL_RANK .* SLURM_PROCID",
        )

    def test_slurms_daemon_tells_its_step_from_the_torchrun_above(self) -> None:
        daemon = self.folder() / "slurmstepd"
        daemon.symlink_to(shutil.which("bash") or "")
        outer = "RANK=0 WORLD_SIZE=1 TORCHELASTIC_RUN_ID=old"
        script = self.script(f'for r in 0 1 2; do {outer} {VARIABLES["srun"]} "$@" & done; wait')
        self.check_ranks(self.start([str(daemon), *script[1:]]), 3)


class StoppedLauncher(LaunchCase):
    def test_the_timeout_holds_while_mpirun_does_not_answer(self) -> None:
        # The sizes say that another rank is on another host, so the ranks meet through mpirun.
        folder = self.folder()
        output = folder / "output"
        script = self.script(f'kill -STOP $PPID; OMPI_COMM_WORLD_SIZE=2 "$@" >{output} 2>&1')
        self.start([*self.mpirun(1), *script], CCL_TIMEOUT="1", TMPDIR=str(folder))
        eventually(lambda: output.exists() and output.read_text())
        self.assertIn("mpirun has not answered PMIx_Init within 1 s", output.read_text())


class Neighbours(LaunchCase):
    def test_the_jobs_of_two_scripts_never_mix(self) -> None:
        master = "MASTER_ADDR=127.0.0.1 MASTER_PORT=29500"
        for variables in ("CCL_RANK=$r CCL_SIZE=2", "RANK=$r WORLD_SIZE=2"):
            for extra in ("", master):
                # Each starts its second rank only when its input ends. Their sums differ in length.
                loop = f'do {extra} {variables} "$@" & echo started; cat; done; wait'
                jobs = [
                    self.start(self.script(f"for r in {order}; {loop}", f"sum:{count} place"))
                    for order, count in (("0 1", 5), ("1 0", 7))
                ]
                self.assertTrue(eventually(lambda: all(job.output() for job in jobs)))  # noqa: B023
                for job in jobs:
                    job.end_input()
                    self.check_ranks(job, 2)

    def test_a_script_may_wrap_each_rank(self) -> None:
        for start in (
            'one() { CCL_RANK=$r "$@"; true; }; one "$@"',
            'timeout 60 env CCL_RANK=$r "$@"',
            '(export CCL_RANK=$r; "$@" | cat; true)',
            'CCL_RANK=$r sh -c \'"$@"; true\' sh "$@"',
        ):
            script = self.script(f"for r in 0 1 2; do {start} & done; wait")
            self.check_ranks(self.start(script, CCL_SIZE="3"), 3)

    def test_a_script_may_become_its_last_rank(self) -> None:
        for pause in ("", "sleep 0.2;"):
            script = self.script(f'CCL_RANK=1 "$@" & {pause} CCL_RANK=0 exec "$@"')
            job = self.start(script, CCL_SIZE="2")
            eventually(lambda: job.output().count("\n") >= 4)  # noqa: B023
            self.check_ranks(job, 2)

    def test_a_script_may_export_each_rank_and_pause(self) -> None:
        script = self.script('for r in 0 1; do export RANK=$r; "$@" & sleep 0.2; done; wait')
        master = {"MASTER_ADDR": "localhost", "MASTER_PORT": "29500"}
        self.check_ranks(self.start(script, WORLD_SIZE="2", **master), 2)

    def test_ranks_may_outlive_their_script(self) -> None:
        late = '(while kill -0 $$; do sleep 0.05; done 2>&-; CCL_RANK=$r exec "$@")'
        script = self.script(f"for r in 0 1; do {late} & done")
        job = self.start(["setsid", *script], CCL_SIZE="2")
        eventually(lambda: job.has_ended() and job.output().count("\n") >= 4)
        self.check_ranks(job, 2)

    def test_ranks_of_different_shells_are_asked_for_an_address(self) -> None:
        def shells(**env: str) -> list[Child]:
            script = self.script('CCL_SIZE=2 CCL_RANK=$R "$@"; true')
            return [self.start(script, R=rank, **env) for rank in "01"]

        for shell in shells(CCL_TIMEOUT="0.3"):
            self.assertRegex(self.output_of(shell), "timeout by .* need a CCL_COMM_ID")
        for shell in shells(CCL_COMM_ID=free_address()):
            self.check_ranks(shell, 2, count=1)

    def test_a_rank_in_the_foreground_of_a_terminal_is_asked_at_once(self) -> None:
        terminal = [sys.executable, "-c", "import pty, sys; pty.spawn(sys.argv[1:])"]
        script = self.script('CCL_SIZE=2 CCL_RANK=0 "$@"; true')
        output = self.output_of(self.start([*terminal, *script]))
        self.assertRegex(output, "invalid_argument .* set CCL_COMM_ID")


class Strangers(LaunchCase):
    def setUp(self) -> None:
        self.home = self.folder()

    def torchrun(self, host: Host, rank: int, **env: str) -> Child:
        """A rank of two, each on a host of its own."""
        variables = {
            "RANK": str(rank),
            "WORLD_SIZE": "2",
            "LOCAL_WORLD_SIZE": "1",
            "MASTER_ADDR": "10.1.0.1",
            "MASTER_PORT": "29500",
            "TORCHELASTIC_RUN_ID": "new",
            "CCL_SOCKET_IFNAME": "eth0",
            "HOME": str(self.home),
        }
        return self.start([*host.enter, *self.worker()], **{**variables, **env})

    def test_another_run_or_key_is_refused_and_the_job_goes_on(self) -> None:
        hosts = Lab(self).cluster(2)
        first = self.torchrun(hosts[0], 0)
        for other in (
            {"TORCHELASTIC_RUN_ID": "old"},
            {"WORLD_SIZE": "3"},
            {"HOME": str(self.folder())},
        ):
            self.assertRegex(
                self.output_of(self.torchrun(hosts[1], 1, **other)),
                "mismatch .* another job.* same run of torchrun.* share no home .* CCL_SECRET",
            )
        for rank in (self.torchrun(hosts[1], 1), first):
            self.check_ranks(rank, 2, count=1)
        self.assertEqual(os.listdir(self.home), [".ccl.key"])
        self.assertEqual(stat.S_IMODE((self.home / ".ccl.key").stat().st_mode), 0o600)

    def test_ranks_that_start_together_make_one_key(self) -> None:
        hosts = Lab(self).cluster(2)
        for rank in [self.torchrun(hosts[index % 2], index, WORLD_SIZE="6") for index in range(6)]:
            self.check_ranks(rank, 6, count=1)

    def test_without_a_usable_key_a_secret_is_asked_for_and_is_enough(self) -> None:
        hosts = Lab(self).cluster(2)
        public, pipe, read_only = self.folder(), self.folder(), self.folder()
        (public / ".ccl.key").write_text("0123456789abcdef")
        (public / ".ccl.key").chmod(0o644)
        os.mkfifo(pipe / ".ccl.key", 0o600)
        hosts[0].run(f"mount -t tmpfs -o ro none {read_only}")
        for home, cause in (
            (self.home / "absent", "No such file"),
            (read_only, "Read-only"),
            (public, "open to other users"),
            (pipe, "not a regular file"),
        ):
            self.assertRegex(
                self.output_of(self.torchrun(hosts[0], 0, HOME=str(home))),
                f"invalid_argument .*{cause}.*set CCL_SECRET",
            )
        env = {"HOME": str(self.home / "absent"), "CCL_SECRET": "shared"}
        for rank in [self.torchrun(host, index, **env) for index, host in enumerate(hosts)]:
            self.check_ranks(rank, 2, count=1)

    def test_another_user_of_the_host_needs_the_secret_to_get_in_at_an_address(self) -> None:
        nobody = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
        # The capability lets that user reach the build folder.
        nobody += ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
        probe = self.start([*nobody, "true"])
        if self.output_of(probe) or os.geteuid() == 65534:
            self.skipTest(f"cannot become another user: {probe.output().strip()}")
        job = Job(self, 2, CCL_COMM_ID=free_address(), CCL_SECRET="")
        job.start_rank(0, "sum:5")
        job.start_rank(1, "sum:5", nobody)
        job.hear([1], "mismatch .* another user")
        job.start_rank(1, "sum:5")
        job.succeed()

        job = Job(self, 2, CCL_COMM_ID=free_address())
        job.start_rank(0, "sum:5")
        job.start_rank(1, "sum:5", nobody)
        job.succeed()
