"""In each round 3 to 8 processes make random checked calls, in most rounds on the rows and columns
of a grid, in some with a receive pending, and pause now and then. One is killed, is stopped, throws
or disagrees. All others must name it in the right error, shrink to the same ranks and work again.
In other rounds the job grows again and again, while a member or a newcomer is killed or stopped.
All others must end up in one communicator, and no grow may fail because of a newcomer.
After each round, each process checks that it holds no more threads, descriptors, shared memory or
heap than before.

A process plays many rounds. It is told "SEED RANK SIZE TIMEOUT_MS ODD_BATCH LAST_BATCH WIDTH
PENDING SECRET NEWCOMERS VICTIM ADDRESS", and at the end "release". It writes "chaos TIME_NS" and
then: idle, ready, "disagrees RANK", throws, left, "error CODE CULPRIT_IN_JOB TEXT", "shrunk RANK
SIZE", "grown FIRST_RANK..." or done.
"""

import argparse
import random
import secrets
import socket
import statistics
import sys
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from tests.faults.job import Child, eventually

MAX_RANKS = 8
SHRINK_FAULTS = ("kill", "disagree", "kill twice", "stop", "throw", "kill and pause", "disagree")
GROWTH_FAULTS = ("kill in a grow", "kill rank 0 in a grow", "kill a newcomer", "stop a newcomer")
# There are 11, so that each fault meets every algorithm and transport, which the seed picks too.
FAULTS = (*SHRINK_FAULTS, *GROWTH_FAULTS)
STOP_TIMEOUT_S = 3


@dataclass(frozen=True)
class Event:
    time_ns: int
    kind: str
    words: list[str]


class Player(Child):
    round_start = 0

    def events(self, kind: str) -> list[Event]:
        lines = self.output(self.round_start).split("\n")[:-1]
        rows = (line.split() for line in lines if line.startswith("chaos "))
        return [Event(int(row[1]), row[2], row[3:]) for row in rows if row[2] == kind]

    def first(self, kind: str) -> Event:
        eventually(lambda: self.events(kind) or self.has_ended())
        require(self.events(kind), f"a rank never said {kind}; its status is {self.process.poll()}")
        return self.events(kind)[0]


def require(condition: object, complaint: str) -> None:
    if not condition:
        raise AssertionError(complaint)


def pause(player: Player, seconds: float) -> None:
    player.stop()
    time.sleep(seconds)
    player.wake()


