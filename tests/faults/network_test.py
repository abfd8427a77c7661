"""Hosts that vanish, networks that split, and hosts with more addresses than routes."""

import shutil

from tests.faults.job import Child, FaultCase, eventually
from tests.faults.network import Host, Lab
from tests.faults.network_case import WORK, NetworkCase


class Outages(NetworkCase):
    def test_a_host_that_drops_every_packet_is_named_and_left_out(self) -> None:
        hosts = Lab(self).cluster(4)
        steps = f"sum:20011 ready sum_for_ever:20011 rescue shrink {WORK}"
        job = self.launch(hosts, steps, CCL_TIMEOUT="4", CCL_ALGO="ring").ready()
        for index, host in enumerate(hosts):
            host.drop(*([] if index == 2 else ["ip saddr 10.1.0.3"]))
        job.hear([0, 1, 3], "timeout by 2")
        job.hear([0, 1, 3], "shrunk to 0 1 3[.]")
        job.hear([2], "peer_lost .* needs a majority")
        job.succeed(2)

    def test_a_host_that_vanishes_is_noticed_by_idle_ranks(self) -> None:
        hosts = Lab(self).cluster(3)
        job = self.launch(hosts, "barrier ready watch", CCL_TIMEOUT="4").ready()
        hosts[0].run("ip link set eth0 down")
        job.hear([1, 2], "timeout by 0: the host of rank 0 .* has not answered")

    def test_a_short_outage_harms_no_one(self) -> None:
        hosts = Lab(self).cluster(2)
        job = self.launch(hosts, f"barrier ready pause {WORK}").ready()
        hosts[1].drop()
        job.resume()
        hosts[1].run("sleep 1")
        hosts[1].heal()
        job.succeed()

    def test_a_partition_never_gives_two_communicators(self) -> None:
        hosts = Lab(self).cluster(5)
        steps = "barrier ready watch rescue pause@3 pause@4 shrink sum:5 pause"
        job = self.launch(hosts, steps, CCL_TIMEOUT="4").ready()
        for index, host in enumerate(hosts):
            host.drop(f"ip saddr {'10.1.0.4-10.1.0.5' if index < 3 else '10.1.0.1-10.1.0.3'}")
        job.hear([0, 1, 2], "shrunk to 0 1 2[.]")
        # The others have destroyed the old communicator by the time that these two can reach them.
        for host in hosts:
            host.heal()
        for rank in (3, 4):
            job[rank].end_input()
        job.hear([3, 4], "timeout .* went on without")

    def test_a_firewall_that_rejects_or_resets_makes_no_rank_count_as_dead(self) -> None:
        jobs = []
        for verdict in ("reject", "reject with tcp reset"):
            hosts = Lab(self).cluster(2)
            steps = "sum:1 ready sum_for_ever:20011 rescue shrink rescue pause"
            jobs.append(self.launch([hosts[0], *hosts, hosts[1]], steps, CCL_TIMEOUT="3").ready())
            for host in hosts:
                host.filter(f"iifname eth0 ip protocol tcp {verdict}")
        for job in jobs:
            job.hear(range(4), "peer_lost .* needs a majority of the 4")

    def test_deaths_on_another_host_leave_a_majority(self) -> None:
        hosts = Lab(self).cluster(2)
        steps = f"sum:1 ready pause@0 abort@0 watch rescue shrink {WORK}"
        job = self.launch([hosts[0], *[hosts[1]] * 3], steps).ready()
        # They die with messages unread, which resets those connections.
        for rank in job.others(0):
            job[rank].stop()
        job[0].end_input()
        job.hear([0], "shrinking")
        for rank in job.others(0):
            job[rank].kill()
        job.hear([0], "shrunk to 0[.]")

    def test_a_death_that_only_others_have_seen_counts(self) -> None:
        # Ranks 0 and 3 are no neighbours, and two ranks are no majority of four.
        hosts = Lab(self).cluster(2)
        job = self.launch([hosts[0]] * 2 + [hosts[1]] * 6, "ready watch rescue shrink").ready()
        for rank in job.others(0, 1):
            job[rank].kill()
        job.hear([0, 1], "shrunk to 0 1[.]")


