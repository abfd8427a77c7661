#include <algorithm>
#include <array>
#include <ccl/detail/control/peer_routes.hpp>
#include <ccl/detail/transport/tcp/subflow_scheduler.hpp>
#include <chrono>
#include <string>
#include <vector>

#include "support/catch.hpp"
#include "support/sockets.hpp"

namespace {

using namespace ccl;
using namespace ccl::detail;
using namespace ccl::testing;

/// A sender that keeps 1 MiB on its way, in steps of 2 ms. Rates are in bytes a microsecond.
struct Simulation {
  static constexpr std::uint64_t step_us = 2000;

  explicit Simulation(std::vector<std::uint64_t> rates, const std::vector<int>& reported = {})
      : path_rates{std::move(rates)} {
    for (int path = 0; path < count_of(path_rates); ++path)
      open(path, reported.empty() ? 0 : item(reported, path));
  }

  void open(int number, int reported_speed = 0) {
    if (index_of(numbers, number) >= 0) return;
    numbers.push_back(number);
    scheduler.add(number, reported_speed, {});
  }

  /// Returns the mean rate of each path.
  std::vector<std::uint64_t> run(std::uint64_t steps) {
    std::vector<std::uint64_t> carried(path_rates.size());
    for (std::uint64_t step = 0; step < steps; ++step) {
      fill();
      for (int path = 0; path < count_of(path_rates); ++path) item(carried, path) += drain(path);
      review();
    }
    for (std::uint64_t& bytes : carried) bytes /= steps * step_us;
    return carried;
  }

  void fill() {
    std::size_t queued = 0;
    for (const int number : numbers) queued += item(flows, number).unsent_bytes;
    const std::size_t bytes = std::min<std::size_t>(scheduler.segment_bytes(), 256 << 10);
    for (; queued < 1 << 20; queued += bytes) {
      const int number = scheduler.next(bytes);
      scheduler.assign(number, bytes);
      item(flows, number).unsent_bytes += static_cast<std::uint32_t>(bytes);
    }
  }

  std::uint64_t drain(int path) {
    const auto is_sending = [&](int number) {
      return number % max_paths == path && item(flows, number).unsent_bytes != 0;
    };
    const auto senders = static_cast<std::uint64_t>(std::ranges::count_if(numbers, is_sending));
    std::uint64_t total = 0;
    for (const int number : numbers) {
      if (!is_sending(number)) continue;
      SendCounters& flow = item(flows, number);
      // The first two subflows of a path may be hashed onto one cable.
      const bool shares_cable = has_collision && senders > 1 && number < 2 * max_paths;
      const std::uint64_t rate =
          std::min(item(path_rates, path) / senders, connection_rate / (shares_cable ? 2 : 1));
      const std::uint64_t bytes = std::min<std::uint64_t>(rate * step_us, flow.unsent_bytes);
      flow.unsent_bytes -= static_cast<std::uint32_t>(bytes);
      flow.acknowledged_bytes += bytes;
      flow.busy_us += bytes / rate;
      flow.delivery_rate = rate * 1'000'000;
      total += bytes;
    }
    return total;
  }

  void review() {
    for (const int number : numbers) scheduler.observe(number, item(flows, number));
    scheduler.evaluate(now += std::chrono::microseconds{step_us});
    for (int path = 0; path < count_of(path_rates); ++path) {
      for (int i = 1; i < scheduler.wanted_per_path() && scheduler.is_preferred(path); ++i)
        open(path + i * max_paths);
    }
  }

