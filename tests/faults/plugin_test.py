"""Network plugins, with one that runs over loopback sockets."""

import os
import re
import tempfile
import unittest
from pathlib import Path

from tests.faults.job import FaultCase, Job, eventually
from tests.faults.network import Lab

WORK = "sum:1 sum:300007 others:20011 all_to_all:70001 split random_tags:1"


class Plugins(FaultCase):
    under_sanitizers = True

    def job(self, size: int, plugin: str = "v11", **env: str) -> Job:
        folder = str(self.build / "tests")
        return Job(self, size, "plugin", LD_LIBRARY_PATH=folder, CCL_NET_PLUGIN=plugin, **env)

    def succeed_in_order(self, job: Job) -> None:
        job.succeed()
        self.assertNotIn("closed while it was in use", job.output())

    def test_every_version_of_the_interface_carries_data(self) -> None:
        for version in range(6, 13):
            job = self.job(2, f"v{version}").start("sum:70001 describe")
            self.succeed_in_order(job)
            job.hear([0], f"to rank 1 .*NetPlugin .Loopback, by version {version} ")

    def test_every_call_works_and_leaves_no_receive_posted(self) -> None:
        for algorithm in ("auto", "ring"):
            self.succeed_in_order(self.job(3, CCL_ALGO=algorithm).start(WORK))

    def test_a_plugin_is_found_by_path_by_file_name_and_in_a_list(self) -> None:
        path = self.build / "tests/libnccl-net-v8.so"
        for name in (str(path), path.name, "absent, v8"):
            self.job(2, name).start("sum:1 describe").hear([0], "to rank 1 .*by version 8")

    def test_without_a_plugin_the_next_transport_serves_and_says_why(self) -> None:
        for name, why in [
            ("", "libnccl-net.so cannot be used"),
            ("none", "CCL_NET_PLUGIN is none"),
        ]:
            self.job(2, name).start("sum:1 describe").hear([0], f"to rank 1 .*Tcp .*{why}")

    def test_a_plugin_that_was_asked_for_and_is_missing_or_broken_is_a_warning(self) -> None:
        for name, fault, cause in [
            ("absent", "", "libnccl-net-absent.so: cannot open"),
            ("libm.so.6", "", "exports none of ncclNetPlugin_v6 to _v12"),
            ("v11", "init", "init of the plugin Loopback returned 2: the cable is out in init"),
            ("v8", "devices", "it has no device"),
        ]:
            job = self.job(2, "v11")
            job.start_rank(0, "sum:1 split")
            job.start_rank(1, "sum:1 split describe", CCL_NET_PLUGIN=name, LOOPBACK_NET_FAULT=fault)
            job.succeed()
            job.hear([1], "to rank 0 .*: Tcp")
            self.assertRegex(job.output(), f"WARN CCL_NET_PLUGIN is {name}, but .*{cause}")
            self.assertEqual(job.output().count("WARN CCL_NET_PLUGIN"), 1)

    def test_a_plugin_that_is_merely_found_serves_if_it_has_devices(self) -> None:
        folder = self.enterContext(tempfile.TemporaryDirectory())
        Path(folder, "libnccl-net.so").symlink_to(self.build / "tests/libnccl-net-v11.so")
        for fault, transport in [("", "NetPlugin"), ("devices", "Tcp .*it has no device")]:
            job = Job(self, 2, "plugin", LD_LIBRARY_PATH=folder, LOOPBACK_NET_FAULT=fault)
            job.start("sum:1 describe").hear([0], f"to rank 1 .*: {transport}")
            self.assertNotRegex(job.output(), "WARN CCL_NET")

    def test_nccl_net_picks_a_network_and_allows_no_other(self) -> None:
        for name, line in [
            ("socket", "to rank 1 .*: Tcp .*as CCL_NET is Socket"),
            ("LOOPBACK", "to rank 1 .*: NetPlugin .*as CCL_NET is LOOPBACK"),
            ("AWS Libfabric", "invalid_argument .*its network is Loopback, .*rules out other"),
        ]:
            self.job(2, NCCL_NET=name).start("sum:1 describe").hear([0], line)

    def test_a_plugin_is_given_the_traffic_class(self) -> None:
        for version in ("v10", "v11"):
            job = self.job(2, version, CCL_TRAFFIC_CLASS="41", LOOPBACK_NET_CLASS="41")
            job.start("sum:1 describe").hear([0], "to rank 1 .*: NetPlugin")

    def test_a_stack_without_the_named_network_warns_and_uses_its_own(self) -> None:
        job = self.job(2, NCCL_NET="IB").start("sum:1")
        job.succeed()
        self.assertRegex(job[0].output(), "WARN CCL_NET is IB, but .* so it uses NetPlugin")

    def test_ranks_must_name_the_same_network(self) -> None:
        job = self.job(2)
        job.start_rank(0, "sum:1")
        job.start_rank(1, "sum:1", NCCL_NET="Socket")
        job.hear([0, 1], "mismatch .*CCL_NET=Socket")

    def test_what_a_plugin_sets_and_logs_as_it_starts_takes_effect(self) -> None:
        path = Path(self.enterContext(tempfile.TemporaryDirectory()), "topo.xml")
        path.write_text("<system")
        job = self.job(2, LOOPBACK_NET_TOPO_FILE=str(path), NCCL_DEBUG="INFO").start("sum:1")
        job.hear([0], f"invalid_argument .*{path}")
        self.assertIn("INFO plugin: Loopback 11 is starting", job.output())

    def test_a_device_is_placed_by_its_pci_path_and_has_the_plugins_speed(self) -> None:
        sysfs = Path(self.enterContext(tempfile.TemporaryDirectory()))
        card = sysfs / "bus/pci/devices/0000:4f:00.0"
        card.mkdir(parents=True)
        (card / "class").write_text("0x020000")
        for version in ("v7", "v8", "v11"):
            job = self.job(2, version, CCL_SYSFS_ROOT=str(sysfs), LOOPBACK_NET_PCI_PATH=str(card))
            dump = sysfs / f"{version}.xml"
            for rank in range(2):
                job.start_rank(
                    rank, "sum:1 describe", CCL_HOSTID=f"host{rank}", CCL_TOPO_DUMP_FILE=str(dump)
                )
            job.hear([0], "link 0 -> 1: NIC loop0")
            self.assertRegex(dump.read_text(), r'4f:00.0.*\s*<nic>\s*<net name="loop0".*"400000"')

    def test_the_proxy_moves_device_memory_if_the_plugin_takes_it(self) -> None:
        for steps in [("direct_proxy:40", "direct_proxy:40"), ("direct_proxy:40", "proxy:40")]:
            job = self.job(2, LOOPBACK_NET_MEMORY="3")
            for rank, step in enumerate(steps):
                job.start_rank(rank, step)
            self.succeed_in_order(job)
        self.job(2).start("direct_proxy:1").hear([0], "system.*does not take this GPU's memory")

    def test_payloads_that_arrive_during_a_flush_share_the_next(self) -> None:
        job = self.job(2, LOOPBACK_NET_MEMORY="3").start("direct_proxy:60")
        self.succeed_in_order(job)
        counts = re.findall(r"loopback: (\d+) flushes for (\d+) payloads", job.output())
        flushes, payloads = (sum(map(int, column)) for column in zip(*counts, strict=True))
        self.assertLess(flushes, payloads)

    def test_a_failure_to_connect_names_the_pair_and_the_devices(self) -> None:
        job = self.job(2)
        job.start_rank(0, "sum:1")
        job.start_rank(1, "sum:1", LOOPBACK_NET_FAULT="connect")
        job.hear([0, 1], "system by 1: .*rank 1 to rank 0 .*from loop0 to loop0, connect of")

    def test_a_plugin_that_never_connects_gets_a_warning_with_the_devices(self) -> None:
        job = self.job(2, LOOPBACK_NET_FAULT="silence", CCL_TIMEOUT="8").start("sum:1")
        warning = "WARN the plugin Loopback has not connected loop0 of rank 0 and loop0 of rank 1"
        eventually(lambda: warning in job.output() or job[0].has_ended())
        self.assertIn(warning, job.output())

    def test_a_send_that_fails_fails_every_rank(self) -> None:
        job = self.job(2)
        job.start_rank(0, "sum:1")
        job.start_rank(1, "sum:1", LOOPBACK_NET_FAULT="isend")
        job.hear([0, 1], "system by 1: .*the cable is out in isend")

    def test_a_killed_rank_is_named_and_the_rest_go_on(self) -> None:
        job = self.job(3).start("sum:300007 ready sum_for_ever:300007 rescue shrink sum:70001")
        job.ready()[1].kill()
        job.hear([0, 2], "peer_lost by 1")
        job.succeed(1)


