"""The survivors of a failure go on together."""

import shutil
import time

from tests.faults.job import Child, FaultCase, Job, eventually

WORK = "sum:20011 others:3 split"


def lose_one_of(case: FaultCase, size: int) -> None:
    job = Job(case, size, "host").start("ready watch rescue shrink sum:1").ready()
    job[7].kill()
    job.succeed(7)
    job.hear(job.others(7), f"shrunk to {' '.join(map(str, job.others(7)))}[.]")


class ManyRanks(FaultCase):
    """Sanitized, so many ranks would take half a minute of CPU time."""

    def test_members_gather_the_table_themselves(self) -> None:
        lose_one_of(self, 40)


class Shrink(FaultCase):
    under_sanitizers = True

    def test_after_a_kill(self) -> None:
        for stack, victims, rest in [
            ("shm", [0], "1 2 3 4"),
            ("tcp", [2], "0 1 3 4"),
            ("host", [0, 1, 4], "2 3"),
            ("host", [0, 1, 2, 4], "3"),
        ]:
            job = Job(self, 5, stack).start(f"ready sum_for_ever:1001 rescue shrink {WORK}").ready()
            for victim in victims:
                job[victim].kill()
            job.succeed(*victims)
            job.hear(job.others(*victims), f"shrunk to {rest}[.]")

    def test_with_ranks_that_are_no_neighbours_of_the_leader(self) -> None:
        lose_one_of(self, 16)

    def test_after_an_abort_or_a_mismatch_all_go_on(self) -> None:
        for stack in ("in_process", "tcp"):
            for fault in ("abort@1 watch", "gather_to:0@2 barrier watch"):
                job = Job(self, 4, stack).start(f"{fault} rescue shrink {WORK}")
                job.succeed()
                job.hear(range(4), "shrunk to 0 1 2 3[.]")

    def test_an_excluded_rank_is_neither_waited_for_nor_counted(self) -> None:
        for size, excluded, rest in [(2, 0, "1"), (4, 2, "0 1 3")]:
            steps = f"ready pause@{excluded} abort@1 watch rescue shrink_without:{excluded} {WORK}"
            job = Job(self, size, "shm").start(steps)
            job.succeed(excluded)
            job.hear(job.others(excluded), f"shrunk to {rest}[.]")

    def test_a_rank_that_fails_as_soon_as_it_has_joined(self) -> None:
        for _ in range(10):
            Job(self, 5, "in_process").start("abort@1 watch rescue shrink sum:1").succeed()

    def test_ranks_that_leave_are_not_waited_for(self) -> None:
        for stack in ("in_process", "shm"):
            job = Job(self, 4, stack).start(f"return@0 barrier rescue return@2 shrink {WORK}")
            job.succeed()
            job.hear([1, 3], "shrunk to 1 3[.]")

    def test_again_and_again(self) -> None:
        again = " ".join(f"barrier return@{rank} barrier rescue shrink" for rank in (3, 0, 1))
        job = Job(self, 5, "host").start(f"{again} {WORK}")
        job.succeed()
        job.hear([2, 4], "shrunk to 2 4[.]")

    def test_a_rank_that_dies_while_the_others_wait_for_it_is_left_out(self) -> None:
        # Rank 1 leads, and rank 3 only follows.
        for second, rest in [(1, "2 3 4"), (3, "1 2 4")]:
            job = Job(self, 5, "tcp").start(f"ready watch rescue pause@{second} shrink {WORK}")
            job.ready()[0].kill()
            job.hear(job.others(0), "peer_lost by 0")
            job[second].kill()
            job.succeed(0, second)
            job.hear(job.others(0, second), f"shrunk to {rest}[.]")

    def test_a_stopped_rank_is_left_out_and_told_so(self) -> None:
        jobs = [
            (Job(self, 4, stack, CCL_TIMEOUT="3"), victim)
            for stack, victim in [("shm", 0), ("tcp", 2)]
        ]
        for job, victim in jobs:
            job.start(f"barrier freeze@{victim} barrier watch rescue shrink {WORK}")
        for job, victim in jobs:
            job.succeed(victim)
            job.hear(job.others(victim), f"shrunk to {' '.join(map(str, job.others(victim)))}[.]")
            # The others have ended, so all that it has is what they left in its sockets.
            job[victim].wake()
            job.hear([victim], f"timeout by {victim}: .* went on without rank {victim}")
            job.end()

    def test_a_leader_that_pauses_puts_no_other_rank_at_risk(self) -> None:
        # The others give it up after 3.25 s: rank 2 first, and rank 1, which is next, last.
        steps = "ready watch rescue sleep:1500@1 pause@3 shrink sum:1"
        job = Job(self, 5, "shm", CCL_TIMEOUT="3")
        for rank in range(5):
            job.start_rank(rank, steps, CCL_TIMEOUT="3" if rank == 2 else "60")
        job.ready()[4].kill()
        job.hear([0, 2], "shrinking")
        job[0].stop()
        job.resume()
        time.sleep(4)
        job[0].wake()
        job.hear([1, 2, 3], "shrunk to (0 )?1 2 3[.]")

    def test_a_new_leader_gives_a_rank_that_is_on_its_way_time_to_come(self) -> None:
        # Rank 1 takes over after 3.25 s. It cannot know that rank 3 has been waiting in a call.
        steps = "ready watch rescue pause@3 pause@0 shrink sum:1"
        job = Job(self, 5, "shm", CCL_TIMEOUT="3").start(steps)
        job.ready()[4].kill()
        job[0].stop()
        job.hear([1, 2], "shrinking")
        time.sleep(4)
        job[3].end_input()
        job.hear([1, 2, 3], "shrunk to 1 2 3[.]")

    def test_a_slow_answer_lengthens_the_grace_period_of_the_others(self) -> None:
        # The leader's is 3.2 s, plus twice the time that rank 1 takes.
        job = Job(self, 4, "shm")
        for rank in range(4):
            steps = "ready watch rescue pause@0 shrink sum:1"
            job.start_rank(rank, steps, CCL_TIMEOUT="3" if rank == 0 else "60")
        job.ready()[3].kill()
        job.hear([1, 2], "shrinking")
        job[1].stop()
        job[2].stop()
        job.resume()
        job.hear([0], "shrinking")
        for rank, delay in [(1, 1.5), (2, 2.5)]:
            time.sleep(delay)
            job[rank].wake()
        job.hear([0, 1, 2], "shrunk to 0 1 2[.]")

    def test_different_lists_are_a_mismatch(self) -> None:
        for lists, words in [
            ("shrink@0 shrink_without:3@1 shrink@2 shrink@3", r"rank 1 is in shrink\({3}\), but"),
            ("shrink_without:3@0 shrink@1 shrink@2 shrink@3", r"rank 0 is in shrink\({3}\), but"),
            ("shrink@0 shrink_without:0@1 shrink@2 shrink@3", r"rank 1 is in shrink\({0}\), but"),
        ]:
            job = Job(self, 4, "shm").start(f"abort@1 watch rescue {lists}")
            job.hear(range(4), f"mismatch .*{words}".replace("{", r"\{"))

    def test_ranks_that_exclude_each_other_are_a_mismatch(self) -> None:
        lists = "shrink_without:1@0 shrink_without:0@1 pause shrink_without:0@2"
        job = Job(self, 3, "shm").start(f"abort watch rescue {lists}")
        job.hear([0, 1], "shrinking")
        job.resume()
        job.hear(range(3), "mismatch .* rank . and rank . exclude each other")

    def test_an_excluded_rank_that_shrinks_too_is_told_so(self) -> None:
        lists = " ".join(f"shrink_without:0@{rank}" for rank in (1, 2, 3))
        job = Job(self, 4, "tcp").start(f"abort@1 watch rescue shrink@0 {lists} {WORK}")
        job.succeed(0)
        job.hear([0], "timeout by 0: .* went on without rank 0")

    def test_half_of_the_ranks_are_no_majority(self) -> None:
        steps = "barrier freeze@1 freeze@2 barrier watch rescue shrink rescue pause"
        job = Job(self, 4, "shm", CCL_TIMEOUT="3").start(steps)
        job.hear([0, 3], "peer_lost by 1: shrink needs a majority of the 4 .*missing ranks: 1, 2$")

    def test_it_takes_a_failure_and_only_one_call(self) -> None:
        job = Job(self, 2, "in_process").start(
            "shrink rescue sum:5 abort rescue shrink_and_drop shrink rescue"
        )
        job.succeed()
        job.hear(range(2), "invalid_argument .* has not failed")
        job.hear(range(2), "invalid_argument .* was called on this communicator before")


