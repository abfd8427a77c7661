#include <ccl/detail/topo/machine_builder.hpp>
#include <ccl/detail/topo/node_router.hpp>
#include <ccl/detail/topo/topology_file.hpp>
#include <string_view>

#include "fuzz.hpp"

using namespace ccl::detail;
using namespace ccl::testing;

static void check(FuzzInput input) {
  const auto system = XmlReader::read(input.words(), "file");
  if (!system) return insist(std::string_view{system.error().what()}.starts_with("file:"));
  const auto again = XmlReader::read(write_xml(*system), "file");
  insist(again && write_xml(*again) == write_xml(*system));
  const auto machine = MachineBuilder::build(*system, "file");
  if (!machine) return insist(std::string_view{machine.error().what()}.starts_with("file:"));
  const std::vector<int>& places = machine->gpus.empty() ? machine->cpus : machine->gpus;
  const NodeRoutes routes = NodeRouter::run(*machine, places, machine->ports, input.size % 2 == 0);
  insist(!routes.rings.rings.empty() && routes.rings.bandwidth > 0);
  for (const NodeRing& ring : routes.rings.rings) insist(ring.sites.size() == places.size());
}

CCL_FUZZ_WITH(check)
