"""Ranks that cannot be dialled, closed ports, and networks that forget or reset connections."""

import re
import sys

from tests.faults.job import Child, Job, eventually
from tests.faults.network import Host, Lab
from tests.faults.network_case import WORK, NetworkCase

NEW_CONNECTIONS = "iifname eth0 tcp flags == syn"

# It holds its first client in silence, gives the second an HTTP error, and then frees the port.
SIDECAR = """
import socket, sys
with socket.create_server(("10.1.0.1", 2000)) as server:
    print("up", flush=True)
    held = server.accept()
    server.accept()[0].sendall(b"HTTP/1.1 503 Service Unavailable\\r\\n\\r\\n")
print("freed", flush=True)
sys.stdin.read()
"""


def connections(host: Host) -> list[str]:
    """What `ss` says of each established TCP connection, on one line."""
    return host.run("ss -HtnioO state established").splitlines()


class OneWay(NetworkCase):
    def test_ranks_behind_a_firewall_connect_outwards(self) -> None:
        # Among six ranks, 0 and 3, 1 and 4, and 2 and 5 are no neighbours.
        for verdict in ("drop", "reject with tcp reset"):
            with self.subTest(verdict):
                a, b, c = Lab(self).cluster(3)
                a.filter(f"{NEW_CONNECTIONS} tcp dport != 2000 {verdict}")
                job = self.launch([a, b, b, c, a, c], f"{WORK} split")
                job.succeed()
                self.assertNotIn("WARN", job.output())

    def test_a_job_whose_table_spreads_between_neighbours(self) -> None:
        hosts = Lab(self).cluster(3)
        hosts[1].drop(NEW_CONNECTIONS)
        job = Job(self, 33, CCL_COMM_ID="10.1.0.1:2000", CCL_SOCKET_IFNAME="")
        for index, host in enumerate(hosts):
            job.spawn(index, f"threads:{11 * index}:11:33 sum:1 gather_to:0", host.enter)
        job.end()
        self.assertEqual(job.output().count(": done"), 33, job.output())

    def test_a_container_behind_nat_joins_and_shrinks(self) -> None:
        lab = Lab(self)
        a, b, c = lab.cluster(3)
        inner = lab.container(c, "inner")
        steps = f"{WORK} ready pause@1 watch rescue shrink {WORK}"
        job = self.launch([a, b, b, inner, b, b], steps, CCL_PORT_RANGE="30001-30020").ready()
        job[1].kill()
        job.hear(job.others(1), "shrunk to 0 2 3 4 5[.]")
        job.succeed(1)

    def test_a_late_rank_that_cannot_be_dialled_is_called_late(self) -> None:
        a, b = Lab(self).cluster(2)
        b.drop(NEW_CONNECTIONS)
        job = self.launch(
            [a, a, a, b, a, a], "barrier pause@3 recv_from:3@0 pause", CCL_TIMEOUT="6"
        )
        eventually(lambda: "WARN" in job[0].output() or job[0].has_ended())
        self.assertRegex(job[0].output(), r"WARN rank 3 .* has waited 3 s for rank 3")
        self.assertNotIn("does not answer", job[0].output())

    def test_if_both_refuse_the_error_names_the_pair_and_the_ports(self) -> None:
        hosts = Lab(self).cluster(3)
        for host in hosts[1:]:
            host.filter(f"{NEW_CONNECTIONS} reject with tcp reset")
        job = self.launch(hosts, WORK, CCL_TIMEOUT="8", CCL_PORT_RANGE="30001")
        tried = r"\(cannot connect to 10\.1\.0\.[23]:30001: Connection refused\)"
        job.hear(range(3), rf"peer_lost .*rank [12] .* and rank [12] .*{tried}.*{tried}")


class Ports(NetworkCase):
    def test_only_the_range_needs_to_be_open(self) -> None:
        a, b = Lab(self).cluster(2)
        for host in (a, b):
            host.drop(f"{NEW_CONNECTIONS} tcp dport != 30001-30020")
        steps = f"{WORK} split"
        self.launch([a, a, b], steps, "10.1.0.1:30001", CCL_PORT_RANGE="30001-30020").succeed()
        self.launch_with_id([a, b], steps, CCL_PORT_RANGE="30001-30020").succeed()

    def test_a_range_that_is_too_small_is_named(self) -> None:
        a, b = Lab(self).cluster(2)
        job = self.launch([a, b, b], WORK, CCL_PORT_RANGE="30001")
        job.hear(range(3), ".* no port of CCL_PORT_RANGE=30001-30001 is free")
        job = self.launch([a, b], WORK, "10.1.0.1:30001", CCL_PORT_RANGE="30001")
        job.hear(range(2), ".* is free; .*, and 30001 is kept for the root")