class Launchers(FaultCase):
    """With the flags that docs/recovery.md gives."""

    def check(self, launcher: str, flags: list[str], *shell: str) -> None:
        if shutil.which(launcher) is None:
            self.skipTest(f"no {launcher}")
        # The pause gives the launcher time to end the survivors, as Open MPI does after a second.
        steps = "barrier die@1 watch rescue sleep:2500 shrink sum:1"
        worker = [str(self.build / "tests/rank_worker"), "host", "launched", *steps.split()]
        job = Child([launcher, *flags, "-n", "3", *shell, *worker], {"CCL_TIMEOUT": "60"})
        self.addCleanup(job.close)
        eventually(job.has_ended)
        self.assertEqual(job.output().count("shrunk to 0 2."), 2, job.output())
        self.assertEqual(job.output().count(": done"), 2, job.output())

    def test_open_mpi(self) -> None:
        here = ["--oversubscribe", "--allow-run-as-root", "--mca", "oob_tcp_if_include", "lo"]
        self.check("mpirun.openmpi", [*here, "--enable-recovery"])

    def test_mpich(self) -> None:
        shell = ["sh", "-c", '"$@"; exit $?', "sh"]
        here = ["-launcher", "fork", "-hosts", "127.0.0.1", "-localhost", "127.0.0.1"]
        self.check("mpirun.mpich", [*here, "-disable-auto-cleanup"], *shell)
