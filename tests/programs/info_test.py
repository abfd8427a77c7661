"""Runs ccl-info as a user would, and checks its plans against the files themselves."""

import json
import tempfile
import unittest
from collections import Counter
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from scripts.process import BUILD, ROOT, run
from scripts.toolchain import built

INFO = BUILD / "tools/ccl-info"
EXAMPLE = ROOT / "docs/example-server.xml"
# Real machines' files have licences of their own, so they are kept beside the project.
PUBLISHED = ROOT.parent / "shared/topologies"
needs_published = unittest.skipUnless(PUBLISHED.is_dir(), "no published topology files")


def hops(ring: list[int]) -> list[tuple[int, int]]:
    return list(zip(ring, ring[1:] + ring[:1], strict=True))


def nvlinks_in(path: Path) -> Counter[tuple[int, int]]:
    devices = [pci for pci in ElementTree.parse(path).iter("pci") if pci.find("gpu") is not None]
    ids = sorted(pci.attrib["busid"] for pci in devices)
    links: Counter[tuple[int, int]] = Counter()
    for pci in devices:
        for link in pci.iter("nvlink"):
            ends = ids.index(pci.attrib["busid"]), ids.index(link.attrib["target"])
            links[ends] += int(link.attrib["count"])
    return links


@unittest.skipUnless(built("tools/ccl-info"), "no CLI11, or no nlohmann-json")
class Info(unittest.TestCase):
    def setUp(self) -> None:
        scratch = tempfile.TemporaryDirectory()
        self.addCleanup(scratch.cleanup)
        self.scratch = Path(scratch.name)

    def output_of(self, *flags: str | Path, status: int = 0, **env: str) -> str:
        finished = run([INFO, *flags], 60, env)
        self.assertEqual(finished.status, status, finished.describe())
        return finished.output

    def plan_of(self, path: Path, nodes: int = 1) -> dict[str, Any]:
        plan: dict[str, Any] = json.loads(
            self.output_of("--topo", path, "--nodes", str(nodes), "--json")
        )
        ranks = list(range(nodes * len(plan["gpus"])))
        self.assertTrue(plan["rings"] and plan["trees"])
        for ring in plan["rings"]:
            self.assertCountEqual(ring, ranks)
        for parents in plan["trees"]:
            reached = [-1]
            for parent in reached:
                reached += [rank for rank in ranks if parents[rank] == parent]
            self.assertEqual((parents.count(-1), sorted(reached[1:])), (1, ranks))
        return plan

    @needs_published
    def test_every_published_machine_has_a_plan(self) -> None:
        for name, gpus, nics in [
            ("aws-p4d", 8, 4),
            ("azure-ncv4", 4, 1),
            ("azure-ndv4", 8, 8),
            ("oci-h100x8", 8, 8),
            ("rtx3090x8", 8, 1),
            ("v100x8-cubemesh", 8, 3),
        ]:
            for nodes in (1, 2, 5):
                plan = self.plan_of(PUBLISHED / f"{name}.xml", nodes)
                self.assertEqual((len(plan["gpus"]), len(plan["nics"])), (gpus, nics), name)

    @needs_published
    def test_the_rings_are_as_many_and_as_good_as_nccls(self) -> None:
        order = ["LOC", "NVL", "PIX", "PXB", "PHB", "SYS"]
        for name, nodes in [("azure-ncv4", 1), ("rtx3090x8", 2), ("v100x8-cubemesh", 1)]:
            theirs = ElementTree.parse(PUBLISHED / f"graphs/{name}.xml").getroot()[0].attrib
            plan = self.plan_of(PUBLISHED / f"{name}.xml", nodes)
            self.assertGreaterEqual(len(plan["rings"]), int(theirs["nchannels"]), name)
            for one, other in (hop for ring in plan["rings"] for hop in hops(ring)):
                if max(one, other) < len(plan["gpus"]):
                    kind = plan["gpus"][one]["paths"][other]["type"]
                    self.assertLessEqual(order.index(kind), order.index(theirs["typeintra"]))

    @needs_published
    def test_the_cube_mesh_has_six_rings_that_use_each_nvlink_once(self) -> None:
        path = PUBLISHED / "v100x8-cubemesh.xml"
        rings = self.plan_of(path)["rings"]
        self.assertEqual(len(rings), 6)
        self.assertEqual(Counter(hop for ring in rings for hop in hops(ring)), nvlinks_in(path))

    @needs_published
    def test_the_h100_machine_uses_all_sixteen_ports(self) -> None:
        plan = self.plan_of(PUBLISHED / "oci-h100x8.xml", 4)
        for way in ("in", "out"):
            self.assertEqual(len({nics[way] for nics in plan["ring_nics"]}), 16)

    @needs_published
    def test_h100_nodes_with_400_gb_nics_are_predicted_near_published_figures(self) -> None:
        tree = ElementTree.parse(PUBLISHED / "oci-h100x8.xml")
        for nic in tree.iter("nic"):
            nic.remove(nic[1])
            nic[0].set("speed", "400000")
        tree.write(self.scratch / "h100.xml")
        for nodes in (2, 3, 8):
            plan = self.plan_of(self.scratch / "h100.xml", nodes)
            self.assertEqual(len({nics["out"] for nics in plan["ring_nics"]}), 8)
            # Providers publish about 386 GB/s for a ring's all-reduce.
            self.assertAlmostEqual(plan["bus_bandwidth"], 386, delta=0.15 * 386)

    def test_the_p2p_level_changes_the_prediction_only_if_a_ring_is_beyond_it(self) -> None:
        def bandwidth(**env: str) -> float:
            return float(
                json.loads(self.output_of("--topo", path, "--json", **env))["bus_bandwidth"]
            )

        path = EXAMPLE
        self.assertEqual(bandwidth(NCCL_P2P_LEVEL="NVL"), bandwidth())
        self.assertEqual(bandwidth(NCCL_P2P_LEVEL="LOC"), bandwidth(NCCL_P2P_DISABLE="1"))
        self.assertLess(bandwidth(NCCL_P2P_LEVEL="LOC"), bandwidth())
        path = self.scratch / "pcie.xml"
        path.write_text(EXAMPLE.read_text().replace("nvlink", "unknown"))
        # Shared host memory fills PCIe as peer access does, and a proxy does not.
        self.assertAlmostEqual(bandwidth(), bandwidth(NCCL_P2P_LEVEL="SYS"), delta=0.1)
        self.assertLess(bandwidth(NCCL_SHM_DISABLE="1"), bandwidth())

    def test_the_example_is_explained(self) -> None:
        # Two rings round the square, each as wide as the two NVLinks of its narrow sides.
        self.assertAlmostEqual(self.plan_of(EXAMPLE)["bus_bandwidth"], 2 * 2 * 20, delta=0.1)
        output = self.output_of("--topo", EXAMPLE, "--nodes", "2")
        self.assertRegex(output, r"link 0 -> \d: NVL, \d+ GB/s \(NVLink; no better")
        self.assertRegex(output, r"NIC mlx5_0: PIX, 24 GB/s")
        self.assertIn("warning: the PCIe link of GPU 0000:84:00.0 is narrowed to x8 of x16", output)

    def test_the_picture_in_the_docs_is_current(self) -> None:
        self.output_of("--topo", EXAMPLE, "--svg", self.scratch / "new.svg")
        self.assertEqual(
            (self.scratch / "new.svg").read_text(), EXAMPLE.with_suffix(".svg").read_text()
        )

    def test_a_name_stays_text_in_xml_json_and_svg(self) -> None:
        odd, svg, dump = (self.scratch / name for name in ("odd.xml", "odd.svg", "dump.xml"))
        odd.write_text(EXAMPLE.read_text().replace("mlx5_0", "&lt;b&gt;&quot;\\&amp;"))
        plan = json.loads(self.output_of("--topo", odd, "--json", "--svg", svg, "--xml", dump))
        name = '<b>"\\&'
        self.assertEqual(plan["nics"][0]["ports"][0]["name"], name)
        self.assertIn(name, [element.text for element in ElementTree.parse(svg).iter()])
        self.assertEqual(next(ElementTree.parse(dump).iter("net")).attrib["name"], name)
        self.assertEqual(self.plan_of(dump), plan)

    def test_this_machine_and_its_dump_are_alike(self) -> None:
        dump = self.scratch / "dump.xml"
        own = json.loads(self.output_of("--json", "--ranks", "2", "--xml", dump))
        self.assertEqual(own["rings"], [[0, 1]])
        self.assertEqual(json.loads(self.output_of("--json", "--ranks", "2", "--topo", dump)), own)

    def test_settings_are_shown_with_their_sources(self) -> None:
        file = self.scratch / "ccl.conf"
        file.write_text("\nCCL_TIMEOUT=90\nCCL_SECRET=swordfish\n")
        output = self.output_of("--config", CCL_CONF_FILE=str(file), NCCL_ALGO="Tree")
        self.assertRegex(output, rf"CCL_TIMEOUT +90s +CCL_TIMEOUT at {file}:2")
        self.assertRegex(output, r"CCL_ALGO +tree +NCCL_ALGO in the environment")
        self.assertRegex(output, r"CCL_IB_HCA +\(unset\)")
        self.assertNotIn("swordfish", output)

    def test_bad_input_is_one_line_with_the_cause(self) -> None:
        cut = self.scratch / "cut.xml"
        cut.write_text(EXAMPLE.read_text()[:400])
        cases: list[tuple[list[str | Path], str]] = [
            (["--topo", cut], "cut.xml:5: "),
            (["--topo", self.scratch / "none.xml"], "No such file"),
            (["--topo", self.scratch], "Is a directory"),
            (["--topo", "/dev/zero"], "at most 16 MiB"),
            (["--topo"], "--topo: 1 required"),
            (["--nodes", "0"], "--nodes: Value 0 not in range"),
            (["--topo", EXAMPLE, "--nodes", "999999999"], "over 1048576 ranks"),
            (["--svg", self.scratch / "none/a.svg"], "cannot write"),
            (["--fast"], "not expected: --fast"),
            ([EXAMPLE], "goes after --topo"),
        ]
        for flags, cause in cases:
            (line,) = self.output_of(*flags, status=2).splitlines()
            self.assertIn(cause, line)
        self.assertIn("CCL_TIMEOUT", self.output_of("--config", status=2, CCL_TIMEOUT="soon"))
