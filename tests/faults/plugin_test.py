"""Network plugins, with one that runs over loopback sockets."""

from tests.faults.job import FaultCase, Job

WORK = "sum:1 sum:300007 others:20011 all_to_all:70001 split"


class Plugins(FaultCase):
    under_sanitizers = True

    def job(self, size: int, plugin: str = "v11", **env: str) -> Job:
        folder = str(self.build / "tests")
        return Job(self, size, "plugin", LD_LIBRARY_PATH=folder, CCL_NET_PLUGIN=plugin, **env)

    def test_every_version_of_the_interface_carries_data(self) -> None:
        for version in range(6, 13):
            job = self.job(2, f"v{version}").start("sum:70001 describe")
            job.succeed()
            job.hear([0], f"to rank 1 .*NetPlugin .Loopback, by version {version} ")

    def test_every_call_works(self) -> None:
        for algorithm in ("auto", "ring"):
            self.job(3, CCL_ALGO=algorithm).start(WORK).succeed()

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

    def test_a_plugin_that_was_asked_for_and_is_missing_or_broken_is_an_error(self) -> None:
        for name, fault, cause in [
            ("absent", "", "libnccl-net-absent.so: cannot open"),
            ("libm.so.6", "", "exports none of ncclNetPlugin_v6 to _v12"),
            ("v11", "init", "init of the plugin Loopback returned 2: the cable is out in init"),
            ("v8", "devices", "it has no device"),
        ]:
            job = self.job(2, "v11")
            job.start_rank(0, "sum:1")
            job.start_rank(1, "sum:1", CCL_NET_PLUGIN=name, LOOPBACK_NET_FAULT=fault)
            job.hear([1], f"invalid_argument .*CCL_NET_PLUGIN is {name}, but .*{cause}")
            job.hear([0], f"peer_lost by 1: rank 1 could not join: .*{cause}")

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
