#!/usr/bin/env python3
"""Times each algorithm with ccl-perf, between hosts that are joined by a slow network.

Each rank has a network namespace of its own. A switch delays every packet, and a token bucket
limits what each rank sends. All of it lives in a user namespace and reaches nothing else.
"""

import argparse
import contextlib
import json
import os
import re
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Row = dict[str, Any]

SWITCH = Path(__file__).resolve().parents[2] / "tests/faults/slow_switch.py"
ALGORITHMS = {
    "all_reduce": ["ring", "tree", "recursive_doubling", "halving_doubling", "auto"],
    "all_gather": ["ring", "bruck", "auto"],
    "reduce_scatter": ["ring", "bruck", "auto"],
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("perf", type=Path, help="the path of ccl-perf or ccl-perf-cpu")
    parser.add_argument("--ranks", type=int, default=32, choices=range(2, 255), metavar="N")
    parser.add_argument("--delay", type=float, default=10, help="one way, in milliseconds")
    parser.add_argument("--rate", default="50mbit", help="what each rank can send, as tc writes it")
    parser.add_argument("--sizes", default="-b 1K -e 128K -f 128", help="as ccl-perf's flags")
    parser.add_argument("--iters", type=int, default=5, help="timed calls for each size")
    parser.add_argument("--collectives", nargs="+", choices=ALGORITHMS, default=list(ALGORITHMS))
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.perf.is_file():
        parser.error(f"{options.perf} is not a file")
    options.perf = options.perf.resolve()
    return options


def address(rank: int) -> str:
    return f"10.1.0.{rank + 1}"


def mac(rank: int) -> str:
    return f"02:00:00:00:00:{rank + 1:02x}"


def batch(program: list[str], commands: list[str]) -> None:
    subprocess.run([*program, "-batch", "-"], input="\n".join(commands), text=True, check=True)


@contextlib.contextmanager
def child(command: list[str], env: dict[str, str]) -> Iterator[subprocess.Popen[str]]:
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def network(options: argparse.Namespace) -> Iterator[None]:
    """Rank r is on eth0 in the namespace node<r>."""
    ranks = range(options.ranks)
    subprocess.run(["mount", "-t", "tmpfs", "none", "/run"], check=True)
    taps = [f"tap{rank}" for rank in ranks]
    with child([sys.executable, str(SWITCH), str(options.delay), *taps], {}) as switch:
        if switch.stdout is None or switch.stdout.readline() != "up\n":
            sys.exit("the switch did not start; it needs /dev/net/tun")
        for rank in ranks:
            node = f"node{rank}"
            batch(["ip"], [f"netns add {node}", f"link set {taps[rank]} netns {node}"])
            setup = [
                f"link set {taps[rank]} name eth0 mtu 9000 address {mac(rank)} addrgenmode none",
                "link set eth0 up",
                "link set lo up",
                f"addr add {address(rank)}/24 dev eth0",
                # All namespaces share one limit on learnt neighbours, which many ranks would reach.
                *(f"neigh add {address(peer)} lladdr {mac(peer)} dev eth0" for peer in ranks),
            ]
            batch(["ip", "-n", node], setup)
            bucket = f"tbf rate {options.rate} burst 20k limit 8m"
            batch(["tc", "-n", node], [f"qdisc add dev eth0 root {bucket}"])
        yield


def run_job(options: argparse.Namespace, collective: str, algorithm: str, log: Path) -> list[Row]:
    """Returns ccl-perf's rows. Rank 0 traces its calls into `log`."""
    command = [str(options.perf), collective, *options.sizes.split(), "--json"]
    command += ["--iters", str(options.iters), "--warmup_iters", "2", "--timeout", "120"]
    shared = {
        "PATH": os.environ["PATH"],
        "CCL_ALGO": algorithm,
        "CCL_COMM_ID": f"{address(0)}:29500",
        "CCL_SECRET": secrets.token_hex(),
        "CCL_SIZE": str(options.ranks),
        "CCL_SOCKET_IFNAME": "eth0",
    }
    with contextlib.ExitStack() as stack:
        ranks = []
        for rank in range(options.ranks):
            env = shared | {"CCL_RANK": str(rank), "CCL_HOSTID": f"node{rank}"}
            if rank == 0:
                env |= {"CCL_DEBUG": "TRACE", "CCL_DEBUG_FILE": str(log)}
            in_namespace = ["ip", "netns", "exec", f"node{rank}", *command]
            ranks.append(stack.enter_context(child(in_namespace, env)))
        outputs = [rank.communicate()[0] for rank in ranks]
    if any(rank.returncode != 0 for rank in ranks):
        sys.exit(f"{collective} failed under CCL_ALGO={algorithm}\n{outputs[0]}")
    return list(json.loads(outputs[0])["results"])


def measure(options: argparse.Namespace) -> None:
    print(f"{options.ranks} ranks, {options.delay} ms one way, {options.rate} for each rank")
    print(f"{'collective':16}{'CCL_ALGO':20}{'bytes':>9}{'ms':>9}{'in place':>10}  ran")
    for collective in options.collectives:
        for algorithm in ALGORITHMS[collective]:
            with tempfile.TemporaryDirectory() as folder:
                log = Path(folder, "trace")
                rows = run_job(options, collective, algorithm, log)
                trace = log.read_text()
            for row in rows:
                ran = re.findall(rf"{collective}\({row['count']} x float32.* by (.*)", trace)[0]
                apart, in_place = (row[k]["time_us"] / 1000 for k in ("out_of_place", "in_place"))
                times = f"{row['size']:9}{apart:9.1f}{in_place:10.1f}"
                print(f"{collective:16}{algorithm:20}{times}  {ran}", flush=True)


def main() -> None:
    options = parse_arguments()
    if not options.inside:
        os.environ["PATH"] += ":/usr/sbin:/sbin"
        unshare = ["unshare", "--user", "--map-root-user", "--net", "--mount"]
        os.execvp("unshare", [*unshare, sys.executable, *sys.argv, "--inside"])
    with network(options):
        measure(options)


if __name__ == "__main__":
    main()
