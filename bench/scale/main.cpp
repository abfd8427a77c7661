// ccl-scale: times joining and planning for large jobs, and checks their schedules in the
// simulator.

#include <fmt/core.h>
#include <malloc.h>

#include <algorithm>
#include <ccl/detail/topo/routing.hpp>
#include <chrono>
#include <stdexcept>
#include <string>
#include <vector>

#include "../../tests/support/machines.hpp"
#include "../../tests/support/ring_follower.hpp"
#include "../../tests/support/schedule_checker.hpp"
#include "../common/flags.hpp"
#include "startup.hpp"

namespace {

using namespace ccl::detail;
using namespace ccl::testing;

template <class Work>
double milliseconds_of(const Work& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double, std::milli>{std::chrono::steady_clock::now() - start}
      .count();
}

std::size_t heap_in_use() { return ::mallinfo2().uordblks + ::mallinfo2().hblkhd; }

void time_searches() {
  const auto torus = [](int a, int b) {
    const auto apart = [](int one, int other) {
      return std::min((one - other) & 3, (other - one) & 3);
    };
    return apart(a % 4, b % 4) + apart(a / 4, b / 4) == 1 ? 1 : 0;
  };
  const auto irregular = [](int a, int b) { return (7 * a * b + a + b) % 11 / 7; };
  fmt::print("| 16 GPUs and 8 NICs | Rings | Bandwidth | Search, ms |\n|---|---:|---:|---:|\n");
  for (const auto& [name, server] : {std::pair{"NVSwitch", Server{16, 8, 1, {}, 12}},
                                     std::pair{"NVLink torus", Server{16, 8, 1, torus}},
                                     std::pair{"Irregular NVLinks", Server{16, 8, 1, irregular}},
                                     std::pair{"PCIe only", Server{16, 8, 1}}}) {
    const Machine machine = machine_of(server.xml());
    for (const bool alone : {true, false}) {
      NodeRoutes routes;
      const double time = milliseconds_of(
          [&] { routes = NodeRouter::run(machine, machine.gpus, machine.ports, alone); });
      fmt::print("| {}, {} | {} | {} | {:.1f} |\n", name, alone ? "one node" : "several nodes",
                 routes.rings.rings.size(), bandwidth_text(routes.rings.bandwidth), time);
    }
  }
}

/// Every schedule whose steps do not grow with the ranks is run whole. So is a ring all-reduce of
/// a small job; in a larger one, a part of each ring is followed.
void check_schedules(const Plan& plan) {
  const auto require_sound = [](const std::string& fault) {
    if (!fault.empty()) throw std::runtime_error{fault};
  };
  for (const AlgorithmId id :
       {algorithm_id<TreeAllReduce>, algorithm_id<TreeReduce>, algorithm_id<TreeBroadcast>,
        algorithm_id<RingReduce>, algorithm_id<RingBroadcast>}) {
    const auto count =
        2 * ScheduleChecker::largest_slice * static_cast<std::uint64_t>(plan.trees());
    require_sound(ScheduleChecker::fault_in({id, &plan, plan.size() / 3, count, plan.trees()}));
  }
  if (plan.size() <= 1000) {
    require_sound(ScheduleChecker::fault_in({algorithm_id<RingAllReduce>, &plan, 0, 2000, 2}));
  }
  for (int ring = 0; ring < plan.rings(); ++ring)
    require_sound(fault_in_ring_part(plan, ring, ring * plan.size() / plan.rings()));
}

void time_plans(const std::vector<int>& sizes) {
  const Machine machine = machine_of(Server{8, 8, 1, {}, 12}.xml());
  fmt::print(
      "\n| Ranks | A rank's planning, ms | Its plan, KiB | Checking, s |\n|---:|---:|---:|---:|\n");
  for (const int size : sizes) {
    const auto nodes = static_cast<std::size_t>(size / 8);
    const std::size_t before = heap_in_use();
    Routing routing;
    std::vector<Position> places;
    const double planning = milliseconds_of([&] {
      const NodeRoutes node = decode_routes(
          encode_routes(NodeRouter::run(machine, machine.gpus, machine.ports, false)));
      routing = routing_of({nodes, &node});
      for (int channel = 0; channel < routing.plan.trees(); ++channel)
        places.push_back(routing.plan.position(0, channel));
    });
    const std::size_t held = heap_in_use() - before;
    const double checking = milliseconds_of([&] { check_schedules(routing.plan); });
    fmt::print("| {} | {:.1f} | {} | {:.1f} |\n", routing.plan.size(), planning, held >> 10,
               checking / 1000);
  }
}

int run(bench::Arguments arguments) {
  std::vector<int> sizes{1000, 10000, 100000};
  CLI::App app{"Times the planning of large jobs, and checks their schedules.", "ccl-scale"};
  app.add_option("ranks", sizes, "the sizes of the jobs")->check(CLI::Range{16, 1 << 20});
  bool joining = false;
  app.add_flag("--joining", joining, "simulate joining instead, for up to 16384 ranks");
  int processes = 0;
  app.add_option("--processes", processes, "time the joining of that many processes instead")
      ->check(CLI::Range{1, 4096});
  int rounds = 5;
  app.add_option("--rounds", rounds, "how often the processes join")->check(bench::at_least(1));
  if (!bench::parse_flags(app, arguments)) return 0;
  if (joining) bench::simulate_joining(sizes);
  if (processes != 0) bench::time_joining(processes, rounds);
  if (joining || processes != 0) return 0;
  time_searches();
  time_plans(sizes);
  return 0;
}

}  // namespace

int main(int argc, char** argv) { return bench::run_main(argc, argv, run); }
