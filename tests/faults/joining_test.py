"""Ranks that find their root through translated addresses, late names, proxies and launchers."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from scripts.process import ROOT
from tests.faults.job import Child, FaultCase, Job, eventually
from tests.faults.network import TOOLS_PATH, Host, Lab

# Accepts for a server that is not there, as a service mesh does, and forwards once it is.
PROXY = """
import select, socket, sys, threading
def serve(client):
    try:
        server = socket.create_connection(("10.1.0.1", 2000))
    except OSError:
        print("no server", flush=True)
        if sys.argv[1] == "silent":
            threading.Event().wait()
        if sys.argv[1] == "http":
            client.sendall(b"HTTP/1.1 503 Service Unavailable\\r\\n\\r\\n")
        return client.close()
    with client, server:
        while data := (ready := select.select([client, server], [], [])[0][0]).recv(65536):
            (server if ready is client else client).sendall(data)
listener = socket.create_server(("10.1.0.3", 2000))
print("up", flush=True)
while True:
    threading.Thread(target=serve, args=(listener.accept()[0],)).start()
"""


def sockets_of(host: Host, *options: str) -> str:
    command = [*host.enter, "ss", "--no-header", "--numeric", "--tcp", *options]
    return subprocess.check_output(command, env={"PATH": TOOLS_PATH}, text=True)


class JoiningCase(FaultCase):
    """The ranks have default settings and no CCL_SECRET. All hosts share a home folder."""

    def setUp(self) -> None:
        self.lab = Lab(self)
        self.home = self.folder()
        self.defaults = {"CCL_SOCKET_IFNAME": "", "CCL_SECRET": "", "HOME": str(self.home)}

    def folder(self) -> Path:
        scratch = tempfile.TemporaryDirectory()
        self.addCleanup(scratch.cleanup)
        return Path(scratch.name)

    def job(self, size: int, **env: str) -> Job:
        return Job(self, size, "host", **{**self.defaults, **env})

    def launch(self, hosts: list[Host], *roots: str, steps: str = "sum:5", **env: str) -> Job:
        """A rank on each host, with its own spelling of the root's host, or all with the same."""
        job = self.job(len(hosts), **env)
        for rank, host in enumerate(hosts):
            job.start_rank(rank, steps, host.enter, CCL_COMM_ID=f"{roots[rank % len(roots)]}:2000")
        return job

    def torchrun(self, hosts: list[Host], *masters: str, steps: str = "sum:5", **env: str) -> Job:
        variables = {"WORLD_SIZE": str(len(hosts)), "LOCAL_WORLD_SIZE": "1", "MASTER_PORT": "29500"}
        job = self.job(len(hosts), **{**variables, **env})
        for rank, host in enumerate(hosts):
            master = masters[rank % len(masters)]
            job.spawn(rank, f"launched {steps}", host.enter, RANK=str(rank), MASTER_ADDR=master)
        return job

    def names(self, hosts: list[Host], entries: str = "") -> Path:
        """Returns the hosts' /etc/hosts. Nothing else answers for a name."""
        path = self.folder() / "hosts"
        path.write_text(f"127.0.0.1 localhost\n{entries}")
        for host in hosts:
            host.run(f"mount --bind {path} /etc/hosts")
        return path


