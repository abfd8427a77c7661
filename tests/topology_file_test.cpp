#include <algorithm>
#include <ccl/detail/topo/hca_setting.hpp>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "support/catch.hpp"
#include "support/machines.hpp"

namespace {

using namespace ccl::detail;
using namespace ccl::testing;

const char* const clean = R"(<system version="1">
  <cpu numaid="0" affinity="0000,000000f1">
    <pci busid="0000:0b:00.0" class="0x030200" link_speed="8 GT/s" link_width="16">
      <gpu sm="70"><nvlink target="0000:0a:00.0" count="2" tclass="0x030200"/></gpu>
    </pci>
    <pci busid="0000:0a:00.0" class="0x030200" link_speed="2.5 GT/s PCIe" link_width="4">
      <gpu sm="70"/>
    </pci>
    <nic><net name="eth0" speed="25000"/></nic>
  </cpu>
</system>
)";

std::string replaced(std::string words, const std::string& from, const std::string& to) {
  for (std::size_t at = 0; (at = words.find(from, at)) != std::string::npos; at += to.size()) {
    words.replace(at, from.size(), to);
  }
  return words;
}

std::string summary_of(const std::string& xml) {
  const Machine machine = machine_of(xml);
  std::string out;
  for (std::size_t index = 0; index < machine.links.size(); index += 2) {
    const TopoLink& wire = machine.links[index];
    out += text("{} - {} {}\n", machine.label(wire.from), machine.label(wire.to), wire.bandwidth);
  }
  return out;
}

std::string refusal_of(const std::string& xml) {
  const auto machine = try_machine(xml);
  if (machine) return "accepted";
  CHECK(machine.error().code() == ccl::Errc::invalid_argument);
  return machine.error().what();
}

}  // namespace

TEST_CASE("a topology file gives devices, wires and their bandwidths") {
  CHECK(summary_of(clean) ==
        "GPU 0000:0b:00.0 - NUMA node 0 12000\n"
        "GPU 0000:0a:00.0 - NUMA node 0 750\n"
        "NIC  - NUMA node 0 5000000\n"
        "NIC eth0 - NIC  3125\n"
        "GPU 0000:0b:00.0 - GPU 0000:0a:00.0 40000\n");
  const Machine machine = machine_of(clean);
  CHECK(machine[machine.gpus[0]].name == "0000:0a:00.0");
  CHECK(machine[machine.cpus[0]].cpus[0] == std::byte{0xf1});
  CHECK(machine_of(replaced(clean, "0000,000000f1", "0,4-7"))[0].cpus[0] == std::byte{0xf1});
}

TEST_CASE("a topology file reads the same however it is spelled") {
  std::string wide = "\xFF\xFE";
  for (const char letter : std::string{clean}) wide += {letter, '\0'};
  for (const std::string& variant :
       {std::string{"<?xml version='1.0'?>\n<!DOCTYPE system [<!ENTITY a 'b'>]>\n"} + clean,
        std::string{"\xEF\xBB\xBF<!-- <gpu> -- -->\n"} + clean + "<!-- end -->", wide,
        replaced(clean, "\n", "\r\n"), replaced(clean, "\n", ""), replaced(clean, "\"", "'"),
        replaced(clean, "0000:0a", "00000000:0A"), replaced(clean, "0b:", "0B:"),
        replaced(clean, "=", " =\n "), replaced(clean, "\" ", "\""),
        replaced(clean, "eth0", "&#101;th&#x30;"),
        replaced(clean, "<nic>",
                 "<rack a='1'>text<pci busid='x'/><![CDATA[<]]></rack><nic size='9'>")}) {
    CAPTURE(variant);
    CHECK(summary_of(variant) == summary_of(clean));
  }
}

TEST_CASE("a topology file that is written reads back the same, whatever its names") {
  const std::string xml = replaced(clean, "\"eth0\"", "'<a \"b\" &amp; & c>\xE9'");
  const std::string written = write_xml(*XmlReader::read(xml, "file"));
  CHECK(written.find("&lt;a &quot;b&quot; &amp; &amp; c&gt;\xC3\xA9") != std::string::npos);
  CHECK(summary_of(written) == summary_of(xml));
  CHECK(write_xml(*XmlReader::read(written, "file")) == written);
}

