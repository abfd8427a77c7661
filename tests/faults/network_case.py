"""Starts jobs on the hosts of a Lab."""

from tests.faults.job import FaultCase, Job
from tests.faults.network import Host

WORK = "sum:1 sum:100003 others:3"


class NetworkCase(FaultCase):
    def launch(self, hosts: list[Host], steps: str, root: str = "10.1.0.1:2000", **env: str) -> Job:
        """A rank on each host. The choice of interface is ccl's, among those of the lab."""
        job = Job(self, len(hosts), "host", **{"CCL_COMM_ID": root, "CCL_SOCKET_IFNAME": "", **env})
        for rank, host in enumerate(hosts):
            job.start_rank(rank, steps, host.enter)
        return job

    def launch_with_id(self, hosts: list[Host], steps: str, **env: str) -> Job:
        job = Job(self, len(hosts), "host", CCL_SOCKET_IFNAME="", **env)
        job.spawn(0, f"threads:0:1:{job.size} {steps}", hosts[0].enter)
        job.hear([0], "id .* made")
        word = job.output().split()[3]
        for rank in job.others(0):
            job.spawn(rank, f"threads:{rank}:1:{job.size}:{word} {steps}", hosts[rank].enter)
        return job