class Addresses(JoiningCase):
    under_sanitizers = True

    def test_a_service_address_that_only_other_hosts_can_use(self) -> None:
        hosts = self.lab.cluster(2)
        hosts[1].run(
            "ip route add default via 10.1.0.1; nft 'add table ip nat; "
            "add chain ip nat out { type nat hook output priority -100; }; "
            "add rule ip nat out ip daddr 10.96.0.5 tcp dport { 80, 2000 } dnat to 10.1.0.1:2000'"
        )
        self.launch(hosts * 2, "10.96.0.5", steps="churn:2").succeed()
        self.launch([hosts[0]] * 2, "10.96.0.5").succeed()
        job = self.job(2)
        job.start_rank(0, "sum:5", hosts[0].enter, CCL_COMM_ID="10.1.0.1:2000")
        job.start_rank(1, "sum:5", hosts[1].enter, CCL_COMM_ID="10.96.0.5:80")
        job.succeed()
        # From rank 0's own host, packets for that address now vanish.
        hosts[0].run("ip route add default via 10.1.0.2")
        self.launch(hosts * 2, "10.96.0.5", CCL_SOCKET_IFNAME="eth0").succeed()

    def test_ranks_know_the_root_by_different_addresses_and_families(self) -> None:
        hosts = self.lab.cluster(3)
        for index, host in enumerate(hosts):
            self.lab.plug(host, "eth1", f"fd00::{index + 1}/64", "second")
        self.launch(hosts, "10.1.0.1", "[fd00::1]", "10.1.0.1").succeed()
        self.launch(hosts, "0.0.0.0", "10.1.0.1", "[fd00::1]").succeed()
        self.torchrun(hosts, "fd00::1", "10.1.0.1", "fd00::1").succeed()
        self.launch([hosts[0]] * 2, "127.0.0.1", "[::1]").succeed()

    def test_rank_0_is_told_localhost(self) -> None:
        hosts = self.lab.cluster(2)
        self.torchrun(hosts, "localhost", "10.1.0.1").succeed()
        # Here nothing tells rank 0 that the job has other hosts.
        jobs = [
            self.torchrun(hosts, "127.0.0.1", "10.1.0.1", LOCAL_WORLD_SIZE="", CCL_TIMEOUT="12"),
            self.launch(hosts, "localhost", "10.1.0.1", CCL_TIMEOUT="12"),
        ]
        for job in jobs:
            job.succeed()

    def test_rank_0_is_told_localhost_and_cannot_dial_the_other_host(self) -> None:
        a, b = self.lab.cluster(2)
        b.drop("iifname eth0 tcp flags == syn")
        steps = "sum:5 split second second.sum:5"
        roots = ("localhost", "localhost", "10.1.0.1")
        jobs = [
            self.launch([a, a, b], *roots, steps=steps, CCL_TIMEOUT="12"),
            self.torchrun([a, a, b], *roots, steps=steps, LOCAL_WORLD_SIZE="", CCL_SECRET="shared"),
        ]
        for job in jobs:
            job.succeed()

    def test_a_root_on_loopback_admits_no_other_host_without_a_secret(self) -> None:
        hosts = self.lab.cluster(2)
        job = self.job(2, CCL_TIMEOUT="12")
        job.start_rank(0, "sum:5", hosts[0].enter, CCL_COMM_ID="localhost:2000")
        stranger = {"CCL_COMM_ID": "10.1.0.1:2000", "HOME": str(self.folder())}
        job.start_rank(1, "sum:5", hosts[1].enter, **stranger)
        job.hear([1], "mismatch .*10.1.0.1:2000 belongs to another job")
        job.start_rank(1, "sum:5", hosts[0].enter, CCL_COMM_ID="localhost:2000")
        job.succeed()

    def test_a_job_on_one_host_opens_no_port_to_others(self) -> None:
        host = self.lab.cluster(1)[0]
        job = self.job(2, CCL_COMM_ID="localhost:2000")
        job.start_rank(0, "ready pause", host.enter)
        self.assertTrue(eventually(lambda: ":2000 " in sockets_of(host, "--listening")))
        listeners = sockets_of(host, "--listening")
        job.start_rank(1, "ready pause", host.enter)
        job.ready()
        for line in (listeners + sockets_of(host, "--listening")).splitlines():
            self.assertRegex(line.split()[3], r"^(127\.0\.0\.1|\[::1\]):")

    def test_the_interface_setting_keeps_the_root_off_other_networks(self) -> None:
        host = self.lab.cluster(1)[0]
        self.lab.plug(host, "public0", "192.0.2.1/24", "public")
        job = self.job(2, CCL_COMM_ID="10.96.0.5:2000", CCL_SOCKET_IFNAME="eth0")
        job.start_rank(0, "", host.enter)
        self.assertTrue(eventually(lambda: ":2000 " in sockets_of(host, "--listening")))
        for line in sockets_of(host, "--listening").splitlines():
            self.assertRegex(line.split()[3], r"^10\.1\.0\.1:")

    def test_rank_0_is_not_on_the_host_that_the_address_names(self) -> None:
        hosts = self.lab.cluster(3)
        self.torchrun([*hosts, *hosts[:2]], "10.1.0.2", steps="churn:2").succeed()

    def test_a_rank_does_not_join_another_jobs_root_on_its_own_host(self) -> None:
        hosts = self.lab.cluster(2)
        jobs = [self.job(2, CCL_COMM_ID=f"10.1.0.{index + 1}:2000") for index in range(2)]
        jobs[0].start_rank(0, "sum:5", hosts[0].enter)
        jobs[1].start_rank(1, "sum:7", hosts[0].enter, CCL_TIMEOUT="1")
        jobs[1].hear([1], "timeout by 0")
        jobs[0].start_rank(1, "sum:5", hosts[1].enter)
        jobs[0].succeed()

    def test_a_rank_0_away_from_its_root_takes_no_rank_of_its_hosts_job(self) -> None:
        a, b, c = self.lab.cluster(3)
        at_a, at_b = (self.job(2, CCL_COMM_ID=f"10.1.0.{host}:2000") for host in (1, 2))
        at_b.start_rank(0, "sum:7", a.enter)
        self.assertTrue(eventually(lambda: ":2000 " in sockets_of(a, "--listening")))
        at_a.start_rank(1, "sum:5", c.enter)
        self.assertTrue(eventually(lambda: "10.1.0.3" in sockets_of(a, "--all") or at_a.output()))
        at_a.start_rank(0, "sum:5", a.enter)
        at_b.start_rank(1, "sum:7", b.enter)
        at_a.succeed()
        at_b.succeed()

    def test_only_rank_0_is_told_a_translated_address(self) -> None:
        self.launch(self.lab.cluster(2), "10.96.0.5", "10.1.0.1").succeed()

    def test_jobs_that_derive_one_port_of_the_range_take_turns(self) -> None:
        a, b = self.lab.cluster(2)
        shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "10.1.0.1", "CCL_PORT_RANGE": "30001-30007"}
        first = self.job(2, MASTER_PORT="29500", **shared)
        second = self.job(2, MASTER_PORT="29600", **shared)
        first.spawn(0, "launched sum:5", a.enter, RANK="0")
        self.assertTrue(eventually(lambda: ":30007 " in sockets_of(a, "--listening")))
        for rank, host in enumerate((a, b)):
            second.spawn(rank, "launched sum:7", host.enter, RANK=str(rank))
        # Rank 1 comes later than the 2 s for which any other port may be taken.
        first.spawn(
            1, "launched sum:5", [*b.enter, "sh", "-c", 'sleep 3; exec "$@"', "-"], RANK="1"
        )
        first.succeed()
        second.succeed()

    def test_an_id_counts_for_more_than_the_setting(self) -> None:
        hosts = self.lab.cluster(2)
        self.names(hosts, "10.1.0.2 other\n")
        job = self.job(2, CCL_COMM_ID="10.1.0.1:2000")
        job.spawn(0, "threads:0:1:2 sum:5", hosts[0].enter)
        job.hear([0], "id .* made")
        words = f"threads:1:1:2:{job.output().split()[3]} sum:5"
        job.spawn(1, words, hosts[1].enter, CCL_COMM_ID="other:2000", CCL_TIMEOUT="10")
        job.succeed(0)

    def test_a_leftover_rank_on_the_roots_host_does_not_keep_the_port(self) -> None:
        hosts = self.lab.cluster(2)
        old = self.job(2, CCL_COMM_ID="10.1.0.1:2000", CCL_SECRET="old")
        old.start_rank(1, "sum:5", hosts[0].enter)
        self.assertTrue(eventually(lambda: ":2000 " in sockets_of(hosts[0], "--listening")))
        self.launch(hosts, "10.1.0.1", CCL_SECRET="new").succeed()

    def test_a_derived_port_is_in_the_port_range(self) -> None:
        hosts = self.lab.cluster(2)
        for host in hosts:
            host.drop("iifname eth0 tcp flags == syn tcp dport != 30001-30008")
        self.torchrun(hosts * 2, "10.1.0.1", CCL_PORT_RANGE="30001-30008").succeed()

    def test_a_proxy_accepts_for_a_root_that_is_not_there_yet(self) -> None:
        hosts = self.lab.cluster(3)
        for manner in ("close", "http", "silent"):
            proxy = Child([*hosts[2].enter, sys.executable, "-c", PROXY, manner], {})
            self.addCleanup(proxy.close)
            self.assertTrue(eventually(proxy.output))
            job = self.job(2, CCL_COMM_ID="10.1.0.3:2000")
            job.start_rank(1, "sum:5", hosts[1].enter)
            self.assertTrue(eventually(lambda: "no server" in proxy.output()))  # noqa: B023
            job.start_rank(0, "sum:5", hosts[0].enter)
            job.succeed()
            proxy.kill()
            proxy.process.wait()

    def test_a_failure_says_what_was_tried(self) -> None:
        hosts = self.lab.cluster(3)
        self.names(hosts, "10.1.0.1 pair\n10.9.0.1 pair\n")
        job = self.launch(hosts, "10.96.0.5", "absent", "pair", CCL_TIMEOUT="2")
        job.end()
        job.hear([1], "timeout by 0: .*absent:2000.* the name absent does not resolve")
        job.hear([0, 2], r"timeout by 1: rank 1 did not join .* the root listens at \S+:2000")
        job = self.job(2, CCL_TIMEOUT="1")
        job.start_rank(0, "", hosts[1].enter, CCL_COMM_ID="10.96.0.5:2000")
        job.start_rank(1, "", hosts[2].enter, CCL_COMM_ID="pair:2000")
        job.hear([0], "timeout by 1: .* port 2000 of this host.*10.96.0.5:2000: Network is unreach")
        job.hear([1], "timeout by 0: .*10.1.0.1:2000: Connection refused.*10.9.0.1:2000: Network")