class Round:
    def __init__(self, seed: int, players: list[Player]) -> None:
        self.seed = seed
        self.dice = random.Random(seed)
        self.fault = FAULTS[seed % len(FAULTS)]
        # The ranks that do not pause must be a majority.
        fewest = 4 if self.fault == "kill and pause" else 3
        self.ranks = players[: self.dice.randint(fewest, MAX_RANKS)]
        self.victim, self.second = self.dice.sample(range(len(self.ranks)), 2)
        self.width = self.dice.choice([0, 2, 2, 3])
        self.pending = self.dice.random() < 0.4
        self.lost: set[int] = set()
        # This rank leads the shrink.
        self.paused = int(self.victim == 0) if self.fault == "kill and pause" else None

    def survivors(self) -> list[Player]:
        return [player for rank, player in enumerate(self.ranks) if rank not in self.lost]

    def play(self) -> float:
        """Returns the seconds from the fault to the last error."""
        self.start()
        began_ns = self.strike()
        errors = [player.first("error") for player in self.survivors()]
        for error in errors:
            self.check_error(error.words[0], int(error.words[1]), " ".join(error.words[2:]))
        for player in self.survivors():
            player.first("done")
        self.check_recovery()
        for player in self.survivors():
            player.tell("release")
        return (max(error.time_ns for error in errors) - began_ns) / 1e9

    def start(self) -> None:
        timeout_ms = 1000 * (STOP_TIMEOUT_S if self.fault in ("stop", "kill and pause") else 60)
        secret = secrets.token_hex(8)
        for player in self.ranks:
            player.first("idle")
        for rank, player in enumerate(self.ranks):
            batch = self.dice.randrange(4) if rank == self.victim else -1
            odd, last = (batch if self.fault == kind else -1 for kind in ("disagree", "throw"))
            work = f"{odd} {last} {self.width} {int(self.pending)} {secret}"
            player.round_start = len(player.output())
            player.tell(f"{self.seed} {rank} {len(self.ranks)} {timeout_ms} {work} 0 0 -")
        for player in self.ranks:
            player.first("ready")

    def strike(self) -> int:
        victim = self.ranks[self.victim]
        if self.fault == "disagree":
            return victim.first("disagrees").time_ns
        if self.dice.random() < 0.3:
            pause(self.dice.choice(self.ranks), self.dice.random() / 2)
        if self.fault == "throw":
            self.lost.add(self.victim)
            return victim.first("throws").time_ns
        time.sleep(self.dice.random() ** 2 / 5)
        began_ns = time.monotonic_ns()
        self.lost.add(self.victim)
        victim.stop() if self.fault == "stop" else victim.kill()
        if self.fault == "kill twice":
            time.sleep(self.dice.random() ** 2 / 8)
            self.lost.add(self.second)
            self.ranks[self.second].kill()
        if self.paused is not None:
            time.sleep(self.dice.random() ** 2 / 8)
            # The pause is about as long as the others wait for a rank that does not answer.
            patience_s = STOP_TIMEOUT_S + 0.05 * len(self.ranks)
            pause(self.ranks[self.paused], patience_s + self.dice.uniform(-0.2, 0.6))
        return began_ns

    def check_error(self, code: str, culprit: int, message: str) -> None:
        wanted = {"disagree": "mismatch", "stop": "timeout"}.get(self.fault, "peer_lost")
        # An exception that unwinds an unfinished request aborts its communicator.
        if self.fault == "throw" and self.pending and code == "aborted":
            wanted = code
        if (code, culprit) == ("timeout", self.paused):
            return
        require(code == wanted, f"the error is {code}, not {wanted}")
        if self.fault == "disagree":
            # Only a third rank can show which of two is wrong, and its answer may come too late.
            odd = self.ranks[self.victim].first("disagrees").words[0]
            require(f"rank {odd} is in" in message, "the odd call is not shown")
        else:
            require(culprit in self.lost, f"rank {culprit} is blamed")
            if self.width:
                process = f"rank {culprit} (process {self.ranks[culprit].process.pid} "
                require(process in message, "the culprit's process is not named")

    def check_recovery(self) -> None:
        if self.paused is not None and not self.ranks[self.paused].events("shrunk"):
            self.check_told(self.paused)
            self.lost.add(self.paused)
        told = [list(map(int, player.first("shrunk").words)) for player in self.survivors()]
        # The second rank to die may have joined the new communicator, which then fails on all.
        choices = [self.lost, *([{self.victim}] if self.fault == "kill twice" else [])]
        expected = []
        for left_out in choices:
            members = [rank for rank in range(len(self.ranks)) if rank not in left_out]
            expected.append(
                [[new, len(members)] for new, old in enumerate(members) if old not in self.lost]
            )
        require(told in expected, f"the new ranks and sizes are {told}")
        for player in self.survivors():
            for later in player.events("error")[1:]:
                cause = (later.words[0], int(later.words[1]))
                died = told != expected[0] and cause == ("peer_lost", self.second)
                require(died or cause == ("timeout", self.paused), f"then came {cause}")
        if self.fault == "stop":
            self.ranks[self.victim].wake()
            self.check_told(self.victim)
        if self.fault == "throw":
            self.ranks[self.victim].first("done")
        self.lost &= {self.victim, self.second} if self.fault == "kill twice" else {self.victim}
        if self.fault in ("stop", "throw"):
            self.lost.clear()

    def check_told(self, rank: int) -> None:
        self.ranks[rank].first("done")
        last = " ".join(self.ranks[rank].events("error")[-1].words)
        require("went on without" in last, f"rank {rank} was not told that it is left out")

    def transcript(self) -> str:
        title = f"seed {self.seed}: {self.fault}, rank {self.victim} of {len(self.ranks)}"
        title += f", width {self.width}, pending {self.pending}"
        return title + "".join(
            f"\n--- rank {rank}\n{player.output(player.round_start)}"
            for rank, player in enumerate(self.ranks)
        )


