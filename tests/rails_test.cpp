#include <ccl/detail/transport/verbs/rails.hpp>

#include <algorithm>
#include <random>
#include <sstream>
#include <string>
#include <vector>

#include "support/catch.hpp"

namespace {

using ccl::detail::PortOffer;
using ccl::detail::RailPairing;

/// Reads a list such as "10.0.0.1/24 | fd00::1/64". The ports before the bar are planned.
std::vector<PortOffer> offers_of(const std::string& list) {
  std::vector<PortOffer> offers;
  std::istringstream words{list};
  int is_planned = 1;
  for (std::string word; words >> word;) {
    if (word == "|") {
      is_planned = 0;
      continue;
    }
    const bool is_ipv4 = word.find(':') == std::string::npos;
    const std::size_t slash = word.find('/');
    const std::string address = (is_ipv4 ? "::ffff:" : "") + word.substr(0, slash);
    PortOffer& offer = offers.emplace_back(PortOffer{.is_planned = is_planned});
    REQUIRE(::inet_pton(AF_INET6, address.c_str(), offer.subnet.gid.data()) == 1);
    offer.subnet.prefix_bits = std::stoi(word.substr(slash + 1)) + (is_ipv4 ? 96 : 0);
    CHECK(offer.subnet.to_string() == word);
  }
  return offers;
}

std::string rails_of(const std::string& first, const std::string& second) {
  const std::vector<PortOffer> a = offers_of(first);
  const std::vector<PortOffer> b = offers_of(second);
  std::string out;
  for (const auto& rail : RailPairing{a, b}.rails)
    out += ccl::detail::text("{}{} ", rail[0], rail[1]);
  return out;
}

TEST_CASE("ports of one subnet, or of none, are paired in the plan's order", "[rails]") {
  CHECK(rails_of("10.0.0.1/16 10.0.1.1/16", "10.0.1.2/16 10.0.0.2/16") == "00 11 ");
  CHECK(rails_of("fe80::1/64 | fe80::2/64", "fe80::3/64 fe80::4/64") == "00 ");
  CHECK(rails_of("10.0.0.1/24 10.0.1.1/24", "10.0.2.1/24 10.0.3.1/24") == "00 11 ");
}

TEST_CASE("ports are paired by subnet where the subnets tell the rails", "[rails]") {
  CHECK(rails_of("10.0.0.1/25 10.0.0.129/25", "10.0.0.130/25 10.0.0.2/25") == "01 10 ");
  CHECK(rails_of("fd00:1::1/64 fd00:2::1/64", "fd00:2::2/64 fd00:3::2/64") == "10 ");
  CHECK(rails_of("10.0.0.1/24 | 10.0.1.1/24", "10.0.1.2/24 | 10.0.0.2/24") == "01 ");
  // Three hosts without a switch have a cable for each pair.
  CHECK(rails_of("10.0.0.1/30 | 10.0.0.5/30", "10.0.0.9/30 | 10.0.0.6/30") == "11 ");
}

TEST_CASE("a shared network for management does not displace a routed fabric", "[rails]") {
  CHECK(rails_of("10.0.0.1/24 | 192.168.0.1/24", "10.0.1.1/24 | 192.168.0.2/24") == "00 ");
  CHECK(rails_of("10.0.0.1/31 192.168.0.1/24", "10.0.1.1/31 192.168.0.2/24") == "00 11 ");
}

TEST_CASE("on a rail-only fabric every pairing stays within rails", "[rails]") {
  std::mt19937 random{GENERATE(range(0U, 50U))};
  std::array<std::vector<PortOffer>, 2> hosts;
  for (std::size_t host = 0; host < hosts.size(); ++host) {
    std::string list;
    for (int rail = 0; rail < 8; ++rail) list += ccl::detail::text("10.{}.0.{}/16 ", rail, host);
    hosts[host] = offers_of(list);
    std::ranges::shuffle(hosts[host], random);
    for (std::size_t index = 1 + random() % 8; index < 8; ++index)
      hosts[host][index].is_planned = 0;
  }
  const RailPairing pairing{hosts[0], hosts[1]};
  REQUIRE_FALSE(pairing.rails.empty());
  CHECK(pairing.rails.size() <= ccl::detail::max_rails);
  for (const auto& [a, b] : pairing.rails)
    CHECK(hosts[0][a].subnet.contains(hosts[1][b].subnet.gid));
}

}  // namespace