  std::vector<std::uint64_t> path_rates;
  std::uint64_t connection_rate = UINT64_MAX;
  bool has_collision = false;
  SubflowScheduler scheduler;
  std::vector<int> numbers;
  std::array<SendCounters, max_subflows> flows{};
  Clock::time_point now;
};

SocketAddress ip(const std::string& host) {
  return value_of(parse_address(host + ":1")).with_port(0);
}

/// Returns each path as its source and its addresses. The default route is through 10.0.0.1.
std::vector<std::string> paths_between(const std::vector<Interface>& own, const Routes& routes) {
  const auto source_for = [](const SocketAddress& address) {
    return address.host_text().starts_with("10.1.") ? ip("10.1.0.1") : ip("10.0.0.1");
  };
  std::vector<std::string> paths;
  for (int index = 0; index < max_paths; ++index) {
    const NetworkPath path = find_path(own, routes, index, source_for);
    if (path.routes.empty()) continue;
    std::string& line = paths.emplace_back(path.source.host_text() + " >");
    for (const SocketAddress& route : path.routes) line += " " + route.host_text();
  }
  return paths;
}

}  // namespace

TEST_CASE("paths of like speed are all filled, each by one subflow", "[subflow]") {
  Simulation network{{120, GENERATE(120U, 60U, 40U)}};
  network.run(300);
  const std::vector<std::uint64_t> rates = network.run(300);
  CHECK(rates[0] >= network.path_rates[0] * 95 / 100);
  CHECK(rates[1] >= network.path_rates[1] * 95 / 100);
  CHECK(network.scheduler.wanted_per_path() == 1);
}

TEST_CASE("a slow path is left out until it becomes fast", "[subflow]") {
  Simulation network{{12, 120}};
  network.run(1000);
  CHECK(network.run(1000)[0] <= 1);
  CHECK_FALSE(network.scheduler.is_preferred(0));
  network.path_rates = {120, 12};
  network.run(500);
  CHECK(network.scheduler.is_preferred(0));
  CHECK_FALSE(network.scheduler.is_preferred(1));
}

TEST_CASE("an interface that reports a low speed carries nothing", "[subflow]") {
  Simulation network{{120, 120}, {1000, 25'000}};
  network.run(100);
  CHECK(network.flows[0].acknowledged_bytes == 0);
  network.scheduler.remove(1);
  CHECK(network.run(100)[0] > 100);
}

TEST_CASE("subflows are added where one cannot fill the path", "[subflow]") {
  Simulation network{{120}};
  network.connection_rate = 30;
  network.run(500);
  CHECK(network.run(100)[0] >= 114);
  CHECK(network.scheduler.wanted_per_path() == 4);
}

TEST_CASE("subflows are added although the second shares the first one's cable", "[subflow]") {
  Simulation network{{400}};
  network.connection_rate = 100;
  network.has_collision = true;
  network.run(1000);
  CHECK(network.run(200)[0] >= 280);
}

TEST_CASE("delayed acknowledgements do not make a path slow", "[subflow]") {
  Simulation network{{1000, 1000}};
  for (int call = 0; call < 200; ++call) {
    network.flows[0].busy_us += 40'000;
    network.run(1);
    REQUIRE(network.scheduler.is_preferred(0));
  }
}

TEST_CASE("each device that leads to the peer is one path", "[subflow]") {
  const SocketAddress mask = ip("255.255.255.0");
  const std::vector<Interface> own{
      {"docker0", ip("172.17.0.1"), true, mask}, {"eno1", ip("10.0.0.1"), true, mask},
      {"eth0", ip("10.1.0.1"), true, mask},      {"eth1", ip("10.1.0.2"), true, mask},
      {"eth1:1", ip("10.2.0.1"), true, mask},    {"eth2", ip("10.3.0.1"), true, mask}};
  const Routes routes{ip("10.1.0.7"), ip("10.1.0.8"), ip("10.2.0.7"), ip("10.9.0.7")};
  CHECK(paths_between(own, routes) == std::vector<std::string>{"10.0.0.1 > 10.2.0.7 10.9.0.7",
                                                               "10.1.0.1 > 10.1.0.7 10.1.0.8",
                                                               "10.1.0.2 > 10.1.0.8 10.1.0.7"});
}
