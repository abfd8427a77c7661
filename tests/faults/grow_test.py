"""Newcomers on hosts of their own. tests/grow_test.cpp and the chaos test cover one host."""

import tempfile

from tests.faults.network import Lab
from tests.faults.network_case import WORK, NetworkCase


class Grow(NetworkCase):
    def test_the_host_of_the_jobs_address_is_replaced(self) -> None:
        hosts = Lab(self).cluster(4)
        steps = f"grow_to:4 {WORK}"
        job = self.launch(hosts[:3], f"ready sum_for_ever:1 rescue shrink {steps}").ready()
        job[0].kill()
        job.hear([1, 2], "shrunk to 1 2[.]")
        # Nobody listens at the address until its own host has a newcomer.
        for label, host in [(3, hosts[3]), (4, hosts[0])]:
            job.spawn(label, f"newcomer:{label} {steps}", host.enter)
        job.succeed(0)
        job.hear([4], "grown to rank 2 of 4")
        job.hear([3], "grown to rank 3 of 4")

    def test_a_job_on_one_host_invites_another(self) -> None:
        hosts = Lab(self).cluster(2)
        steps = f"grow_to:3 {WORK}"
        job = self.launch([hosts[0]] * 2, f"invite@1 {steps}", root="")
        job.hear([1], "id .* made")
        job.spawn(2, f"newcomer:2:{job[1].output().split()[3]} {steps}", hosts[1].enter)
        job.succeed()
        job.hear([2], "done")

    def test_without_a_secret_a_newcomer_needs_the_users_key(self) -> None:
        hosts = Lab(self).cluster(3)
        home, other = (self.enterContext(tempfile.TemporaryDirectory()) for _ in range(2))
        steps = f"grow_to:3 {WORK}"
        job = self.launch(hosts[:2], steps, CCL_SECRET="", HOME=home)
        job.spawn(2, f"newcomer:2 {steps}", hosts[2].enter, HOME=other)
        job.end(0, 1)
        self.assertRegex(job[2].output(), "mismatch .*~/.ccl.key")
        job.spawn(2, f"newcomer:2 {steps}", hosts[2].enter)
        job.succeed()
