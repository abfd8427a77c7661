"""Which interfaces carry the data. The tests count bytes, and time nothing."""

from tests.faults.job import eventually
from tests.faults.network import Host, Lab
from tests.faults.network_case import NetworkCase

LARGE = "sum:500009"


class Striping(NetworkCase):
    def two_hosts(self, *rates: str) -> list[Host]:
        """The root is on eth0, which has the first rate."""
        lab = Lab(self)
        hosts = [lab.host(f"node{index}") for index in range(2)]
        for index, host in enumerate(hosts):
            host.add_dead_end("docker0", "172.17.0.1/16")
            for network, rate in enumerate(rates):
                name = f"eth{network}"
                lab.plug(host, name, f"10.{network + 1}.0.{index + 1}/24", f"lan{network}")
                host.limit_rate(name, rate)
        return hosts

    def test_the_fast_networks_share_the_data_and_the_log_says_so(self) -> None:
        hosts = self.two_hosts("2mbit", "40mbit", "40mbit")
        steps = f"{LARGE} {LARGE} ready pause {LARGE} {LARGE} describe"
        job = self.launch(hosts, steps, CCL_DEBUG="INFO").ready()
        before = hosts[1].sent_bytes()
        job.resume()
        job.succeed()
        sent = {name: count - before[name] for name, count in hosts[1].sent_bytes().items()}
        total = sum(sent.values())
        # The slow network gets a trial now and then.
        self.assertLess(sent["eth0"], total / 10, sent)
        self.assertGreater(min(sent["eth1"], sent["eth2"]), total / 4, sent)
        self.assertIn("sends to rank 0 over eth1, eth2\n", job[1].output())
        self.assertIn("by the network, over eth1, eth2;", job[1].output())
        self.assertNotIn("NIC eth0", job.output())

    def test_the_interface_setting_limits_the_networks(self) -> None:
        hosts = self.two_hosts("100mbit", "100mbit", "100mbit")
        self.launch(hosts, f"{LARGE} {LARGE}", CCL_SOCKET_IFNAME="eth1,eth2").succeed()
        sent = hosts[1].sent_bytes()
        self.assertLess(sent["eth0"], 20_000, sent)
        self.assertGreater(min(sent["eth1"], sent["eth2"]), 200_000, sent)

    def test_a_host_that_cannot_be_dialled_stripes_both_ways(self) -> None:
        hosts = self.two_hosts("40mbit", "40mbit")
        hosts[1].drop('iifname != "lo" tcp flags == syn')
        job = self.launch(hosts, "sum_for_ever:500009", CCL_DEBUG="INFO")
        for rank in range(2):
            line = f"sends to rank {1 - rank} over eth0, eth1"
            self.assertTrue(eventually(lambda: line in job[rank].output()), job.output())  # noqa: B023

    def test_a_network_that_loses_large_packets_is_not_used(self) -> None:
        hosts = self.two_hosts("100mbit", "100mbit")
        for host in hosts:
            host.drop("iifname eth1 meta length > 1000")
        self.launch(hosts, f"{LARGE} {LARGE}").succeed()

    def test_data_does_not_go_round_a_vpn(self) -> None:
        lab = Lab(self)
        hosts = lab.cluster(2)
        for index, host in enumerate(hosts):
            lab.plug(host, "wg0", f"10.8.0.{index + 1}/24", "tunnel")
        self.launch(hosts, f"{LARGE} {LARGE}", "10.8.0.1:2000").succeed()
        self.assertLess(hosts[1].sent_bytes()["eth0"], 20_000)

    def test_many_bridges_hide_no_network(self) -> None:
        lab = Lab(self)
        hosts = [lab.host(f"node{index}") for index in range(3)]
        for index, host in enumerate(hosts[1:], 1):
            host.run(
                "for i in $(seq 12); do echo link add name net$i up type veth peer name end$i; "
                f"echo link set end$i up; echo addr add 10.{index}$((i % 10)).$i.1/24 dev net$i; "
                "done | ip -batch -"
            )
            # Each of the two reaches the root by a network that the other is not on.
            lab.plug(hosts[0], f"eth{index}", f"10.{index}.0.1/24", f"lan{index}")
            lab.plug(host, "eth0", f"10.{index}.0.2/24", f"lan{index}")
            lab.plug(host, "eth1", f"10.3.0.{index}/24", "between")
        self.launch_with_id(hosts, "sum:1 sum:100003 others:3").succeed()