TEST_CASE("a topology file that is cut short anywhere is refused with its line") {
  const std::string whole = clean;
  for (std::size_t length = 0; length + 1 < whole.size(); ++length) {
    const std::string start = whole.substr(0, length);
    CAPTURE(start, refusal_of(start));
    REQUIRE(refusal_of(start).starts_with(
        text("file:{}: ", 1 + std::count(start.begin(), start.end(), '\n'))));
  }
}

TEST_CASE("a bad topology file is refused with its line and the cause") {
  std::string deep = "<system><cpu>\n";
  for (int level = 0; level < 100'000; ++level) deep += "<x>";
  const std::vector<std::pair<std::string, std::string>> cases{
      {"", "file:1: there is no <system> element"},
      {"{\"gpus\": 8}", "file:1: expected XML, but found \"{\"gpus\": 8}\""},
      {"\n<graphs/>\n", "file:2: the outermost element is \"graphs\", not <system>"},
      {"<system/>", "file:1: there is no <cpu>, so the file describes no machine"},
      {"<system><pci/></system>", "file:1: <pci> must be inside a <cpu>"},
      {std::string{clean} + clean, "file:12: there is more after </system>"},
      {deep, "file:2: elements are nested over 64 deep"},
      {clean + std::string(16 << 20, ' '), "file:12: a topology file may have at most 16 MiB"},
      {replaced(clean, "</gpu>", "</pci>"), "file:4: the element \"gpu\" of line 4 is not closed"},
      {replaced(clean, "\"25000\"", "25000"), "file:9: expected a value in quotes after \"speed\""},
      {replaced(clean, "\"2\"", "\"two\""),
       "file:4: count is \"two\"; expected a whole number up to 1024"},
      {replaced(clean, "8 GT/s", "fast"),
       "file:3: link_speed is \"fast\"; expected a rate such as 16 GT/s"},
      {replaced(clean, "f1", "g1"),
       "file:2: affinity is \"0000,000000g1\"; expected a hexadecimal mask"},
      {replaced(clean, "0b:00.0", "0A:00.0"), "file:6: there are two GPUs at 0000:0a:00.0"},
      {replaced(clean, "0000:0b:00.0", "first"),
       "file:3: busid is \"first\"; expected a bus ID such as 0000:06:00.0"}};
  for (const auto& [xml, message] : cases) CHECK(refusal_of(xml) == message);
  CHECK(refusal_of(Server{.gpus = 129}.xml()).ends_with("a machine may have at most 128 GPUs"));
}

TEST_CASE("a damaged topology file is refused or planned for") {
  std::mt19937 random{5};
  const std::string whole = Server{4, 2, 1, [](int a, int b) { return (a + b) % 2; }}.xml();
  int planned = 0;
  for (int round = 0; round < 300; ++round) {
    std::string xml = whole;
    xml[random() % xml.size()] = "0019af\"<>/ -"[random() % 12];
    const auto machine = try_machine(xml);
    if (!machine) {
      REQUIRE(std::string{machine.error().what()}.starts_with("file:"));
    } else if (!machine->gpus.empty()) {
      const NodeRoutes routes =
          NodeRouter::run(*machine, machine->gpus, machine->ports, round % 2 == 0);
      REQUIRE(routes.rings.rings.at(0).sites.size() == machine->gpus.size());
      ++planned;
    }
  }
  CHECK(planned > 30);
}

TEST_CASE("the routes of a host with hundreds of NICs reach other ranks whole") {
  std::string xml = "<system><cpu>";
  for (int nic = 0; nic < 300; ++nic)
    xml += text("<pci busid='{}' class='0x02' link_width='1' max_link_width='2'/>", nic);
  const Machine machine = machine_of(xml + "</cpu></system>");
  const NodeRoutes sent = NodeRouter::run(machine, machine.cpus, machine.ports, false);
  const NodeRoutes received = decode_routes(encode_routes(sent));
  REQUIRE(received.ports.size() == 300);
  CHECK(received.to_port(0, 299).bandwidth == sent.to_port(0, 299).bandwidth);
  CHECK(sent.warnings.size() > 300);
  CHECK(received.warnings == sent.warnings);
}

TEST_CASE("CCL_IB_HCA picks devices and ports as NCCL's setting does") {
  CHECK(hca_matches("", "mlx5_0", 1));
  CHECK(hca_matches("mlx5_1", "mlx5_10", 1));
  CHECK_FALSE(hca_matches("=mlx5_1", "mlx5_10", 1));
  CHECK(hca_matches("=mlx5_0:2,mlx5_1:1:0", "mlx5_1", 1));
  CHECK_FALSE(hca_matches("=mlx5_0:2,mlx5_1:1:0", "mlx5_0", 1));
  CHECK(hca_matches("mlx5_0:2", "mlx5_0"));
  CHECK_FALSE(hca_matches("^=mlx5_0:2", "mlx5_0", 2));
  CHECK(hca_matches("^=mlx5_0:2", "mlx5_0", 1));
  CHECK(hca_matches("^=mlx5_0:2", "mlx5_0"));
  CHECK_FALSE(hca_matches("^mlx", "mlx5_0"));
}

TEST_CASE("the two levels of a Broadcom switch count as one") {
  const auto machine_with = [](const char* device, const char* upper, const char* lower) {
    const auto bridge = [&](int bus, const char* role, const std::string& inside) {
      return text(R"(<pci busid="0:{}:0.0" vendor="0x1000" device="{}" subsystem_vendor="0x1000")"
                  R"( subsystem_device="{}">{}</pci>)",
                  bus, device, role, inside);
    };
    const std::string gpu = R"(<pci busid="0:8:0.0" class="0x03"/>)";
    const std::string nic = R"(<pci busid="0:9:0.0" class="0x02"/>)";
    return machine_of(text("<system><cpu>{}{}</cpu></system>",
                           bridge(1, upper, bridge(2, lower, gpu) + bridge(3, lower, nic)),
                           bridge(4, upper, R"(<pcilink target="0:3:0.0"/>)")));
  };
  const auto path_in = [](const Machine& machine) {
    return PathFinder{machine}.between(machine.gpus[0], machine.ports[0]).type;
  };
  CHECK(path_in(machine_with("0xc010", "0xa096", "0xa064")) == PathType::pix);
  CHECK(path_in(machine_with("0xc030", "0x0072", "0x0072")) == PathType::pxb);
  CHECK(path_in(machine_with("0x8747", "0x0072", "0x1003")) == PathType::pxb);
  const Machine fifth = machine_with("0xC030", "0x0072", "0x1003");
  CHECK(path_in(fifth) == PathType::pix);
  CHECK(fifth.link_between(fifth.find(DeviceKind::pci_switch, "0000:04:00.0"),
                           fifth.find(DeviceKind::pci_switch, "0000:01:00.0"),
                           TopoLinkKind::pci) >= 0);
}

TEST_CASE("xgmi links join GPUs") {
  const std::string amd = replaced(replaced(clean, "nvlink", "xgmi"), "0x030200", "0x120000");
  for (const auto& [architecture, total] : {std::pair{"gfx906", 48'000},
                                            {"910", 72'000},
                                            {"gfx90a:xnack-", 72'000},
                                            {"gfx942", 96'000}}) {
    CHECK(summary_of(replaced(amd, "sm=", text(R"(gcn="{}" sm=)", architecture)))
              .ends_with(text("GPU 0000:0b:00.0 - GPU 0000:0a:00.0 {}\n", total)));
  }
}

TEST_CASE("rings use all ports of a virtual machine's one NIC") {
  std::string nic = "<nic>";
  for (int port = 0; port < 13; ++port)
    nic += text(R"(<net name="ib{}" speed="100000" port="1"/>)", port);
  nic += "</nic>";
  const bool on_pci = GENERATE(true, false);
  if (on_pci) nic = text(R"(<pci busid="0:1:0.0" link_speed="8 GT/s">{}</pci>)", nic);
  const std::string server = Server{4, 1, 0, {}, 12}.xml();
  const Machine machine = machine_of(replaced(server, "</cpu>", nic + "</cpu>"));
  const NodeRoutes routes = NodeRouter::run(machine, machine.gpus, machine.ports, false);
  std::vector<int> uses(13);
  for (const NodeRing& ring : routes.rings.rings) ++item(uses, ring.entry);
  CHECK(std::ranges::count(uses, 0) == 0);
  CHECK(routes.rings.bandwidth > 12'000);
}
