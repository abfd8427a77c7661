#include <ccl/detail/os/listening.hpp>
#include <string>
#include <vector>

#include "support/catch.hpp"
#include "support/sockets.hpp"

namespace {

using namespace ccl;
using namespace ccl::detail;
using namespace ccl::testing;

SocketAddress ip(const std::string& host) {
  const bool six = host.find(':') != std::string::npos;
  return value_of(parse_address(six ? "[" + host + "]:1" : host + ":1")).with_port(0);
}

std::vector<Interface> crowded_host() {
  return {{"lo", ip("127.0.0.1")},       {"virbr0", ip("192.168.122.1")},
          {"docker0", ip("172.17.0.1")}, {"eth0", ip("10.0.0.1"), false},
          {"usb0", ip("169.254.0.1")},   {"eth1", ip("10.1.0.1")},
          {"eth10", ip("10.10.0.1")},    {"ib0", ip("10.2.0.1")},
          {"eth1", ip("fe80::1")},       {"eth1", ip("2001:db8::1")}};
}

std::string pick(const std::vector<Interface>& seen, std::string_view setting,
                 const SocketAddress& route = {}) {
  return value_of(pick_interface(seen, setting, route)).host_text();
}

}  // namespace

TEST_CASE("the default order is NCCL's, without down and link-local interfaces", "[interfaces]") {
  std::vector<Interface> seen = crowded_host();
  for (const char* expected : {"10.2.0.1", "10.1.0.1", "10.10.0.1", "2001:db8::1", "172.17.0.1",
                               "127.0.0.1", "192.168.122.1"}) {
    REQUIRE(pick(seen, "") == expected);
    std::erase_if(seen, [&](const Interface& entry) { return entry.address == ip(expected); });
  }
  const Result<SocketAddress> none = pick_interface(seen, "", {});
  REQUIRE_FALSE(none);
  CHECK(none.error().code() == Errc::system);
  CHECK(mentions(none.error(), "eth0 10.0.0.1 (down), usb0 169.254.0.1 (link-local)"));
}

TEST_CASE("the interface setting is read as NCCL reads it", "[interfaces]") {
  const std::vector<Interface> seen = crowded_host();
  CHECK(pick(seen, "eth") == "10.1.0.1");
  CHECK(pick(seen, "ib,eth") == "10.1.0.1");  // The system's order, not the list's.
  CHECK(pick(seen, "=eth10") == "10.10.0.1");
  CHECK(pick(seen, "^virbr,docker") == "10.1.0.1");
  CHECK(pick(seen, "^=virbr0,docker0,eth1") == "10.10.0.1");
  CHECK(pick(seen, ",ib,") == "10.2.0.1");
  CHECK(pick(seen, "e") == pick(seen, ""));
  CHECK(pick(seen, "lo") == "127.0.0.1");
  CHECK(pick(seen, "usb") == "169.254.0.1");
  CHECK(pick({{"lo", ip("::1")}}, "lo") == "::1");
}

TEST_CASE("a setting that matches nothing lists what there is", "[interfaces]") {
  const std::string setting = GENERATE("wlan", "=eth", "eth0");
  const Result<SocketAddress> none = pick_interface(crowded_host(), setting, ip("10.1.0.1"));
  REQUIRE_FALSE(none);
  CHECK(none.error().code() == Errc::invalid_argument);
  CHECK(mentions(none.error(), "CCL_SOCKET_IFNAME=" + setting));
  CHECK(mentions(none.error(), "ib0 10.2.0.1"));
}

TEST_CASE("the route to the root decides what the setting leaves open", "[interfaces]") {
  const std::vector<Interface> seen = crowded_host();
  CHECK(pick(seen, "", ip("10.10.0.1")) == "10.10.0.1");
  CHECK(pick(seen, "eth", ip("10.10.0.1")) == "10.10.0.1");
  CHECK(pick(seen, "ib", ip("10.10.0.1")) == "10.2.0.1");
  CHECK(pick(seen, "eth", ip("2001:db8:1::1")) == "2001:db8::1");
}

TEST_CASE("a root on this host leads to loopback", "[interfaces]") {
  CHECK(value_of(choose_interface({.socket_ifname = "lo"}, {})).is_loopback());
  CHECK(value_of(choose_interface({}, SocketAddress::unix_name("root"))).is_loopback());
  for (const SocketAddress& loopback : loopback_addresses()) {
    CHECK(value_of(choose_interface({}, loopback.with_port(1))) == loopback);
    CHECK(value_of(choose_interface({.socket_ifname = "lo"}, loopback.with_port(1))) == loopback);
  }
}

TEST_CASE("a long list of addresses keeps the fastest and the chosen one", "[interfaces]") {
  std::vector<Interface> seen;
  seen.reserve(110);
  for (int i = 0; i < 100; ++i) seen.push_back({text("br-{}", i), ip(text("172.18.{}.1", i))});
  for (int i = 1; i < 4; ++i) seen.push_back({"eno1", ip(text("10.0.0.{}", i)), true, {}, 1000});
  seen.push_back({"eth0", ip("10.1.0.1"), true, {}, 100'000});
  seen.push_back({"eth1", ip("10.2.0.1"), true, {}, 100'000});
  const auto first_four = [&](const char* chosen) {
    Routes routes = order_routes(seen, ip(chosen));
    CHECK(routes.size() == max_routes);
    routes.resize(4);
    return routes_text(routes);
  };
  CHECK(first_four("10.0.0.1") == "10.1.0.1:0, 10.2.0.1:0, 10.0.0.1:0, 10.0.0.2:0");
  CHECK(first_four("10.2.0.1") == "10.2.0.1:0, 10.1.0.1:0, 10.0.0.1:0, 10.0.0.2:0");
  CHECK(first_four("172.18.99.1") == "172.18.99.1:0, 10.1.0.1:0, 10.2.0.1:0, 10.0.0.1:0");
}
