"""Runs `ccl-status` beside jobs that hang, have failed or are slow."""

import json
import os
import re
import subprocess
import unittest
from collections.abc import Callable, Sequence
from typing import Any

from scripts.process import BUILD
from scripts.toolchain import built
from tests.faults.job import Child, Job, eventually
from tests.faults.network import Lab
from tests.faults.network_case import NetworkCase

STATUS = str(BUILD / "tools/ccl-status")
Report = dict[str, Any]


def column(report: Report, name: str) -> list[Any]:
    return [rank[name] for rank in report["ranks"]]


def run_status(*words: str, prefix: Sequence[str] = ()) -> subprocess.CompletedProcess[str]:
    command = [*prefix, STATUS, *words]
    return subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)


@unittest.skipUnless(built("tools/ccl-status"), "no CLI11, or no nlohmann-json")
class Status(NetworkCase):
    def report_when(
        self, child: Child, holds: Callable[[Report], object], prefix: Sequence[str] = ()
    ) -> Report:
        """Asks until the process's one job is as expected."""
        jobs: list[Report] = []

        def ask() -> object:
            output = run_status("--json", str(child.process.pid), prefix=prefix).stdout
            jobs[:] = json.loads(output)["jobs"]
            return len(jobs) == 1 and holds(jobs[0])

        self.assertTrue(eventually(ask), f"{jobs}\n{child.output()}")
        return jobs[0]

    def report_with(self, child: Child, states: str, prefix: Sequence[str] = ()) -> Report:
        """Asks until the ranks are in these states and one of them is blamed."""
        return self.report_when(
            child,
            lambda job: column(job, "state") == states.split() and job["culprit"] is not None,
            prefix,
        )

    def watch_until(self, child: Child, pattern: str, *flags: str) -> Child:
        watch = Child([STATUS, "--watch", "--json", *flags, str(child.process.pid)], {})
        self.addCleanup(watch.close)
        eventually(lambda: watch.has_ended() or re.search(pattern, watch.output()))
        self.assertRegex(watch.output(), pattern)
        return watch

    def test_the_late_rank_is_named_with_its_line_at_the_end_of_a_chain(self) -> None:
        job = Job(self, 3).start("barrier ready pause@2 recv_from:2@1 recv_from:1@0").ready()
        report = self.report_when(
            job[0], lambda one: one["culprit"] == 2 and column(one, "waits_for") == [1, 2, None]
        )
        self.assertEqual(report["size"], 3)
        self.assertEqual(column(report, "state"), ["waiting", "waiting", "running"])
        self.assertEqual(column(report, "pid"), [job[rank].process.pid for rank in range(3)])
        self.assertGreater(report["ranks"][2]["waited_for_s"], 0.1)
        self.assertRegex(
            run_status(str(job[1].process.pid)).stdout,
            r"\nRank 2 \(process \d+ on \S+\) holds the job up: its latest call is call 1, "
            r"barrier\(\) at \S+script.hpp:\d+, and rank 1 has waited .* at \S+:\d+\.\n\Z",
        )

    def test_threads_and_their_splits(self) -> None:
        job = Job(self, 4)
        job.spawn(0, "local:4 grid:2 row.sum:1 pause@3 column.barrier barrier")
        report = self.report_when(
            job[0], lambda one: one["culprit"] == 3 and column(one, "waits_for")[1] == 3
        )
        self.assertRegex(report["ranks"][1]["communicator"], "split with colour 1")
        self.assertRegex(report["ranks"][3]["call"], r"all_reduce\(1 x int64, sum\)")

    def test_threads_are_shown_without_the_first_and_without_their_parent(self) -> None:
        job = Job(self, 3)
        job.spawn(0, "local:3 barrier return@0 pause@2 recv_from:2@1")
        self.assertEqual(self.report_with(job[0], "gone waiting running")["culprit"], 2)
        job[0].stop()
        self.report_with(job[0], "unknown stopped stopped")

        job = Job(self, 4)
        job.spawn(0, "local:4 grid:2 column.drop barrier drop ready pause@3 row.barrier pause")
        job.ready()
        # Each row is a job now, and the one that is held up comes last.
        self.watch_until(job[0], r'"culprit":null.*"culprit":1')
        self.assertRegex(run_status(str(job[0].process.pid)).stdout, r"\nRank 1 .* up: .*\n\Z")

    def test_a_deadlock_is_blamed_on_the_rank_in_the_odd_call(self) -> None:
        job = Job(self, 3).start("ready recv_from:0@1 barrier").ready()
        report = self.report_when(job[2], lambda one: "deadlock" in one["summary"])
        self.assertEqual(report["culprit"], 1)

    def test_a_receive_in_the_background_holds_nothing_up(self) -> None:
        job = Job(self, 2).start("recv_in_background:1@0 sleep:400 ready pause").ready()
        report = self.report_when(job[0], lambda one: column(one, "state") == ["running"] * 2)
        self.assertEqual((report["culprit"], report["straggler"]), (None, None))

    def test_a_rank_that_computes_beside_its_collective_is_in_no_deadlock(self) -> None:
        job = Job(self, 2).start("ready sum_in_background@1 recv_from:1@0 pause").ready()
        report = self.report_when(
            job[0], lambda one: column(one, "waits_for") == [1, 0] and one["culprit"] is not None
        )
        self.assertEqual(report["culprit"], 1)
        self.assertRegex(report["summary"], "holds the job up: its latest call is .*all_reduce")

    def test_ranks_that_are_stopped_and_dead(self) -> None:
        job = Job(self, 3).start("barrier ready freeze@0 barrier rescue pause")
        job.ready()
        report = self.report_with(job[0], "stopped waiting waiting")
        self.assertEqual(report["culprit"], 0)
        sentence = r"it is stopped, and rank . has waited .* in call 2, barrier\(\) at \S+:\d+"
        self.report_when(job[1], lambda one: re.search(sentence, one["summary"]))
        job[0].kill()
        report = self.report_with(job[1], "gone failed failed")
        self.assertEqual(report["culprit"], 0)
        job[1].stop()
        job[2].stop()
        self.report_with(job[1], "unknown stopped stopped")

    def test_a_shrunk_job_has_its_new_numbers(self) -> None:
        job = Job(self, 3).start("barrier die@0 watch rescue shrink pause@2 barrier")
        report = self.report_with(job[1], "waiting running")
        self.assertEqual((report["culprit"], column(report, "job_rank")), (1, [1, 2]))

    def test_the_rank_that_has_not_called_shrink_is_named(self) -> None:
        job = Job(self, 3).start("barrier die@0 watch rescue pause@2 shrink")
        report = self.report_with(job[1], "gone shrinking failed")
        self.assertEqual(report["culprit"], 2)
        self.assertRegex(report["summary"], r"^Rank 2 .* at \S+:\d+, and rank 1 .* shrink.* died")

    def test_a_shrink_does_not_wait_for_a_rank_that_it_excludes(self) -> None:
        job = Job(self, 4).start("barrier die@0 watch rescue pause@1 pause@3 shrink_without:1")
        report = self.report_with(job[2], "gone failed shrinking failed")
        self.assertEqual(report["culprit"], 3)

    def test_a_newcomer_shows_the_grown_job(self) -> None:
        job = Job(self, 2).start("invite@0 grow_to:3 pause@1 barrier")
        job.hear([0], "id .* made")
        job.spawn(2, f"newcomer:2:{job[0].output().split()[3]} barrier")
        job.hear([0, 1], "grown")
        self.assertEqual(self.report_with(job[2], "waiting running waiting")["culprit"], 1)

    def test_one_host_shows_a_job_whose_other_ranks_are_mostly_stopped(self) -> None:
        first, second = Lab(self).cluster(2)
        # With six ranks, 0 and 3 are not neighbours.
        job = self.launch([first, *[second] * 5], "barrier ready pause@3 barrier").ready()
        states = "waiting waiting waiting running waiting waiting"
        report = self.report_with(job[0], states, first.enter)
        self.assertEqual((report["culprit"], column(report, "host")[:2]), (3, ["node0", "node1"]))
        for rank in job.others(0, 3):
            job[rank].stop()
        self.report_with(job[0], "waiting silent silent running silent silent", first.enter)
        for rank in job.others(0, 3):
            job[rank].wake()
        job.resume()
        job.succeed()

    def test_a_straggler_is_found_behind_a_ring(self) -> None:
        job = (
            Job(self, 4, CCL_ALGO="ring")
            .start("steps_of:30000@2 steps_of:1@0 steps_of:1@1 steps_of:1@3 ready pause")
            .ready()
        )
        report = self.report_when(job[0], lambda one: column(one, "state") == ["running"] * 4)
        self.assertEqual((report["straggler"], report["culprit"]), (2, None))
        self.assertRegex(report["summary"], r"^Rank 2 .* is a straggler: .* at \S+:\d+\.$")
        (recent,) = json.loads(
            run_status("--json", "--over", "0.05", str(job[0].process.pid)).stdout
        )["jobs"]
        self.assertIsNone(recent["straggler"])

    def test_a_rank_that_is_five_percent_slower_is_found_among_sixteen(self) -> None:
        job = Job(self, 16)
        for rank in range(16):
            job.start_rank(rank, f"steps_of:{210_000 if rank == 11 else 200_000} " * 20)
        self.watch_until(job[0], '"straggler":11,')

    def test_a_rank_that_was_late_once_does_not_stay_a_straggler(self) -> None:
        job = Job(self, 2).start("barrier sleep:30@1 barrier ready pause").ready()
        self.watch_until(job[0], '"straggler":null')

    def test_names_and_paths_stay_text(self) -> None:
        host = Lab(self).host("plain")
        rename = r"import socket; socket.sethostname(b'\x1b]0;x\x07\xff\xe2\x80\xae')"
        host.run(f'python3 -c "{rename}"')
        job = Job(self, 2)
        job.spawn(0, "local:2 pause@1 barrier_in_odd_file", host.enter)
        waiting = self.report_with(job[0], "waiting running", host.enter)["ranks"][0]
        self.assertEqual(waiting["place"], 'a"b\\c\x1b[2J\n\x9b\xfc.cpp:7')
        self.assertEqual(waiting["host"], "\x1b]0;x\x07\ufffd\u202e")
        shown = run_status(str(job[0].process.pid), prefix=host.enter).stdout
        self.assertIn('a"b\\c\\u001b[2J\\u000a\\u009b\xfc.cpp:7', shown)
        self.assertTrue(shown.replace("\n", "").isprintable(), shown)

    def test_another_user_sees_nothing(self) -> None:
        if os.geteuid() != 0:
            self.skipTest("only root can run a job as another user")
        nobody = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
        if run_status("--help", prefix=nobody).returncode != 0:
            self.skipTest("another user cannot run the programs in this folder")
        for owner, stranger in ((nobody, []), ([], nobody)):
            job = Job(self, 1)
            job.spawn(0, "local:1 ready pause", owner)
            self.report_when(job.ready()[0], lambda one: one["size"] == 1, owner)
            refused = run_status("--json", str(job[0].process.pid), prefix=stranger)
            self.assertEqual((refused.returncode, json.loads(refused.stdout)), (1, {"jobs": []}))

    def test_watch_waits_for_the_job_and_repeats_until_it_ends(self) -> None:
        job = Job(self, 2)
        job.start_rank(0, "pause")
        watch = self.watch_until(job[0], r'"jobs":\[\]', "--over=0.02")
        job.start_rank(1, "pause")
        eventually(lambda: watch.has_ended() or watch.output().count('"size":2') >= 2)
        self.assertFalse(watch.has_ended(), watch.output())
        job.resume()
        job.succeed()
        self.assertTrue(eventually(watch.has_ended))
        self.assertIn("is in no running job", watch.output())

    def test_bad_arguments_are_refused(self) -> None:
        for words in (["abc"], ["0"], ["--over", "-1"], ["--over", "nan"], ["--nothing"]):
            self.assertEqual(run_status(*words).returncode, 2, words)

    def test_a_process_that_is_no_rank_is_refused_without_waiting(self) -> None:
        other = Child(["cat"], {})
        self.addCleanup(other.close)
        refused = run_status("--over=600", str(other.process.pid))
        self.assertEqual((refused.returncode, refused.stdout), (1, ""))
        self.assertIn("is in no running job", refused.stderr)
