"""What the tests of the ways in share."""

from scripts.toolchain import NVCC, has_gpu, has_verbs
from tests.packaging import copies
from tests.packaging.copies import FEATURES, VERSION
from tests.packaging.scratch import ScratchTest, output_of
from tests.packaging.ways import Builder, Consumer, Way

ON_GPU = ["gpu"] if has_gpu() else []
MIXED_OUTPUT = "host: correct\n" + "device: correct\n" * len(ON_GPU)


class WayTest(ScratchTest):
    def check_program(self, consumer: Consumer, build: Builder, name: str) -> None:
        build(name)
        kept = [feature for feature in FEATURES if feature not in consumer.without]
        files = 2 if name == "light" else 1
        self.assertEqual(
            output_of([consumer.build / name]).splitlines(), [" ".join([VERSION, *kept])] * files
        )

    def check_all_parts(self, way: Way, without: copies.Features = ()) -> None:
        consumer = Consumer(self.scratch / "consumer", without, bool(NVCC), has_verbs())
        build = way(consumer)
        self.check_program(consumer, build, "host")
        if consumer.verbs:
            self.check_program(consumer, build, "verbs")
        if consumer.cuda:
            self.check_program(consumer, build, "light")
        if consumer.cuda and ON_GPU:
            build("mixed")
            self.assertEqual(output_of([consumer.build / "mixed", *ON_GPU]), MIXED_OUTPUT)
        if not (consumer.cuda and consumer.verbs):
            self.skipTest("the host part passed, but there is no CUDA toolkit or no rdma-core")
