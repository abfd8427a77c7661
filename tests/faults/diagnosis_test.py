"""Every survivor names the rank at fault, and a mismatch shows both calls."""

import re

from tests.faults.job import FaultCase, Job, eventually

PLACE = r"at \S+\.hpp:\d+"


class Stalls(FaultCase):
    under_sanitizers = True

    def test_a_stopped_rank_is_named_and_not_its_neighbours(self) -> None:
        jobs = [
            (Job(self, 5, stack, CCL_ALGO=algorithm, CCL_TIMEOUT="4"), victim)
            for stack, algorithm, victim in [("shm", "ring", 0), ("tcp", "tree", 3)]
        ]
        for job, victim in jobs:
            job.start("sum:20011 ready sum_for_ever:20011").ready()[victim].stop()
        for job, victim in jobs:
            job.hear(job.others(victim), f"timeout by {victim}: rank {victim} .* is stopped")
            job[victim].wake()
            job.hear([victim], f"timeout by {victim}")
            job.end()

    def test_a_rank_that_was_late_is_not_blamed_for_one_that_is_stopped(self) -> None:
        job = Job(self, 4, "shm", CCL_ALGO="direct", CCL_TIMEOUT="4")
        job.start("broadcast:5 barrier freeze@2 sleep:400@1 broadcast:200003")
        job.hear([0, 1, 3], "timeout by 2: rank 2 .* is stopped")

    def test_a_circle_of_waits_is_left_by_a_ranks_other_wait(self) -> None:
        # The send times out first. Rank 1 waits for rank 0 in the ring, and rank 0 for rank 2.
        job = Job(self, 3, "shm", CCL_ALGO="ring", CCL_TIMEOUT="4")
        job.start("sum:20011 freeze@2 send_in_background:1@0 sleep:1500 sum:20011")
        job.hear([0, 1], "timeout by 2: rank 2 .* is stopped; rank 0 has waited .* to rank 1")

    def test_an_absent_rank_is_named_with_its_latest_call(self) -> None:
        jobs = [
            Job(self, 5, stack, CCL_ALGO="ring", CCL_TIMEOUT="4").start("barrier watch@2 sum:20011")
            for stack in ("in_process", "tcp")
        ]
        for job in jobs:
            job.hear(range(5), rf"timeout by 2: .* its latest call is call 1, barrier\(\) {PLACE}")
            job.end()

    def test_the_rank_with_the_shortest_timeout_follows_the_waits_to_their_end(self) -> None:
        job = Job(self, 5, "tcp")
        chain = "watch@4 recv_from:4@3 recv_from:3@2 recv_from:2@1 recv_from:1@0"
        for rank in reversed(range(5)):
            job.start_rank(rank, chain, CCL_TIMEOUT="4" if rank == 0 else "60")
        job.hear(
            range(5), "timeout by 4: .*rank 0 has waited 4 s for rank 1 .*rank 3 waits for rank 4"
        )
        job.end()

    def test_a_deadlock_shows_who_waits_for_whom(self) -> None:
        job = Job(self, 3, "shm", CCL_TIMEOUT="4").start("recv_from:0@1 barrier")
        job.hear(range(3), r"timeout by \d: .*deadlock.*from rank 0")
        job.hear(range(3), r"timeout by \d: .*call 1, barrier")
        job.end()

    def test_a_late_rank_is_warned_of_once_and_waited_for(self) -> None:
        job = Job(self, 3, "shm", CCL_TIMEOUT="10", CCL_DEBUG="WARN").start("barrier pause@1 sum:5")
        warning = rf"WARN rank 1 .* is late: .* is call 1, .*waited 5 s .*call 2, all_re.* {PLACE}"
        eventually(lambda: job[0].has_ended() or len(re.findall(warning, job.output())) >= 2)
        job.resume()
        job.succeed()
        self.assertEqual(len(re.findall(warning, job.output())), 2, job.output())


class Mismatches(FaultCase):
    under_sanitizers = True

    def check(self, usual: tuple[str, str], odd: tuple[str, str], number: int = 2) -> None:
        """Each pair is the steps, and how the call that differs is shown."""
        for stack, algorithm, culprit in [
            ("in_process", "direct", 0),
            ("shm", "ring", 2),
            ("tcp", "tree", 4),
        ]:
            steps = " ".join(
                f"{step}@{rank}"
                for rank in range(5)
                for step in (odd if rank == culprit else usual)[0].split()
            )
            job = Job(self, 5, stack, CCL_ALGO=algorithm).start(f"barrier {steps} watch")
            first, second = (
                rf"call {number}, {re.escape(call[1])} {PLACE}" for call in (odd, usual)
            )
            both = rf"rank {culprit} is in {first}, but rank \d is in {second}"
            job.hear(range(5), f"mismatch by {culprit}: .* {both}")
            job.end()

    def test_count(self) -> None:
        self.check(
            ("sum:0", "all_reduce(0 x int64, sum)"), ("sum:20011", "all_reduce(20011 x int64, sum)")
        )

    def test_root(self) -> None:
        for step, call in [
            ("broadcast_from", "broadcast(100 x int64, root {})"),
            ("reduce_to", "reduce(100 x int64, sum, root {})"),
            ("gather_to", "gather(100 x int64, root {})"),
            ("scatter_from", "scatter(100 x int64, root {})"),
        ]:
            self.check((f"{step}:2", call.format(2)), (f"{step}:4", call.format(4)))

    def test_collective(self) -> None:
        gather = ("gather_to:1", "gather(100 x int64, root 1)")
        broadcast = ("broadcast_from:3", "broadcast(100 x int64, root 3)")
        self.check(gather, broadcast)
        self.check(broadcast, ("barrier", "barrier()"))
        self.check(("barrier", "barrier()"), gather)

    def test_order(self) -> None:
        self.check(
            ("reduce_to:0 scatter_from:0", "reduce(100 x int64, sum, root 0)"),
            ("scatter_from:0 reduce_to:0", "scatter(100 x int64, root 0)"),
        )

    def test_a_rank_that_comes_late_and_then_only_listens(self) -> None:
        self.check(
            ("broadcast_from:1", "broadcast(100 x int64, root 1)"),
            ("sleep:400 scatter_from:3", "scatter(100 x int64, root 3)"),
        )

    def test_send_and_recv_differ_in_size_or_type(self) -> None:
        for stack in ("in_process", "shm", "tcp"):
            for step, sent in [("send_numbers:6", "6 x int64"), ("send_doubles:5", "5 x float64")]:
                job = Job(self, 3, stack).start(f"{step}@0 recv_numbers:5@1 watch")
                job.hear(
                    range(3),
                    rf"mismatch .*\({sent}\) to rank 1 {PLACE}.*\(5 x int64\) from rank 0 {PLACE}",
                )
                job.end()