class Names(JoiningCase):
    under_sanitizers = True

    def test_a_name_that_does_not_resolve_yet(self) -> None:
        hosts = self.lab.cluster(2)
        names = self.names(hosts)
        long_name = ".".join(["trainer-0", *["subdomain"] * 9])
        job = self.launch(hosts, "trainer-0")
        by_id = self.job(2, CCL_COMM_ID=f"{long_name}:2001")
        for rank, host in enumerate(hosts):
            by_id.spawn(rank, f"threads:{rank}:1:2 sum:5", host.enter)
        ranks = [*job.children.values(), *by_id.children.values()]
        self.assertTrue(eventually(lambda: all("not resolve" in one.output() for one in ranks)))
        with names.open("a") as file:
            file.write(f"10.1.0.1 trainer-0 {long_name}\n")
        job.succeed()
        by_id.succeed()
        for one in ranks:
            self.assertEqual(one.output().count("WARN"), 1, one.output())

    def test_the_manuals_kubernetes_recipe(self) -> None:
        manual = (ROOT / "docs/launching.md").read_text()
        variables = dict(re.findall(r'{name: (CCL_\w+), value: "(.*)"}', manual))
        pods = self.lab.cluster(int(variables["CCL_SIZE"]))
        names = self.names(pods)
        job = self.job(len(pods), HOME="/absent", CCL_SECRET="shared", **variables)
        for index in reversed(range(len(pods))):
            job.spawn(index, "launched sum:5 place", pods[index].enter, CCL_RANK=str(index))
        self.assertTrue(eventually(job[1].output))
        names.write_text("10.1.0.1 trainer-0.trainer\n")
        job.succeed()
        job.hear(range(3), "one of 3, local rank 0")

    def test_a_name_that_gives_an_old_address(self) -> None:
        hosts = self.lab.cluster(2)
        # No host has the first address, and the second has gone to another rank's host.
        for old, sign in (("10.1.0.9", "10.1.0.9:2000"), ("10.1.0.2", "*:2000")):
            self.names(hosts[:1], "10.1.0.1 trainer-0\n")
            names = self.names(hosts[1:], f"{old} trainer-0\n")
            job = self.launch(hosts, "trainer-0")
            self.assertTrue(eventually(lambda: sign in sockets_of(hosts[1], "--all")))  # noqa: B023
            names.write_text("10.1.0.1 trainer-0\n")
            job.succeed()
            self.assertEqual(job[1].output().count("WARN"), 1, job.output())

    def test_a_silent_name_server_does_not_outlast_the_timeout(self) -> None:
        hosts = self.lab.cluster(2)
        settings = self.folder() / "resolv.conf"
        settings.write_text("nameserver 10.1.0.1\noptions timeout:30 attempts:5\n")
        hosts[0].drop()
        hosts[1].run(f"mount --bind {settings} /etc/resolv.conf")
        job = self.job(2, CCL_COMM_ID="trainer-0:2000", CCL_TIMEOUT="1")
        job.start_rank(1, "", hosts[1].enter)
        job.hear([1], "timeout by 0: .* the lookup of trainer-0 has not ended")


