"""usage: slow_switch.py MILLISECONDS NAME...

Makes an interface of each name, and passes frames between them that much later. Many kernels are
built without netem, which would do the same.
"""

import contextlib
import fcntl
import os
import select
import struct
import sys
import time
from collections import deque

TUNSETIFF = 0x400454CA
TAP_WITHOUT_PREFIX = 0x1002


def open_tap(name: str) -> int:
    tap = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(tap, TUNSETIFF, struct.pack("16sH22x", name.encode(), TAP_WITHOUT_PREFIX))
    return tap


def relay(taps: list[int], delay: float) -> None:
    homes: dict[bytes, int] = {}
    waiting: deque[tuple[float, int, bytes]] = deque()
    while True:
        patience = max(waiting[0][0] - time.monotonic(), 0) if waiting else None
        for tap in select.select(taps, [], [], patience)[0]:
            frame = os.read(tap, 1 << 16)
            homes[frame[6:12]] = tap
            targets = [homes[frame[:6]]] if frame[:6] in homes else set(taps) - {tap}
            waiting.extend((time.monotonic() + delay, target, frame) for target in targets)
        while waiting and waiting[0][0] <= time.monotonic():
            _, target, frame = waiting.popleft()
            # An interface that is still down refuses it.
            with contextlib.suppress(OSError):
                os.write(target, frame)


if __name__ == "__main__":
    ports = [open_tap(name) for name in sys.argv[2:]]
    print("up", flush=True)
    relay(ports, float(sys.argv[1]) / 1000)
