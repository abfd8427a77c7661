"""Verbs, on the two Soft-RoCE devices of the guest that scripts/softroce-run boots."""

import os
import re
import subprocess
import unittest
from pathlib import Path

from tests.faults.job import FaultCase, Job


def packets_sent(device: str) -> int:
    return int(Path(f"/sys/class/infiniband/{device}/ports/1/hw_counters/sent_pkts").read_text())


def ip(command: str) -> None:
    subprocess.check_call(["ip", *command.split()])


def connected_ports() -> list[str]:
    pairs = subprocess.check_output(["rdma", "resource", "show", "qp"], text=True)
    return re.findall(r"link (\S+) .* type RC state RTS", pairs)


@unittest.skipUnless("TEST_IN_GUEST" in os.environ, "these run only through in_rdma_guest.sh")
class Rdma(FaultCase):
    def launch(self, size: int, steps: str, hosts: int = 0, **env: str) -> Job:
        job = Job(self, size, "rdma", **env)
        for rank in range(size):
            job.start_rank(rank, steps, CCL_HOSTID=f"host{rank % (hosts or size)}")
        return job

    def test_queue_pairs_get_the_fabrics_settings_even_if_a_step_times_out(self) -> None:
        spy = str(self.build / "tests/libverbs-spy.so")
        job = Job(self, 2, "rdma", LD_PRELOAD=spy, VERBS_SPY_TIMEOUTS="2", CCL_TRAFFIC_CLASS="40")
        settings = {"TC": 106, "SL": 3, "TIMEOUT": 22, "RETRY_CNT": 5, "QPS_PER_CONNECTION": 3}
        env = {f"NCCL_IB_{name}": str(value) for name, value in settings.items()}
        env["NCCL_IB_PCI_RELAXED_ORDERING"] = "0"
        steps = "sum:1 ready proxy:6"
        job.start_rank(0, steps, (), CCL_HOSTID="one", **env)
        job.start_rank(1, steps, CCL_HOSTID="other")
        job.succeed()
        for rank, wanted in enumerate(
            ["tc 106 sl 3 timeout 22 retry 5", "tc 40 sl 0 timeout 20 retry 6"]
        ):
            first_call = job[rank].output().partition("ready")[0]
            self.assertEqual(re.findall("spy: (.*) pkey 0", first_call), 2 * 3 * [wanted])
        for rank, ordering in enumerate(["strict", "relaxed"]):
            orderings = re.findall(r"spy: (\w+) ordering", job[rank].output())
            self.assertEqual(set(orderings), {ordering})

    def test_payloads_that_arrive_during_a_flush_share_the_next(self) -> None:
        spy = str(self.build / "tests/libverbs-spy.so")
        job = self.launch(2, "direct_proxy:20", LD_PRELOAD=spy, CCL_IB_HCA="rxe0")
        job.succeed()
        flushes, puts = (job.output().count(f"spy: {what}") for what in ("flush", "put"))
        self.assertTrue(0 < flushes < 3 * puts // 4, f"{flushes} flushes for {puts} payloads")

    def test_a_low_limit_on_locked_memory_is_found_at_joining(self) -> None:
        job = Job(self, 2, "rdma")
        steps = "second others:3 second.sum:1 describe second.describe"
        # Rank 0 has CAP_IPC_LOCK. Rank 1 has room for the links of one communicator.
        job.start_rank(0, steps, ["prlimit", f"--memlock={5 << 20}"], CCL_HOSTID="one")
        limit = ["prlimit", f"--memlock={60 << 20}", "setpriv", "--bounding-set=-ipc_lock"]
        job.start_rank(1, steps, limit, CCL_HOSTID="other")
        job.succeed()
        self.assertEqual(re.findall(r"to rank 1 .*?\): (\w+)", job[0].output()), ["Verbs", "Tcp"])
        self.assertIn("WARN RDMA is not used, since `ulimit -l` is 61440 KiB", job[1].output())

    def test_every_call_works_and_both_devices_carry_data(self) -> None:
        before = [packets_sent(device) for device in ("rxe0", "rxe1")]
        job = self.launch(2, "sum:1 sum:400009 others:3 others:1001 split describe")
        job.succeed()
        job.hear([0], "to rank 1 .*Verbs .RoCE from rxe0:1 GID 1 rxe1:1 GID 1")
        for device, packets in zip(("rxe0", "rxe1"), before, strict=True):
            self.assertGreater(packets_sent(device) - packets, 200, device)

    def test_unequal_hosts_mix_shared_memory_and_verbs(self) -> None:
        job = self.launch(3, "sum:1 sum:40009 others:1001 random_tags:1 describe", hosts=2)
        job.succeed()
        job.hear([0], "to rank 1 .*: Verbs")
        job.hear([0], "to rank 2 .*: Shm")

    def test_a_ring_connects_only_neighbours(self) -> None:
        job = self.launch(4, "sum:1001 ready pause", CCL_ALGO="ring", CCL_IB_HCA="=rxe1:1").ready()
        self.assertEqual(connected_ports(), 8 * ["rxe1/1"])
        job.resume()
        job.succeed()

    def test_a_sender_waits_for_a_late_receiver_and_may_then_exit(self) -> None:
        sends = " ".join(3 * ["send_to:1@0"])
        self.launch(2, f"barrier sleep:500@1 {sends} exit@0 " + 3 * "recv_from:0 ").succeed()

    def test_registered_buffers_are_sent_without_a_copy(self) -> None:
        steps = "registered:5003 send_unreadable_to:1@0 register_nothing@1 recv_from:0@1"
        self.launch(2, steps).succeed()

    def test_the_proxy_stages_and_puts_straight_into_registered_memory(self) -> None:
        job = Job(self, 2, "rdma")
        job.start_rank(0, "direct_proxy:30 idle_proxy split", CCL_HOSTID="one")
        job.start_rank(1, "proxy:30 idle_proxy split", CCL_HOSTID="other")
        job.succeed()

    def test_a_rank_that_is_killed_in_mid_transfer_is_named_and_the_rest_go_on(self) -> None:
        job = self.launch(3, "sum:100003 ready sum_for_ever:100003 rescue shrink sum:20011")
        job.ready()[1].kill()
        job.hear([0, 2], "peer_lost by 1")
        job.succeed(1)

    def test_a_stopped_rank_and_one_that_disagrees_are_named(self) -> None:
        job = self.launch(2, "sum:1 freeze@1 sum:20011", CCL_TIMEOUT="6")
        job.hear([0], "timeout by 1: rank 1 .* is stopped")
        job = self.launch(2, "fenced_sum:1001@0 fenced_sum:1002@1")
        job.hear([0, 1], "mismatch .*1001 x int64")
        job.end()

    def test_with_no_usable_port_tcp_serves_and_says_why(self) -> None:
        low_limit = ["prlimit", "--memlock=65536", "setpriv", "--bounding-set=-ipc_lock"]
        for prefix, env, why in [
            ([], {"CCL_IB_DISABLE": "1"}, "CCL_IB_DISABLE is set"),
            ([], {"NCCL_IB_HCA": "mlx5"}, "rxe0 does not match CCL_IB_HCA=mlx5"),
            ([], {"CCL_IB_GID_INDEX": "7"}, "rxe0:1 has no GID at CCL_IB_GID_INDEX=7"),
            ([], {"NCCL_IB_PKEY": "0x8001"}, "rxe0:1 has no partition key at CCL_IB_PKEY=32769"),
            (low_limit, {}, "`ulimit -l` is 64 KiB"),
        ]:
            job = Job(self, 2, "rdma")
            job.start_rank(0, "sum:1 describe", prefix, CCL_HOSTID="one", **env)
            job.start_rank(1, "sum:1 describe", CCL_HOSTID="other")
            job.succeed()
            job.hear([0, 1], f"to rank .*: Tcp .*not Verbs: .*{why}")

    # Cases run in the order of their names, and these must be last since they disturb the others.
    def test_with_separate_rails_only_ports_of_one_subnet_are_paired(self) -> None:
        ip("link set port1 nomaster")
        ip("address del 10.77.0.2/24 dev roce1")
        ip("address add 10.77.0.130/25 dev roce1")
        job = Job(self, 2, "rdma")
        job.start_rank(0, "sum:1 ready pause", CCL_HOSTID="one")
        job.start_rank(1, "sum:1 ready pause", CCL_HOSTID="other", CCL_IB_HCA="rxe1")
        job.ready()
        self.assertEqual(connected_ports(), 2 * ["rxe1/1"])
        job.resume()
        job.succeed()

        job = Job(self, 2, "rdma", CCL_TIMEOUT="10", CCL_IB_TIMEOUT="14")
        for rank in range(2):
            job.start_rank(rank, "sum:1", CCL_HOSTID=f"host{rank}", CCL_IB_HCA=f"rxe{rank}")
        for port in (r"rxe0:1 \(GID 1, 10.77.0.1/24", r"rxe1:1 \(GID 1, 10.77.0.130/25"):
            job.hear([0, 1], f".*the link from rank . to rank . .*{port}.*expected routes")
        job.end()

    def test_yet_another_port_serves_when_one_is_down(self) -> None:
        ip("link set roce0 down")
        self.addCleanup(ip, "link set roce0 up")
        job = self.launch(2, "sum:20011 describe")
        job.succeed()
        job.hear([0], "to rank 1 .*Verbs .RoCE from rxe1:1 GID 1;")