class Families(NetworkCase):
    def dual_stack_hosts(self, lab: Lab) -> list[Host]:
        hosts = lab.cluster(2)
        for index, host in enumerate(hosts):
            host.run(f"ip addr add fd00::{index + 1}/64 dev eth0 nodad")
        return hosts

    def test_the_family_setting_moves_all_connections_between_ranks(self) -> None:
        hosts = self.dual_stack_hosts(Lab(self))
        job = self.launch(hosts, f"{WORK} ready pause", NCCL_SOCKET_FAMILY="AF_INET6").ready()
        found = connections(hosts[1])
        self.assertTrue(found and all("[fd00::1]:" in line for line in found), found)
        job.resume()
        job.succeed()

    def test_a_host_with_one_family_beside_hosts_with_both(self) -> None:
        for address in ("10.1.0.3/24", "fd00::3/64"):
            with self.subTest(address):
                lab = Lab(self)
                hosts = [*self.dual_stack_hosts(lab), lab.host("single")]
                lab.plug(hosts[2], "eth0", address)
                self.launch_with_id(hosts, WORK).succeed()

    def test_an_id_keeps_the_default_routes_address_among_many(self) -> None:
        lab = Lab(self)
        hosts = [lab.host("many"), lab.host("other")]
        for rail in range(5):
            hosts[0].add_dead_end(f"rail{rail}", f"fd1{rail}::1/64 nodad")
        for index, host in enumerate(hosts):
            lab.plug(host, "eth0", f"fd00::{index + 1}/64")
        hosts[0].run("ip -6 route add default via fd00::2")
        self.launch_with_id(hosts, WORK).succeed()

    def test_a_job_on_one_host_needs_no_address_of_the_family(self) -> None:
        host = Lab(self).host("alone")
        host.run("ip addr flush dev lo; ip addr add 127.0.0.1/8 dev lo")
        self.launch([host] * 2, WORK, "", NCCL_SOCKET_FAMILY="AF_INET6").succeed()

    def test_a_family_that_leaves_only_loopback_is_named(self) -> None:
        hosts = Lab(self).cluster(2)
        job = self.launch(hosts, WORK, NCCL_SOCKET_FAMILY="AF_INET6", CCL_TIMEOUT="6")
        job.hear(range(2), r".*rank [01] listens only on loopback.*CCL_SOCKET_FAMILY")

    def test_a_list_of_interfaces_may_have_blanks(self) -> None:
        self.launch(Lab(self).cluster(2), WORK, CCL_SOCKET_IFNAME="= ib0 , eth0").succeed()

    def test_a_named_interface_offers_both_families(self) -> None:
        hosts = self.dual_stack_hosts(Lab(self))
        job = Job(self, 2, CCL_COMM_ID="10.1.0.1:2000", CCL_SOCKET_IFNAME="eth0")
        job.start_rank(0, WORK, hosts[0].enter)
        job.start_rank(1, WORK, hosts[1].enter, CCL_SOCKET_FAMILY="IPv6")
        job.succeed()


class Middleboxes(NetworkCase):
    def test_every_connection_has_keepalive(self) -> None:
        hosts = Lab(self).cluster(2)
        self.launch(hosts, f"{WORK} ready pause").ready()
        for host in hosts:
            self.assertGreaterEqual(len(connections(host)), 5)
            self.assertTrue(
                eventually(
                    lambda: all(
                        re.search(r"timer:\(keepalive,([0-3]\.\d+|\d+ms|[1-3]sec)", line)
                        for line in connections(host)  # noqa: B023
                    )
                ),
                connections(host),
            )

    def test_a_proxy_that_accepts_before_the_root_is_there(self) -> None:
        hosts = Lab(self).cluster(2)
        sidecar = Child([*hosts[0].enter, sys.executable, "-c", SIDECAR], {})
        self.addCleanup(sidecar.close)
        eventually(sidecar.output)
        job = Job(self, 2, CCL_COMM_ID="10.1.0.1:2000", CCL_SOCKET_IFNAME="")
        job.start_rank(1, WORK, hosts[1].enter)
        self.assertTrue(eventually(lambda: "freed" in sidecar.output()), sidecar.output())
        job.start_rank(0, WORK, hosts[0].enter)
        job.succeed()

    def test_a_reset_is_not_called_a_death(self) -> None:
        for match, kind in (("ip length > 1000", "connection of"), ("", "connection")):
            with self.subTest(match):
                hosts = Lab(self).cluster(2)
                job = self.launch(hosts, "sum:20011 ready sum_for_ever:20011 rescue pause").ready()
                hosts[1].filter(f"iifname eth0 ip protocol tcp {match} reject with tcp reset")
                job.hear([0], rf"peer_lost .*{kind} .*10\.1\.0\.2:\d+, was reset")
                self.assertNotRegex(job.output(), "died|closed its link")

    def test_after_a_reset_all_ranks_go_on(self) -> None:
        hosts = Lab(self).cluster(2)
        steps = f"sum:20011 ready sum_for_ever:20011 rescue pause shrink {WORK}"
        job = self.launch(hosts, steps).ready()
        hosts[1].filter("iifname eth0 ip protocol tcp ip length > 1000 reject with tcp reset")
        job.hear(range(2), "peer_lost")
        hosts[1].heal()
        job.resume()
        job.hear(range(2), "shrunk to 0 1[.]")
        job.succeed()