class Mpirun(JoiningCase):
    """mpirun runs on node0, which has no rank, and reaches node1 and node2 as it would by ssh."""

    def setUp(self) -> None:
        super().setUp()
        self.hosts = self.lab.cluster(3)
        self.names(self.hosts, "".join(f"10.1.0.{i + 1} node{i}\n" for i in range(3)))
        self.agent = self.folder() / "agent"
        cases = "".join(f"node{i}) pid={host.pid};; " for i, host in enumerate(self.hosts))
        self.agent.write_text(
            f"#!/bin/sh\ncase $1 in {cases}esac; shift\n"
            'exec nsenter --target=$pid --net --uts --mount sh -c "$*"\n'
        )
        self.agent.chmod(0o700)

    def mpirun(self, kind: str, words: list[str], **env: str) -> tuple[int, str]:
        """DEV_MPI_PREFIX names another installation."""
        prefix = os.environ.get("DEV_MPI_PREFIX")
        program = f"{prefix}/bin/mpirun" if prefix else shutil.which(f"mpirun.{kind}")
        if program is None:
            self.skipTest(f"no mpirun.{kind}")
        flags = {
            "openmpi": f"--allow-run-as-root --mca plm_rsh_agent {self.agent} --bind-to none "
            "--mca pml ob1 --mca btl self,tcp --mca rtc ^hwloc -H node2:2,node1:1",
            "mpich": f"-launcher rsh -launcher-exec {self.agent} -hosts node2:2,node1:1",
        }
        # The ranks have no home folder in common.
        env = {**self.defaults, "HOME": "/absent", "CCL_TIMEOUT": "60", **env}
        # Over TCP, MPICH's MPI_Finalize sometimes hangs in UCX.
        env["UCX_TLS"] = "sysv,self"
        job = Child([*self.hosts[0].enter, program, *flags[kind].split(), "-np", "3", *words], env)
        self.addCleanup(job.close)
        self.assertTrue(eventually(job.has_ended), job.output())
        return job.process.returncode, job.output()

    def worker(self, steps: str) -> list[str]:
        return [str(self.build / "tests/rank_worker"), "host", "launched", *steps.split()]

    def check_no_setting_is_needed(self, kind: str) -> None:
        for host in self.hosts[1:]:
            host.add_dead_end("docker0", "172.17.0.1/16")
        status, output = self.mpirun(kind, self.worker("sum:5 churn:2 place"))
        self.assertEqual((status, output.count(": one of 3,")), (0, 3), output)

    def check_beside_mpi(self, kind: str, library: str) -> None:
        program = self.build / "tests/beside_mpi"
        if not program.exists():
            self.skipTest("beside_mpi is not built")
        if prefix := os.environ.get("DEV_MPI_PREFIX"):
            library = f"{prefix}/lib/libmpi.so"
        for steps in ("sum init barrier sum finalize", "init sum barrier finalize sum"):
            status, output = self.mpirun(kind, [str(program), library, *steps.split()])
            self.assertEqual((status, output.count("sum 3")), (0, 6), output)
        # mpirun must still end a rank that waits in MPI for those that have failed.
        status, output = self.mpirun(
            kind, [str(program), library, "sum", "init", "fail", "barrier"]
        )
        self.assertNotEqual(status, 0, output)

    def test_open_mpi_needs_no_setting(self) -> None:
        self.check_no_setting_is_needed("openmpi")

    def test_mpich_needs_no_setting(self) -> None:
        self.check_no_setting_is_needed("mpich")

    def test_open_mpi_may_start_before_or_after(self) -> None:
        self.check_beside_mpi("openmpi", "libmpi.so.40")

    def test_mpich_may_start_before_or_after(self) -> None:
        self.check_beside_mpi("mpich", "libmpich.so.12")

    def test_mpich_lets_survivors_shrink(self) -> None:
        shell = ["sh", "-c", 'trap "" USR1; "$@"; exit $?', "sh"]
        steps = self.worker("sum:5 die@1 watch rescue shrink sum:5")
        _, output = self.mpirun("mpich", ["-disable-auto-cleanup", *shell, *steps])
        self.assertEqual(output.count("shrunk to 0 2."), 2, output)

    def test_mpich_with_a_wrapper_and_a_port_range(self) -> None:
        self.hosts[2].drop("iifname eth0 tcp flags == syn tcp dport != 30001-30003")
        wrapper = ["sh", "-c", 'RANK=$PMI_RANK WORLD_SIZE=3 exec "$@"', "sh"]
        _, output = self.mpirun(
            "mpich", wrapper + self.worker("sum:5"), CCL_PORT_RANGE="30001-30003"
        )
        self.assertEqual(output.count(": done"), 3, output)

    def test_mpich_names_a_rank_0_that_never_comes(self) -> None:
        wrapper = ["sh", "-c", '[ $PMI_RANK = 0 ] || "$@"', "sh"]
        _, output = self.mpirun("mpich", wrapper + self.worker(""), CCL_TIMEOUT="0.5")
        self.assertRegex(output, "timeout by 0: rank 0 did not join .* address to MPICH's mpirun")


