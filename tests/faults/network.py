"""Hosts made of namespaces, on networks that reach nothing else."""

import subprocess
import sys
import tempfile
from pathlib import Path

from tests.faults.job import Child, FaultCase, eventually

TOOLS_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"


class Host:
    """Its namespaces last as long as the process that holds them."""

    def __init__(self, case: FaultCase, unshare: list[str]) -> None:
        self.case = case
        holder = Child([*unshare, "--net", "--uts", "--mount", "sh", "-c", "echo up; exec cat"], {})
        case.addCleanup(holder.close)
        eventually(lambda: holder.output() or holder.has_ended())
        if holder.output() != "up\n":
            case.skipTest(f"no namespaces: {holder.output().strip()}")
        self.pid = holder.process.pid
        self.enter = [
            "nsenter",
            f"--target={self.pid}",
            "--preserve-credentials",
            *(f"--{kind}" for kind in ("user", "net", "uts", "mount")),
        ]
        self.run("ip link set lo up")

    def run(self, script: str) -> str:
        finished = subprocess.run(
            [*self.enter, "sh", "-ec", script],
            env={"PATH": TOOLS_PATH},
            capture_output=True,
            text=True,
            timeout=60,
            check=False,
        )
        if (
            "Unknown device type" in finished.stderr
            or "not supported" in finished.stderr
            or finished.returncode == 127
        ):
            self.case.skipTest(f"this system cannot build the network: {finished.stderr.strip()}")
        self.case.assertEqual(finished.returncode, 0, f"{script}\n{finished.stderr}")
        return finished.stdout

    def add_dead_end(self, name: str, address: str, up: bool = True) -> None:
        """An interface that leads nowhere, as docker0 does."""
        self.run(f"ip link add name {name} type veth peer name {name}-end")
        self.run(f"ip addr add {address} dev {name}")
        if up:
            self.run(f"ip link set {name}-end up; ip link set {name} up")

    def drop(self, match: str = 'iifname != "lo"') -> None:
        """Drops the packets that arrive and match, without a word to their senders."""
        self.filter(f"{match} drop")

    def filter(self, rule: str) -> None:
        self.run(
            "nft add table inet cut; "
            "nft add chain inet cut in '{ type filter hook input priority 0; }'; "
            f"nft 'add rule inet cut in {rule}'"
        )

    def limit_rate(self, interface: str, rate: str) -> None:
        self.run(f"tc qdisc add dev {interface} root tbf rate {rate} burst 20k limit 1m")

    def sent_bytes(self) -> dict[str, int]:
        lines = Path(f"/proc/{self.pid}/net/dev").read_text().splitlines()[2:]
        return {line.split(":")[0].strip(): int(line.split(":")[1].split()[8]) for line in lines}

    def heal(self) -> None:
        self.run("nft delete table inet cut")

    def set_hosts_file(self, contents: str) -> None:
        scratch = tempfile.TemporaryDirectory()
        self.case.addCleanup(scratch.cleanup)
        Path(scratch.name, "hosts").write_text(contents)
        self.run(f"mount --bind {scratch.name}/hosts /etc/hosts")


class Lab:
    def __init__(self, case: FaultCase) -> None:
        self.case = case
        self.hub = Host(case, ["unshare", "--user", "--map-root-user"])
        self.switches: set[str] = set()
        self.ports = 0

    def host(self, name: str) -> Host:
        host = Host(self.case, [*self.hub.enter, "unshare"])
        host.run(f"echo {name} > /proc/sys/kernel/hostname || hostname {name}")
        return host

    def plug(self, host: Host, interface: str, address: str, switch: str = "lan") -> None:
        if switch not in self.switches:
            self.switches.add(switch)
            self.hub.run(f"ip link add name {switch} up type bridge")
        self.ports += 1
        port = f"port{self.ports}"
        self.hub.run(
            f"ip link add name {port} type veth peer name {interface} netns {host.pid}; "
            f"ip link set {port} master {switch} up"
        )
        flags = "nodad" if ":" in address else ""
        host.run(f"ip addr add {address} dev {interface} {flags}; ip link set {interface} up")
        # The kernel reports the carrier a moment later.
        host.run(f"until ip link show {interface} | grep -q 'state UP'; do sleep 0.02; done")

    def cluster(self, count: int) -> list[Host]:
        """Host i is node<i>, at 10.1.0.<i + 1> on eth0."""
        hosts = [self.host(f"node{index}") for index in range(count)]
        for index, host in enumerate(hosts):
            self.plug(host, "eth0", f"10.1.0.{index + 1}/24")
        return hosts

    def container(self, host: Host, name: str) -> Host:
        """It is at 172.17.0.2 on the host's bridge, and reaches the others through NAT."""
        inner = self.host(name)
        host.run(
            f"ip link add name docker0 up type veth peer name eth0 netns {inner.pid}; "
            "ip addr add 172.17.0.1/16 dev docker0; echo 1 > /proc/sys/net/ipv4/ip_forward; "
            "nft 'add table ip nat; "
            "add chain ip nat out { type nat hook postrouting priority 100; }; "
            "add rule ip nat out ip saddr 172.17.0.2 masquerade'"
        )
        inner.run(
            "ip addr add 172.17.0.2/16 dev eth0; ip link set eth0 up; "
            "ip route add default via 172.17.0.1; "
            "until ip link show eth0 | grep -q 'state UP'; do sleep 0.02; done"
        )
        return inner

    def distant_cluster(self, count: int, delay_ms: int) -> list[Host]:
        """Like `cluster`, but every packet takes that long."""
        taps = [f"tap{index}" for index in range(count)]
        program = [sys.executable, str(Path(__file__).with_name("slow_switch.py")), str(delay_ms)]
        switch = Child([*self.hub.enter, *program, *taps], {})
        self.case.addCleanup(switch.close)
        eventually(lambda: switch.output() or switch.has_ended())
        if switch.output() != "up\n":
            self.case.skipTest("this system has no TAP devices to delay packets with")
        hosts = [self.host(f"node{index}") for index in range(count)]
        for index, (host, tap) in enumerate(zip(hosts, taps, strict=True)):
            self.hub.run(f"ip link set {tap} netns {host.pid}")
            host.run(f"ip link set {tap} name eth0 mtu 9000; ip link set eth0 up")
            host.run(f"ip addr add 10.1.0.{index + 1}/24 dev eth0")
        return hosts
