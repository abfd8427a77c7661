"""A failure in a job with several communicators. Most cases have the rows {0, 1} and {2, 3} and the
columns {0, 2} and {1, 3}."""

from tests.faults.job import WAIT_LIMIT_S, FaultCase, Job

# This timeout is so long that a case fails before any wait times out.
FOR_EVER = str(2 * WAIT_LIMIT_S)
GRID = "grid:2 row.sum:1 column.sum:1 barrier"
AGAIN = "shrink grid:2 row.sum:5 column.sum:5"


class GridCase(FaultCase):
    def check_named(self, job: Job, ranks: list[int], code: str, victim: int) -> None:
        process = rf"rank {victim} \(process {job[victim].process.pid} on [^)]*\) of the job"
        job.hear(ranks, f"in the job, {code} by {victim}[.]")
        job.hear(ranks, rf"{code} by -?\d: {process}.* in the (job's communicator|split with)")


class Doom(GridCase):
    under_sanitizers = True

    def test_all_survivors_of_a_grid_go_on(self) -> None:
        for stack, size, victim in [("shm", 4, 3), ("tcp", 9, 0)]:
            steps = f"grid:{round(size**0.5)} barrier ready grid_for_ever rescue {AGAIN}"
            job = Job(self, size, stack, CCL_TIMEOUT=FOR_EVER).start(steps).ready()
            job[victim].kill()
            job.hear(job.others(victim), f"shrunk to {' '.join(map(str, job.others(victim)))}[.]")
            self.check_named(job, job.others(victim), "peer_lost", victim)
            job.succeed(victim)

    def test_so_do_ranks_that_are_threads(self) -> None:
        steps = f"{GRID} return@3 grid_for_ever rescue {AGAIN}"
        job = Job(self, 4, "in_process", CCL_TIMEOUT=FOR_EVER).start(steps)
        job.hear([0, 1, 2], "in the job, peer_lost by 3[.]")
        job.hear([0, 1, 2], "shrunk to 0 1 2[.]")

    def test_a_kernels_wait_ends_too(self) -> None:
        kernel = "row.kernel_waits_for:1@0 row.watch@0"
        steps = f"{GRID} ready {kernel} watch rescue shrink"
        job = Job(self, 4, "shm", CCL_TIMEOUT=FOR_EVER).start(steps).ready()
        job[3].kill()
        job.hear([0, 1, 2], "shrunk to 0 1 2[.]")
        self.check_named(job, [0], "peer_lost", 3)

    def test_a_failure_of_a_split_lets_the_whole_job_shrink(self) -> None:
        steps = f"{GRID} row.gather_to:0@3 grid_for_ever rescue {AGAIN}"
        job = Job(self, 4, "shm", CCL_TIMEOUT=FOR_EVER).start(steps)
        job.hear(range(4), "in the job, mismatch by 3[.]")
        job.hear(range(4), "shrunk to 0 1 2 3[.]")

    def test_a_row_that_is_whole_works_before_and_after_the_shrink(self) -> None:
        row = "sleep:400@1 row.sum:5@0 row.sum:5@1"
        steps = f"{GRID} ready watch rescue {row} shrink {row}"
        job = Job(self, 4, "shm").start(steps).ready()
        job[3].kill()
        job.succeed(3)
        self.assertEqual(job.output().count("in the job, "), 3, job.output())

    def test_a_row_that_another_thread_calls_works_during_the_shrink(self) -> None:
        steps = f"{GRID} row_in_thread:1000 abort@3 watch rescue join_thread@0 shrink"
        job = Job(self, 4, "shm").start(steps)
        job.succeed()
        self.assertEqual(job.output().count("in the job, "), 4, job.output())

    def test_shrinks_in_different_orders_are_a_mismatch(self) -> None:
        steps = f"{GRID} ready row.sum:1@0 watch rescue row.shrink@0 rescue shrink"
        job = Job(self, 4, "shm", CCL_TIMEOUT=FOR_EVER).start(steps)
        job.ready()[3].kill()
        job.hear([0], "mismatch .* but rank 1 shrinks the job's communicator")
        job.hear([0, 1, 2], "shrunk to 0 1 2[.]")


