"""The files that CCL_TRACE_FILE writes."""

import json
import shutil
import subprocess
from typing import Any

from tests.faults.job import Job, eventually
from tests.faults.limits_test import FolderCase, ulimit

Event = dict[str, Any]


def named(events: list[Event], name: str, phase: str = "X") -> list[Event]:
    return [event for event in events if event["name"] == name and event["ph"] == phase]


def end_of(event: Event) -> float:
    return float(event["ts"] + event["dur"])


class Trace(FolderCase):
    under_sanitizers = True

    def job(self, size: int, name: str = "trace-%r.json") -> Job:
        return Job(self, size, CCL_TRACE_FILE=str(self.folder / name))

    def events(self, name: str) -> list[Event]:
        """Also checks that the slices of each row follow one another, as a viewer needs."""
        events: list[Event] = json.loads((self.folder / name).read_bytes())["traceEvents"]
        ends: dict[int, float] = {}
        for event in events:
            if event["ph"] == "X":
                self.assertGreaterEqual(event["ts"] + 0.01, ends.get(event["tid"], 0), event)
                ends[event["tid"]] = end_of(event)
        return events

    def files(self) -> list[str]:
        return sorted(path.name for path in self.folder.iterdir())

    def test_calls_and_waits_of_a_job_its_splits_and_a_second_job(self) -> None:
        steps = "sum:1001 sleep:200@1 barrier_in_odd_file others:3 grid:2 row.barrier second"
        self.job(3).start(f"{steps} second.barrier").succeed()
        self.assertEqual(self.files(), ["trace-0.json", "trace-1.json", "trace-2.json"])
        events = self.events("trace-0.json")
        first = named(events, "all_reduce")[0]["args"]
        self.assertEqual(
            (first["number"], first["bytes"], first["call"]),
            (1, 8008, "all_reduce(1001 x int64, sum)"),
        )
        self.assertRegex(first["algorithm"], r"\w+")
        barrier = named(events, "barrier")[0]
        self.assertEqual(barrier["args"]["place"], 'a"b\\c\x1b[2J\n\x9b\xfc.cpp:7')
        waits = [event for event in events if event["name"].startswith("wait for")]
        self.assertTrue(
            any(barrier["ts"] < one["ts"] and end_of(one) < end_of(barrier) for one in waits)
        )
        self.assertEqual(named(events, "send")[0]["args"]["peer"], 1)
        self.assertEqual(named(events, "recv")[0]["args"]["peer"], 2)
        rows = [event["args"]["name"] for event in named(events, "thread_name", "M")]
        self.assertTrue(any("split with colour 0" in row for row in rows), rows)
        self.assertEqual(len(named(events, "joined", "i")), 2)
        self.assertEqual([event for event in events if event["ph"] == "B"], [])

    def test_ranks_with_different_clocks_are_traced_on_one(self) -> None:
        def ahead(seconds: int) -> list[str]:
            return ["unshare", "--user", "--map-root-user", "--time", f"--monotonic={seconds}"]

        if subprocess.run([*ahead(1), "true"], check=False).returncode != 0:
            self.skipTest("no time namespaces")
        job = self.job(4)
        job.env["CCL_SHM_DISABLE"] = "1"
        for rank, seconds in enumerate((5000, 0, 90000, 20)):
            job.start_rank(rank, "sums:2", ahead(seconds))
        job.succeed()
        calls = [named(self.events(f"trace-{rank}.json"), "all_reduce") for rank in range(4)]
        # No rank can end a call before all have begun it. The margin is for a busy machine.
        for same in zip(*calls, strict=True):
            self.assertLess(max(one["ts"] for one in same), min(map(end_of, same)) + 500_000)

    def test_a_killed_rank_leaves_every_call_and_the_one_that_it_was_in(self) -> None:
        job = self.job(3).start("sums:25 die@2 pause@1 barrier")
        job.hear([0], "peer_lost by 2")
        self.assertEqual(len(named(self.events("trace-2.json"), "all_reduce")), 50)
        self.assertIn("rank 2", named(self.events("trace-0.json"), "barrier")[0]["args"]["error"])

        job = self.job(2, "hung-%r.json").start("ready pause@1 barrier").ready()
        self.assertTrue(
            eventually(lambda: b"wait for" in (self.folder / "hung-0.json").read_bytes())
        )
        job[0].kill()
        job[0].process.wait()
        self.assertEqual(len(named(self.events("hung-0.json"), "barrier", "B")), 1)

    def test_no_trace_overwrites_another(self) -> None:
        running = self.job(2, "trace.json").start("barrier ready pause").ready()
        beside = self.job(2, "trace.json").start("sum:1")
        beside.succeed()
        self.assertIn("another process is writing", beside.output())
        running.resume()
        running.succeed()
        self.job(2, "trace.json").start("sum:1").succeed()
        self.assertEqual(len(self.files()), 6)
        self.assertEqual(len(named(self.events("trace-1.json.old"), "barrier")), 1)

    def test_a_full_file_is_renamed_and_the_latest_calls_are_kept(self) -> None:
        job = self.job(2)
        job.spawn(0, "local:2 sums:100 barrier", ulimit("-f 16"))
        job.succeed()
        self.assertEqual(len(self.files()), 4)
        self.assertTrue(named(self.events("trace-1.json.old"), "all_reduce"))
        self.assertEqual(named(self.events("trace-1.json"), "barrier")[0]["args"]["number"], 201)

    def test_a_newcomer_is_told_from_the_member_that_had_its_number(self) -> None:
        steps = "invite@1 barrier die@0 watch rescue shrink grow_to:3"
        job = self.job(3).start(f"{steps} barrier")
        job.hear([1], "id .* made")
        job.spawn(3, f"newcomer:3:{job[1].output().split()[3]} sleep:100 barrier")
        job.succeed(0)
        traces = [self.events(name) for name in self.files()]
        self.assertEqual(len({events[0]["pid"] for events in traces}), 4)
        awaited = {event["args"].get("peer_pid") for events in traces for event in events}
        self.assertIn(job[3].process.pid, awaited)

    def test_a_job_starts_and_shrinks_on_a_disk_that_is_or_becomes_full(self) -> None:
        def on_small_disk(then: str) -> list[str]:
            script = f'mount -t tmpfs -o size=4k none {self.folder} && {then} && exec "$@"'
            return ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c", script, "sh"]

        if subprocess.run([*on_small_disk("true"), "true"], check=False).returncode != 0:
            self.skipTest("no mount namespaces")
        job = self.job(3)
        job.env["CCL_SHM_DISABLE"] = "1"
        for rank, then in enumerate(("true", "true", f"echo > {self.folder}/other")):
            job.start_rank(rank, "sums:20 die@0 watch rescue shrink sum:1", on_small_disk(then))
        job.succeed(0)
        self.assertEqual(job.output().count("ends here: No space left"), 3, job.output())

    def test_a_removed_file_is_begun_again_and_a_removed_folder_ends_the_trace(self) -> None:
        for rank in range(3):
            (self.folder / str(rank)).mkdir()
        job = self.job(3, "%r/trace").start("ready pause die@0 watch rescue shrink sum:1").ready()
        (self.folder / "1/trace").unlink()
        shutil.rmtree(self.folder / "2")
        job.resume()
        job.succeed(0)
        self.assertTrue(named(self.events("1/trace"), "all_reduce"))
        self.assertIn("ends here: No such file", job[2].output())

    def test_a_file_that_cannot_be_written_is_an_error_on_all_ranks(self) -> None:
        (self.folder / "link-1").symlink_to(self.folder / "target")
        (self.folder / "0").mkdir()
        for name, cause in (("link-%r", "regular file"), ("%r/trace", "No such file")):
            self.job(2, name).start("barrier").hear([0, 1], f"system by 1: .*TRACE_FILE.*{cause}")