class LargeJobs(JoiningCase):
    """Above 32 ranks, the ranks spread the table themselves. Most ranks here are threads."""

    under_sanitizers = True

    def setUp(self) -> None:
        super().setUp()
        self.hosts = self.lab.cluster(3)

    def start(self, job: Job, first: int, count: int, host: int, **env: str) -> None:
        words = f"threads:{first}:{count}:{job.size} barrier"
        job.spawn(first, words, self.hosts[host].enter, CCL_COMM_ID="10.1.0.1:2000", **env)

    def test_a_host_that_cannot_be_dialled_gets_the_table(self) -> None:
        self.hosts[2].drop("iifname eth0 tcp flags == syn")
        job = self.job(34)
        for host, (first, count) in enumerate([(0, 20), (20, 13), (33, 1)]):
            self.start(job, first, count, host)
        job.succeed()

    def test_a_setting_that_differs_is_named_on_every_rank(self) -> None:
        job = self.job(34)
        self.start(job, 0, 33, 0)
        self.start(job, 33, 1, 1, CCL_ALGO="ring")
        job.end()
        job.hear(range(34), "mismatch by 33: .*rank 33 has CCL_ALGO=ring")

    def test_a_rank_that_dies_or_stops_while_the_table_spreads_is_named(self) -> None:
        for dies in (True, False):
            job = self.job(34, CCL_TIMEOUT="60" if dies else "5")
            self.start(job, 0, 1, 0, CCL_TIMEOUT="60")
            self.start(job, 33, 1, 1, CCL_TIMEOUT="60")

            def is_waiting_at_the_root() -> bool:
                found = re.search(r"bytes_received:(\d+)", sockets_of(self.hosts[1], "--info"))
                return found is not None and int(found[1]) > 40  # That is the handshake.

            self.assertTrue(eventually(is_waiting_at_the_root))
            job[33].stop()
            self.start(job, 1, 32, 0)
            if dies:
                # Rank 1 has the root's reply once it dials its neighbour.
                self.assertTrue(eventually(lambda: sockets_of(self.hosts[1]).count("\n") > 1))
                job[33].kill()
            job.end(33)
            job.hear(range(33), "peer_lost by 33" if dies else "timeout by 33")
            job[33].kill()