class Sharing(GridCase):
    """Splits share a thread, listeners and connections. From the 17th on they keep no sockets."""

    under_sanitizers = True

    def test_splits_outlive_their_parent(self) -> None:
        for stack, size in [("shm", 2), ("shm", 6), ("tcp", 3)]:
            Job(self, size, stack).start("splits:18 drop use_splits:20011 use_splits:1").succeed()

    def test_a_dead_rank_is_named_in_every_split(self) -> None:
        for parent in ("", "drop"):
            job = Job(self, 6, "shm").start(f"splits:18 {parent} ready watch_splits:4").ready()
            job[4].kill()
            job.succeed(4)

    def test_a_rank_that_has_left_a_split_is_not_missed_there(self) -> None:
        steps = f"{GRID} row.drop@1 die@1 watch rescue sleep:400 row.healthy@0 column.healthy@0"
        Job(self, 4, "shm").start(steps).succeed(1)

    def test_a_stopped_rank_learns_that_its_peer_has_left_every_split(self) -> None:
        # The kernel takes fewer single messages than that.
        steps = "idle_splits:320 ready pause return@0 sleep:500 healthy healthy_splits"
        job = Job(self, 2, "shm").start(steps).ready()
        job[1].stop()
        job.resume()
        job.succeed(1)
        job[1].wake()
        job.succeed()

    def test_a_failure_stays_in_its_communicator(self) -> None:
        steps = (
            f"splits:2 {GRID} barrier row.abort@0 abort@3 watch rescue column.sum:5 use_splits:5"
        )
        Job(self, 4, "shm").start(steps).succeed()

    def test_a_send_to_a_rank_that_has_left_fails_without_a_socket(self) -> None:
        # Ranks 0 and 3 are no neighbours.
        sends = "row.send_to:3@0 " * 20
        job = Job(self, 6, "shm", CCL_TIMEOUT=FOR_EVER)
        job.start(f"splits:16 grid:6 row.barrier row.drop@3 {sends} pause")
        job.hear([0], "peer_lost by 3: ")

    def test_links_are_used_again_by_later_splits(self) -> None:
        for size in (2, 3, 5):
            Job(self, size, "shm").start("split_often:21").succeed()

    def test_relatives_are_split_from_several_threads_at_once(self) -> None:
        for stack in ("shm", "in_process"):
            Job(self, 3, stack).start("split_in_threads:3").succeed()


class FirstCause(GridCase):
    under_sanitizers = True

    def test_ranks_that_end_on_their_error_are_not_blamed(self) -> None:
        for stack, ending in [
            ("shm", ""),
            ("tcp", "rescue die"),
            ("shm", "rescue row.abort column.abort"),
        ]:
            job = Job(self, 9, stack).start(f"grid:3 barrier ready grid_for_ever {ending}").ready()
            job[4].kill()
            self.check_named(job, job.others(4), "peer_lost", 4)

    def test_the_culprit_has_its_number_in_the_communicator_that_fails(self) -> None:
        job = Job(self, 4, "shm").start(f"{GRID} ready row.sum:1@0 column.watch").ready()
        job[3].kill()
        job.hear([1], "peer_lost by 1: .* in the split with colour 1 at .*, as its rank 1: ")
        job.hear([0], "peer_lost by -1: .*since then, rank 1 of the job has not gone on")
        self.check_named(job, [0, 1], "peer_lost", 3)

    def test_a_rank_that_has_gone_on_since_is_blamed_itself(self) -> None:
        steps = f"{GRID} abort watch rescue row.sum:1 row.sum:1 return@1 row.sum:1"
        Job(self, 4, "shm").start(steps).hear([0], "peer_lost by 1: rank 1 ")

    def test_timeouts_follow_waits_across_communicators(self) -> None:
        # Rank 0 waits in its row for rank 1, which waits in its column for rank 3.
        chain = "row.sum:1@0 column.sum:1@1 row.sum:1@2"
        stopped, late, deadlock, unrelated = (
            Job(self, size, "shm", CCL_TIMEOUT="4").start(steps)
            for size, steps in [
                (4, f"{GRID} freeze@3 sleep:300@1 {chain} rescue {AGAIN}"),
                (4, f"{GRID} pause@3 sleep:300@1 {chain}"),
                (4, f"{GRID} row.barrier@0 column.barrier@1 column.barrier@2 row.barrier@3"),
                (2, "second barrier@0 second.barrier@1"),
            ]
        )
        self.check_named(late, [0, 1, 2], "timeout", 3)
        late.hear([0], "timeout .* is late")
        deadlock.hear(range(4), "timeout .* is in a deadlock(?=.* colour 0 )(?=.* colour 1 )")
        unrelated.hear(range(2), r"timeout by \d: .* is in a deadlock; .* in another communicator")
        self.check_named(stopped, [0, 1, 2], "timeout", 3)
        stopped.hear([0, 1, 2], "timeout .* is stopped")
        stopped.hear([0, 1, 2], "shrunk to 0 1 2[.]")
