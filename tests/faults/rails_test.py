"""Hosts whose NICs reach only the NICs of the same rail."""

import tempfile
from pathlib import Path

from tests.faults.job import FaultCase, Job
from tests.faults.network import Host, Lab

STEPS = "sum:1 sum:100003 others:3 proxy:8"
SOCKET = """<cpu numaid="{0}"><pci busid="0000:0{0}:00.0">
  <pci busid="0000:1{0}:00.0"><gpu sm="90"/></pci>
  <pci busid="0000:2{0}:00.0"><nic><net name="loop{0}" speed="100000" port="1"/></nic></pci>
</pci></cpu>"""


class Rails(FaultCase):
    def hosts(self, count: int) -> list[Host]:
        """Each has a network for the ranks to meet on, and two rails for the plugin's devices."""
        lab = Lab(self)
        hosts = lab.cluster(count)
        for index, host in enumerate(hosts):
            for rail in (0, 1):
                lab.plug(host, f"loop{rail}", f"10.2.{rail}.{index + 1}/24", f"rail{rail}")
                # Linux would accept a packet for any of its addresses on any interface.
                host.filter(f'iifname "loop{rail}" ip daddr != 10.2.{rail}.0/24 reject')
        return hosts

    def launch(self, hosts: list[Host], **env: str) -> Job:
        """Each host has two ranks, which stand in for GPUs beside different NICs."""
        scratch = tempfile.TemporaryDirectory()
        self.addCleanup(scratch.cleanup)
        topology = Path(scratch.name, "topo.xml")
        topology.write_text(f"<system>{SOCKET.format(0)}{SOCKET.format(1)}</system>")
        job = Job(
            self,
            2 * len(hosts),
            "plugin",
            CCL_COMM_ID="10.1.0.1:2000",
            CCL_SOCKET_IFNAME="eth0",
            CCL_NET_PLUGIN=str(self.build / "tests/libnccl-net-v11.so"),
            CCL_TOPO_FILE=str(topology),
            **env,
        )
        for rank in range(job.size):
            job.start_rank(rank, STEPS, hosts[rank // 2].enter)
        return job

    def test_all_calls_work_and_use_both_rails(self) -> None:
        hosts = self.hosts(3)
        self.launch(hosts).succeed()
        for rail in (0, 1):
            hosts[0].run(f"""[ "$(awk '/loop{rail}:/ {{print $10}}' /proc/net/dev)" -gt 100000 ]""")
        self.launch(hosts[:2], CCL_ALGO="tree").succeed()

    def test_links_that_may_cross_rails_fail(self) -> None:
        self.launch(self.hosts(2), NCCL_CROSS_NIC="1").hear([0], ".*of the plugin")
