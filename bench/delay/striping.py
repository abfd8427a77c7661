#!/usr/bin/env python3
"""Times all-reduce in ccl and in Open MPI's TCP, between two hosts with rate-limited links.

Each host is a network namespace, and each link a veth pair with a token bucket at both ends. Both
libraries run in the same processes, take turns, and may use every link. All of it lives in a user
namespace and reaches nothing else.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

HOSTS = ["node0", "node1"]
# mpirun starts its daemon on the other host through this, in place of ssh.
AGENT = """#!/bin/sh
host=$1
shift
exec ip netns exec "$host" unshare --uts sh -c "hostname $host; $*"
"""


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("compare", type=Path, help="the path of ccl-compare-cpu")
    parser.add_argument(
        "--networks",
        nargs="+",
        default=["1000", "1000,1000", "100,1000", "100,1000,1000", "500,1000", "1000/250"],
        help="the Mb/s of each link of a network; after a slash, the most for one connection",
    )
    parser.add_argument("--sizes", default="8,4K,1M,16M", help="the bytes of each all-reduce")
    parser.add_argument("--libraries", default="ccl,mpi", help="the libraries that take turns")
    parser.add_argument("--rounds", type=int, default=5, help="the median of these is shown")
    parser.add_argument("--calls", type=int, default=200, help="the most calls in a round")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.compare.is_file():
        parser.error(f"{options.compare} is not a file")
    options.compare = options.compare.resolve()
    return options


def run(*commands: str) -> None:
    for command in commands:
        subprocess.run(command.split(), check=True)


def limit(host: str, device: str, link: str) -> None:
    rate, _, connection_rate = link.partition("/")
    tc = f"tc -n {host}"
    # The bucket holds a millisecond of traffic, or the largest packet.
    burst = max(int(rate) * 125, 70_000)
    if not connection_rate:
        run(f"{tc} qdisc add dev {device} root tbf rate {rate}mbit burst {burst} latency 20ms")
        return
    # Connections are hashed into classes by their ports, as onto the cables of a bond.
    rates = f"rate {connection_rate}mbit burst {burst} quantum 60000"
    classes = int(rate) // int(connection_rate)
    run(f"{tc} qdisc add dev {device} root handle 1: htb")
    for index in range(classes):
        run(f"{tc} class add dev {device} parent 1: classid 1:{index + 1:x} htb {rates}")
    cases = ", ".join(f"{index} : 1:{index + 1:x}" for index in range(classes))
    rules = (
        "add table ip bond; add chain ip bond out { type filter hook postrouting priority 0; }; "
        f"add rule ip bond out oifname {device} meta priority set "
        f"jhash tcp sport . tcp dport mod {classes} map {{ {cases} }}"
    )
    subprocess.run(["ip", "netns", "exec", host, "nft", rules], check=True)


def build(network: str) -> None:
    """Host h is at 10.<link + 1>.0.<h + 1> on eth<link>."""
    for host in HOSTS:
        run(f"ip netns add {host}", f"ip -n {host} link set lo up")
    for number, link in enumerate(network.split(",")):
        device = f"eth{number}"
        run(f"ip -n node0 link add {device} type veth peer name {device} netns node1")
        for index, host in enumerate(HOSTS):
            run(f"ip -n {host} link set {device} addrgenmode none")
            run(f"ip -n {host} addr add 10.{number + 1}.0.{index + 1}/24 dev {device}")
            run(f"ip -n {host} link set {device} up")
            limit(host, device, link)
    # The kernel reports the carrier a moment later.
    wait = "while ip link show type veth | grep state | grep -qv 'state UP'; do sleep 0.02; done"
    for host in HOSTS:
        subprocess.run(["ip", "netns", "exec", host, "sh", "-c", wait], check=True)


def measure(options: argparse.Namespace, agent: Path) -> dict[tuple[int, str], float]:
    """Returns the microseconds for each size and library."""
    settings = {"pml": "ob1", "btl": "self,tcp", "plm_rsh_agent": str(agent)}
    command = ["mpirun.openmpi", "--allow-run-as-root", "--bind-to", "none", "-H", ",".join(HOSTS)]
    command += [word for name, value in settings.items() for word in ("--mca", name, value)]
    command += [str(options.compare), "--workloads", "all_reduce", "--sizes", options.sizes]
    command += ["--libraries", options.libraries, "--rounds", str(options.rounds)]
    command += ["--calls", str(options.calls)]
    output = subprocess.run(
        [agent, HOSTS[0], *command],
        env={"PATH": os.environ["PATH"], "HOME": str(agent.parent), "TMPDIR": str(agent.parent)},
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    ).stdout
    records = [json.loads(line) for line in output.splitlines() if '"samples"' in line]
    return {(r["size"], r["library"]): statistics.median(r["samples"]) for r in records}


def main() -> None:
    options = parse_arguments()
    if not options.inside:
        os.environ["PATH"] += ":/usr/sbin:/sbin"
        unshare = ["unshare", "--user", "--map-root-user", "--net", "--mount"]
        os.execvp("unshare", [*unshare, sys.executable, *sys.argv, "--inside"])
    run("mount -t tmpfs none /run")
    with tempfile.TemporaryDirectory() as folder:
        agent, names = Path(folder, "agent"), Path(folder, "hosts")
        agent.write_text(AGENT)
        agent.chmod(0o755)
        names.write_text("127.0.0.1 localhost\n10.1.0.1 node0\n10.1.0.2 node1\n")
        run(f"mount --bind {names} /etc/hosts")
        print(f"{'links (Mb/s)':16}{'bytes':>10}{'library':>9}{'us':>12}{'Mb/s':>9}")
        for network in options.networks:
            build(network)
            for (size, library), time in measure(options, agent).items():
                rate = 8 * size / time
                print(f"{network:16}{size:10}{library:>9}{time:12.1f}{rate:9.0f}", flush=True)
            run(*(f"ip netns delete {host}" for host in HOSTS))


if __name__ == "__main__":
    main()
