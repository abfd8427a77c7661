"""Runs `ccl-info --check` on clusters of namespaces, each with one fault."""

import json
import secrets
import shutil
import tempfile
import unittest
from collections.abc import Mapping, Sequence
from itertools import combinations
from pathlib import Path
from typing import Any

from scripts.process import BUILD, ROOT
from scripts.toolchain import built
from tests.faults.job import Child, FaultCase, eventually
from tests.faults.network import Host, Lab

CHECK = [str(BUILD / "tools/ccl-info"), "--check"]
Prefixes = Mapping[int, Sequence[str]]


def problems_of(report: dict[str, Any]) -> list[tuple[str, list[str]]]:
    return [(problem["kind"], problem["hosts"]) for problem in report["problems"]]


@unittest.skipUnless(built("tools/ccl-info"), "no CLI11, or no nlohmann-json")
class Check(FaultCase):
    def finish(self, command: Sequence[str], env: Mapping[str, str], status: int) -> str:
        child = Child(command, env)
        self.addCleanup(child.close)
        eventually(child.has_ended)
        self.assertEqual(child.process.returncode, status, child.output())
        return child.output()

    def outputs(
        self,
        hosts: list[Host],
        status: int,
        *flags: str,
        prefixes: Prefixes | None = None,
        **env: str,
    ) -> list[str]:
        """Starts a rank on each entry of `hosts`, some of them through a further command."""
        env = {
            "CCL_COMM_ID": "10.1.0.1:2000",
            "CCL_SECRET": secrets.token_hex(8),
            "CCL_SIZE": str(len(hosts)),
            "CCL_SOCKET_IFNAME": "",
            "CCL_TIMEOUT": "60",
            **env,
        }
        ranks = []
        for rank, host in enumerate(hosts):
            command = [*host.enter, *(prefixes or {}).get(rank, []), *CHECK, *flags]
            ranks.append(Child(command, {**env, "CCL_RANK": str(rank)}))
            self.addCleanup(ranks[-1].close)
        for child in ranks:
            eventually(child.has_ended)
        outputs = [child.output() for child in ranks]
        for child in ranks:
            self.assertEqual(child.process.returncode, status, "".join(outputs))
        return outputs

    def report(
        self, hosts: list[Host], status: int, prefixes: Prefixes | None = None, **env: str
    ) -> dict[str, Any]:
        first, *others = self.outputs(hosts, status, "--json", prefixes=prefixes, **env)
        self.assertEqual("".join(others), "")
        report: dict[str, Any] = json.loads(first)
        self.assertEqual(report["ok"], status == 0)
        return report

    def test_a_healthy_cluster_has_each_pair_measured_and_no_problem(self) -> None:
        hosts = Lab(self).cluster(3)
        # The root is not on rank 0's host, and there are ports for only one pair at a time.
        env = {"CCL_COMM_ID": "10.1.0.3:2000", "CCL_PORT_RANGE": "30001-30002"}
        report = self.report([*hosts, hosts[1]], 0, None, **env)
        self.assertEqual([host["ranks"] for host in report["hosts"]], [[0], [1, 3], [2]])
        pairs = [list(pair) for pair in combinations(["node0", "node1", "node2"], 2)]
        self.assertEqual([link["hosts"] for link in report["links"]], pairs)
        for link in report["links"]:
            self.assertEqual((link["transport"], link["interfaces"]), ("Tcp", ["eth0", "eth0"]))
            self.assertGreater(min(link["latency_us"], *link["bandwidth"]), 0)

    def test_one_rate_limited_host_among_eight_is_found(self) -> None:
        hosts = Lab(self).cluster(8)
        for index, host in enumerate(hosts):
            # The other limits only keep the test from taking much CPU time.
            host.limit_rate("eth0", "8mbit" if index == 5 else "200mbit")
        report = self.report(hosts, 1)
        self.assertEqual(problems_of(report), [("bandwidth", ["node5"])], report)
        self.assertIn("A slow link at node5 (eth0), when it sends", report["problems"][0]["cause"])
        self.assertEqual(len(report["links"]), 28)

    def test_a_distant_host_is_found(self) -> None:
        lab = Lab(self)
        distant, gateway = lab.distant_cluster(2, delay_ms=20)
        lab.plug(gateway, "eth1", "10.9.0.1/24")
        gateway.run("ip link add up name relay type bridge")
        gateway.run("ip link set eth0 master relay; ip link set eth1 master relay")
        distant.run("ip link set eth0 mtu 1500")
        hosts = [distant, lab.host("node2"), lab.host("node3")]
        for index in (1, 2):
            lab.plug(hosts[index], "eth0", f"10.1.0.{index + 2}/24")
        self.assertIn(("latency", ["node0"]), problems_of(self.report(hosts, 1)))

    def test_a_closed_port_is_found_although_no_communicator_forms(self) -> None:
        hosts = Lab(self).cluster(4)
        hosts[2].drop('iifname != "lo" tcp sport != 2000')
        report = self.report(hosts, 1)
        self.assertEqual(problems_of(report), [("no_connection", ["node2"])], report)
        self.assertRegex(report["problems"][0]["cause"], "^A closed port")
        for link in report["links"]:
            self.assertEqual("error" in link, "node2" in link["hosts"])

    def test_a_host_that_cannot_be_dialled_is_found(self) -> None:
        hosts = Lab(self).cluster(2)
        hosts[1].filter('iifname != "lo" tcp flags == syn reject with tcp reset')
        self.assertEqual(problems_of(self.report(hosts, 1)), [("one_way", ["node1"])])

    def test_a_host_that_cannot_make_its_links_says_why(self) -> None:
        report = self.report(Lab(self).cluster(3), 1, {2: ["env", "CCL_SOCKET_IFNAME=ib0"]})
        self.assertEqual(problems_of(report), [("error", ["node2"])], report)
        self.assertIn("matches CCL_SOCKET_IFNAME=ib0", report["problems"][0]["cause"])

    def test_a_path_that_loses_long_packets_is_found(self) -> None:
        hosts = Lab(self).cluster(3)
        hosts[1].drop("ip saddr 10.1.0.3 ip length > 1200")
        output = self.outputs(hosts, 1)[0]
        self.assertIn("between node1 (eth0) and node2 (eth0) passed short messages but", output)
        self.assertRegex(output, "smaller MTU .* It is 1500 on node1")
        self.assertRegex(output, r"node0 +node2 +Tcp +eth0 - eth0 +[\d.]+ [um]s +[\d.]+ [MG]B/s")

    def test_a_host_that_cannot_reach_rank_0_is_named(self) -> None:
        hosts = Lab(self).cluster(2)
        hosts[0].drop("ip saddr 10.1.0.2")
        first, second = self.outputs(hosts, 1, CCL_TIMEOUT="2")
        self.assertRegex(first, r"problem: rank 1 did not join.*\n.*a closed port")
        self.assertRegex(second, "rank 1 on node1: .*10.1.0.1:2000.*a closed port")

    def test_settings_and_limits_that_differ_are_found(self) -> None:
        hosts = Lab(self).cluster(3)
        prefixes = {
            0: ["env", "NCCL_ALGO=Tree"],
            1: ["env", "CCL_SOCKET_IFNAME=eth0"],
            3: ["prlimit", "--memlock=16384"],
        }
        report = self.report([*hosts, hosts[2]], 1, prefixes=prefixes)
        expected = [("setting", ["node0"]), ("locked_memory", ["node2"])]
        self.assertEqual(problems_of(report), expected, report)
        setting, limit = report["problems"]
        self.assertEqual(setting["text"], "CCL_ALGO is tree on node0, but unset on node1, node2")
        self.assertIn("NCCL_ALGO in the environment", setting["cause"])
        self.assertEqual(limit["text"], "`ulimit -l` is only 16 KiB on node2 (rank 3)")
        self.assertIn("CCL_SOCKET_IFNAME is eth0 on node1", str(report["notes"]))
        self.assertTrue(all("bandwidth" in link for link in report["links"]))

    def test_a_host_without_the_others_transport_is_found(self) -> None:
        plugin = str(BUILD / "tests/libnccl-net-v8.so")
        hosts = [Lab(self).host("node")] * 3
        prefixes = {rank: ["env", f"CCL_HOSTID=host{rank}"] for rank in range(3)}
        prefixes[2].append("CCL_NET_PLUGIN=none")
        report = self.report(
            hosts, 1, prefixes=prefixes, CCL_COMM_ID="127.0.0.1:2000", CCL_NET_PLUGIN=plugin
        )
        self.assertEqual(problems_of(report), [("transport", ["host2"]), ("setting", ["host2"])])
        self.assertEqual(report["links"][0]["transport"], "NetPlugin")

    def test_a_low_lock_limit_on_all_ranks_is_a_problem_only_with_rdma(self) -> None:
        hosts = [Lab(self).host("node")] * 3
        prefixes = dict.fromkeys(range(3), ("prlimit", "--memlock=65536"))
        with tempfile.TemporaryDirectory() as sysfs:
            env = {"CCL_SYSFS_ROOT": sysfs, "CCL_COMM_ID": ""}
            self.report(hosts, 0, prefixes, **env)
            port = Path(sysfs, "class/infiniband/mlx5_0/ports/1")
            port.mkdir(parents=True)
            (port / "state").write_text("4: ACTIVE\n")
            report = self.report(hosts, 1, prefixes, **env)
        self.assertEqual(problems_of(report), [("locked_memory", ["node"])])

    def test_a_job_that_fails_although_its_links_work_is_found(self) -> None:
        prefixes = {1: ["env", f"CCL_TOPO_FILE={ROOT}/docs/example-server.xml"]}
        report = self.report([Lab(self).host("node")] * 2, 1, prefixes, CCL_COMM_ID="")
        self.assertEqual(problems_of(report), [("job", [])])
        self.assertIn("disagree on its topology", report["problems"][0]["cause"])

    def test_it_runs_under_mpirun(self) -> None:
        mpirun = shutil.which("mpirun.openmpi")
        if mpirun is None:
            self.skipTest("no Open MPI")
        flags = ["--oversubscribe", "--allow-run-as-root", "--mca", "oob_tcp_if_include", "lo"]
        command = [mpirun, *flags]
        for host in Lab(self).cluster(2):
            command += ["-np", "2", *host.enter, *CHECK, ":"]
        env = {"CCL_COMM_ID": "10.1.0.1:2000", "CCL_SOCKET_IFNAME": "eth0"}
        output = self.finish(command[:-1], env, 0)
        self.assertRegex(output, "Checked 4 ranks on 2 hosts\n(.*\n)*No problem was found")