class GrowthRound(Round):
    def __init__(self, seed: int, players: list[Player]) -> None:
        super().__init__(seed, players)
        self.members = self.dice.randint(3, 5)
        self.ranks = players[: self.dice.randint(self.members + 2, MAX_RANKS)]
        first = self.members if "newcomer" in self.fault else 0
        last = len(self.ranks) if first else 1 if "rank 0" in self.fault else self.members
        self.victim = self.dice.randrange(first, last)
        self.lost = {self.victim}
        self.orders = ""

    def start_ranks(self, ranks: Iterable[int]) -> None:
        for rank in ranks:
            self.ranks[rank].tell(f"{self.seed} {rank} {self.orders}")

    def play(self) -> float:
        """Returns the seconds from the fault until the job is complete."""
        # A socket that is bound but does not listen keeps other programs from getting the port.
        with socket.socket() as port:
            port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            port.bind(("127.0.0.1", 0))
            timeout_ms = 1000 * (STOP_TIMEOUT_S if "stop" in self.fault else 60)
            self.orders = f"{self.members} {timeout_ms} -1 -1 0 0 {secrets.token_hex(8)} "
            self.orders += f"{len(self.ranks) - self.members} {self.victim} "
            self.orders += f"127.0.0.1:{port.getsockname()[1]}"
            return self.strike_and_check()

    def strike_and_check(self) -> float:
        for player in self.ranks:
            player.first("idle")
            player.round_start = len(player.output())
        self.start_ranks(range(self.members))
        for player in self.ranks[: self.members]:
            player.first("ready")
        # One newcomer comes only after the fault, so that the job is still growing then.
        newcomers = range(self.members, len(self.ranks))
        late = next(rank for rank in newcomers if rank != self.victim)
        self.start_ranks(rank for rank in newcomers if rank != late)
        victim = self.ranks[self.victim]
        time.sleep(self.dice.random() ** 2 / 8)
        began_ns = time.monotonic_ns()
        victim.stop() if "stop" in self.fault else victim.kill()
        self.start_ranks([late])

        ends = [player.first("grown") for player in self.survivors()]
        order = list(map(int, ends[0].words))
        rest = [rank for rank in range(len(self.ranks)) if rank != self.victim]
        kept = [rank for rank in rest if rank < self.members]
        require(all(end.words == ends[0].words for end in ends), "the ranks differ on their order")
        require(sorted(order) == rest and order[: len(kept)] == kept, f"the ranks are {order}")
        for player in self.survivors():
            player.tell("release")
        return (max(end.time_ns for end in ends) - began_ns) / 1e9


def play(program: str | Path, seeds: Iterable[int]) -> list[tuple[str, float]]:
    """Returns each round's fault, and the time to detect it."""

    def start_player() -> Player:
        # With more hardware queues each, this many processes would use up those of a GPU.
        env = {"CUDA_DEVICE_MAX_CONNECTIONS": "4"}
        # Blocks in malloc's cache, and the headers of its arenas, would count as in use.
        env["GLIBC_TUNABLES"] = "glibc.malloc.tcache_count=0:glibc.malloc.arena_max=1"
        return Player([program, "[chaos_rank]"], env)

    # Two spare processes start up while the others play.
    players = [start_player() for _ in range(MAX_RANKS + 2)]
    results = []
    try:
        for seed in seeds:
            grows = FAULTS[seed % len(FAULTS)] in GROWTH_FAULTS
            current = (GrowthRound if grows else Round)(seed, players)
            try:
                results.append((current.fault, current.play()))
            except AssertionError as error:
                raise AssertionError(f"{error}\n{current.transcript()}") from None
            for rank in current.lost:
                players.remove(current.ranks[rank])
                current.ranks[rank].close()
                players.append(start_player())
        for player in players:
            player.end_input()
        for player in players:
            eventually(player.has_ended)
            require(player.process.returncode == 0, player.output()[-4000:])
    finally:
        for player in players:
            player.close()
    return results


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="ccl-tests or ccl-gpu-tests")
    parser.add_argument("rounds", type=int)
    parser.add_argument("--seed", type=int, default=0, help="of the first round")
    parser.add_argument("--jobs", type=int, default=1, help="how many rounds to play at once")
    options = parser.parse_args()
    seeds = range(options.seed, options.seed + options.rounds)
    with ThreadPoolExecutor(options.jobs) as pool:
        shares = [seeds[index :: options.jobs] for index in range(options.jobs)]
        jobs = [pool.submit(play, options.program, share) for share in shares]
    if failures := [job.exception() for job in jobs if job.exception()]:
        print(*(f"FAILED: {type(one).__name__}: {one}" for one in failures), sep="\n\n")
        return 1
    results = [row for job in jobs for row in job.result()]
    print(f"{len(results)} rounds passed.")
    print(f"Seconds to detect the fault, or to grow, with a timeout of {STOP_TIMEOUT_S} s:")
    for fault in dict.fromkeys(FAULTS):
        if times := sorted(seconds for kind, seconds in results if kind == fault):
            median = statistics.median(times)
            print(f"{fault}: {len(times)} rounds, median {median:.3f}, longest {times[-1]:.3f}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
