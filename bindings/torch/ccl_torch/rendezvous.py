"""ccl's bootstrap, through one of PyTorch's stores."""

import contextlib
import json
import secrets
import time
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist

# A rank's offer in hexadecimal, or the reason why the ranks cannot join.
Message = dict[str, Any]


class Rendezvous:
    """Gives each rank the offers of all ranks. Use it as a context around the whole of joining.

    A store may hold the keys of an earlier group with the same name, even of one whose ranks were
    killed while they joined. Rank 0 therefore opens a session with a random number, which is part
    of all other keys. The ranks poll, since Ctrl-C cannot end a store's own waits.
    """

    def __init__(
        self,
        store: dist.Store,
        rank: int,
        size: int,
        timeout: timedelta,
        global_ranks: Sequence[int],
    ) -> None:
        self._store = store
        self._rank = rank
        self._size = size
        self._timeout = timeout.total_seconds()
        self._global_ranks = global_ranks
        self._session = 0
        self._has_begun = False

    def __enter__(self) -> "Rendezvous":
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        if error is None and self._rank == 0:
            # All ranks have joined, so they have read these.
            self._store.delete_key(self._key("answer"))
            self._store.delete_key("ccl/session")
        elif isinstance(error, Exception) and not self._has_begun:
            with contextlib.suppress(RuntimeError):
                self._meet({"error": f"{self._name([self._rank])} could not join: {error}"})

    def exchange(self, offer: bytes) -> list[bytes]:
        answer = self._meet({"offer": offer.hex()})
        if "error" in answer:
            raise dist.DistBackendError(f"ccl: {answer['error']}")
        return [bytes.fromhex(offer) for offer in answer["offers"]]

    def _meet(self, own: Message) -> Message:
        self._has_begun = True
        return self._lead(own) if self._rank == 0 else self._follow(own)

    def _lead(self, own: Message) -> Message:
        self._session = self._store.add("ccl/session", 1 + secrets.randbits(40))
        keys = [self._key(rank) for rank in range(1, self._size)]
        if any(self._store.check(keys) for _ in self._polls()):
            messages = [own, *(json.loads(self._store.get(key)) for key in keys)]
            errors = [message for message in messages if "error" in message]
            answer = errors[0] if errors else {"offers": [each["offer"] for each in messages]}
        else:
            answer = self._timed_out()
        # A rank that has the answer may at once look for the next session.
        self._store.delete_key("ccl/session")
        self._store.set(self._key("answer"), json.dumps(answer))
        for key in keys:
            self._store.delete_key(key)
        return answer

    def _follow(self, own: Message) -> Message:
        for _ in self._polls():
            if self._session != 0 and self._store.check([self._key("answer")]):
                answer: Message = json.loads(self._store.get(self._key("answer")))
                return answer
            # This reads the number without waiting for it.
            session = self._store.add("ccl/session", 0)
            if session not in (0, self._session):
                self._session = session
                self._store.set(self._key(self._rank), json.dumps(own))
        return self._timed_out()

    def _polls(self) -> Iterator[None]:
        start = time.monotonic()
        yield
        while (waited := time.monotonic() - start) < self._timeout or self._timeout == 0:
            time.sleep(min(0.0002 + waited / 10, 0.1))
            yield

    def _timed_out(self) -> Message:
        others = range(1, self._size) if self._session != 0 else []
        missing = [rank for rank in others if not self._store.check([self._key(rank)])]
        return {"error": f"{self._name(missing or [0])} did not join within {self._timeout:g} s"}

    def _key(self, name: int | str) -> str:
        return f"ccl/{self._session}/{name}"

    def _name(self, ranks: Sequence[int]) -> str:
        numbers = [self._global_ranks[rank] for rank in ranks] if self._global_ranks else ranks
        return f"rank{'s' if len(ranks) > 1 else ''} {', '.join(map(str, numbers))}"