@unittest.skipUnless("TEST_NET_PLUGIN" in os.environ, "TEST_NET_PLUGIN names no vendor's plugin")
class VendorPlugin(FaultCase):
    """The plugin runs in namespaces with no way out, and gets its own settings from outside."""

    def launch(self, size: int, steps: str, **env: str) -> Job:
        plugin = os.environ["TEST_NET_PLUGIN"]
        job = Job(self, size, "plugin", CCL_NET_PLUGIN=plugin, CCL_SOCKET_IFNAME="eth0", **env)
        for rank, host in enumerate(Lab(self).cluster(size)):
            job.start_rank(rank, f"describe {steps}", host.enter, CCL_COMM_ID="10.1.0.1:23456")
        job.hear([0], "to rank 1 .*: NetPlugin")
        return job

    def test_every_call_works(self) -> None:
        for algorithm in ("auto", "ring"):
            self.launch(3, f"{WORK} proxy:40 sum:1", CCL_ALGO=algorithm).succeed()

    def test_a_communicator_outlives_another_that_ended_in_mid_call(self) -> None:
        steps = "second second.sum:1 sum:1 barrier@0 sleep:500@1 abort@1 rescue shrink"
        self.launch(2, f"{steps} second.sum:70001").succeed()

    def test_a_killed_rank_is_named_and_the_rest_go_on(self) -> None:
        job = self.launch(3, "sum:300007 ready sum_for_ever:300007 rescue shrink sum:70001")
        job.ready()[1].kill()
        job.hear([0, 2], "peer_lost by 1")
        job.succeed(1)
