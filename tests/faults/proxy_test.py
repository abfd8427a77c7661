"""The GPU's proxy, driven from the CPU, over each host transport."""

from tests.faults.job import FaultCase, Job


class Proxy(FaultCase):
    under_sanitizers = True

    def test_queues_keep_their_order_and_data_and_a_rank_may_leave_first(self) -> None:
        plugin = str(self.build / "tests/libnccl-net-v11.so")
        for stack in ("in_process", "shm", "tcp", "plugin"):
            Job(self, 3, stack, CCL_NET_PLUGIN=plugin).start(
                "proxy:60 sleep:300@1 healthy"
            ).succeed()

    def test_an_idle_proxy_sleeps_on_its_links_and_does_not_poll_them(self) -> None:
        for stack in ("shm", "tcp"):
            Job(self, 2, stack).start("idle_proxy").succeed()

    def test_a_killed_rank_ends_the_others_proxies(self) -> None:
        job = Job(self, 3, "tcp").start("ready proxy:100000000 rescue shrink proxy:20").ready()
        job[2].kill()
        job.hear([0, 1], "peer_lost by 2")
        job.succeed(2)