class Interfaces(NetworkCase):
    under_sanitizers = True

    def awkward_hosts(self, lab: Lab) -> list[Host]:
        """The one network that joins all is the last that each host lists."""
        hosts = [lab.host(f"node{index}") for index in range(3)]
        for index, host in enumerate(hosts):
            host.add_dead_end("docker0", "172.17.0.1/16")
            host.add_dead_end("tun0", f"10.8.0.{index + 1}/24")
            host.add_dead_end("usb0", f"169.254.0.{index + 1}/16")
            host.add_dead_end("ib0", f"10.9.0.{index + 1}/24", up=False)
            if index < 2:
                lab.plug(host, "eth0", f"10.2.0.{index + 1}/24", "storage")
            lab.plug(host, "eth1", f"10.1.0.{index + 1}/24")
        return hosts

    def test_a_generated_id_works_on_awkward_hosts(self) -> None:
        self.launch_with_id(self.awkward_hosts(Lab(self)), WORK).succeed()

    def test_a_name_that_its_own_host_resolves_to_127_0_1_1(self) -> None:
        hosts = self.awkward_hosts(Lab(self))
        for index, host in enumerate(hosts):
            host.set_hosts_file(f"127.0.1.1 node{index}\n" + ("10.1.0.1 node0\n" if index else ""))
        self.launch([*hosts, hosts[0]], WORK, "node0:2000").succeed()

    def test_ipv6_only(self) -> None:
        lab = Lab(self)
        hosts = [lab.host(f"node{index}") for index in range(2)]
        for index, host in enumerate(hosts):
            host.run("ip addr del 127.0.0.1/8 dev lo")
            lab.plug(host, "eth0", f"fd00::{index + 1}/64")
        self.launch_with_id(hosts, WORK).succeed()
        self.launch(hosts, WORK, "[fd00::1]:2000").succeed()

    def test_loopback_only(self) -> None:
        host = Lab(self).host("alone")
        self.launch_with_id([host, host], WORK, CCL_SHM_DISABLE="1").succeed()

    def test_containers_that_share_a_name_use_tcp_and_warn_once(self) -> None:
        lab = Lab(self)
        hosts = [lab.host("twin") for _ in range(2)]
        for index, host in enumerate(hosts):
            lab.plug(host, "eth0", f"10.1.0.{index + 1}/24")
        job = self.launch(hosts, f"{WORK} split", CCL_DEBUG="WARN")
        job.succeed()
        self.assertEqual(job[0].output().count("slower than shared memory"), 1, job.output())
        self.assertIn("another network namespace", job[0].output())

    def test_with_no_route_to_the_root_the_error_lists_what_was_tried(self) -> None:
        lab = Lab(self)
        hosts = [lab.host("near"), lab.host("far")]
        lab.plug(hosts[0], "eth0", "10.1.0.1/24")
        lab.plug(hosts[0], "eth1", "10.2.0.1/24", "storage")
        lab.plug(hosts[1], "eth0", "10.3.0.1/24", "elsewhere")
        job = self.launch_with_id(hosts, WORK)
        self.assertTrue(eventually(job[1].has_ended))
        self.assertRegex(
            job[1].output(), r"peer_lost .*10\.1\.0\.1:\d+: Network is unreachable.*10\.2\.0\.1:"
        )

    def test_with_no_route_between_two_ranks_the_error_lists_what_was_tried(self) -> None:
        hosts = Lab(self).cluster(3)
        hosts[1].drop("ip saddr 10.1.0.3")
        hosts[2].drop("ip saddr 10.1.0.2")
        job = self.launch(hosts, WORK, CCL_TIMEOUT="8", CCL_PORT_RANGE="30001")
        tried = r"tried (too )?\(no answer from 10\.1\.0\.[23]:30001\)"
        job.hear(
            range(3),
            rf"timeout by [12]: rank [12] .* and rank [12] .* either direction: .*{tried}.*{tried}",
        )


class Distance(FaultCase):
    def test_four_distant_hosts_of_two_ranks_under_mpirun(self) -> None:
        mpirun = shutil.which("mpirun.openmpi")
        if mpirun is None:
            self.skipTest("no Open MPI")
        worker = [self.build / "tests/rank_worker", "host", "launched", *WORK.split(), "describe"]
        command = [
            mpirun,
            *["--oversubscribe", "--allow-run-as-root", "--mca", "oob_tcp_if_include", "lo"],
        ]
        for host in Lab(self).distant_cluster(4, delay_ms=5):
            command += ["-np", "2", *host.enter, *map(str, worker), ":"]
        env = {"CCL_COMM_ID": "10.1.0.1:2000", "CCL_SOCKET_IFNAME": "eth0", "CCL_TIMEOUT": "60"}
        job = Child(command[:-1], env)
        self.addCleanup(job.close)
        eventually(job.has_ended)
        self.assertEqual(job.process.returncode, 0, job.output())
        self.assertEqual(job.output().count(": done"), 8, job.output())
        self.assertRegex(job.output(), "rank 2: to rank 3 .*node1.*: Shm")
        self.assertRegex(job.output(), "rank 2: to rank 7 .*node3.*: Tcp")
        self.assertRegex(job.output(), "rank 2: host all_reduce: recursive_doubling, .* ring")
