#pragma once

#include <arpa/inet.h>

#include <array>
#include <bit>
#include <span>
#include <vector>

#include "../../util/host_device.hpp"
#include "../../util/text.hpp"

// A rail is a port of one rank and a port of its peer that reach each other. On some fabrics only
// certain ports do, and hosts need not list their ports in the same order.

namespace ccl::inline v1::detail {

/// The most rails over which a link spreads its messages.
inline constexpr std::size_t max_rails = 4;

using Gid = std::array<std::uint8_t, 16>;

/// A port's address, and how many of its leading bits the ports of its subnet share.
struct Subnet {
  Gid gid{};
  int prefix_bits = 64;

  [[nodiscard]] bool is_ipv4() const {
    return Subnet{{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff}, 96}.contains(gid);
  }

  /// Such a subnet has room for only one other port, or for a router.
  [[nodiscard]] bool is_point_to_point() const { return prefix_bits >= 126; }

  [[nodiscard]] bool contains(const Gid& other) const {
    std::size_t index = 0;
    while (index < gid.size() && gid[index] == other[index]) ++index;
    if (index == gid.size()) return true;
    const auto difference = static_cast<std::uint8_t>(gid[index] ^ other[index]);
    return 8 * static_cast<int>(index) + std::countl_zero(difference) >= prefix_bits;
  }

  /// Returns "10.0.0.1/24" or "fe80::1/64".
  [[nodiscard, gnu::cold]] std::string to_string() const {
    const int skipped = is_ipv4() ? 12 : 0;
    std::array<char, INET6_ADDRSTRLEN> address{};
    ::inet_ntop(is_ipv4() ? AF_INET : AF_INET6, gid.data() + skipped, address.data(),
                INET6_ADDRSTRLEN);
    return text("{}/{}", address.data(), prefix_bits - 8 * skipped);
  }
};

/// What one end of a link tells the other about a port.
struct PortOffer {
  Subnet subnet{};
  int gid_index = 0;
  /// It is 1 if the plan gives the port to this link. Those ports come first, in the plan's order.
  int is_planned = 0;
  std::array<char, 68> label{};

  /// Returns "mlx5_0:1 (GID 3, 10.0.0.1/24)".
  [[nodiscard, gnu::cold]] std::string to_string() const {
    const std::string_view padded{label.data(), label.size()};
    return text("{} (GID {}, {})", padded.substr(0, padded.find('\0')), gid_index,
                subnet.to_string());
  }
};

/// The rails of one link. Both ends must give the offers in the same order.
class RailPairing {
 public:
  /// Each rail is an index into the first offers and one into the second.
  std::vector<std::array<std::size_t, 2>> rails;
  /// Says how the ports were paired, for messages.
  const char* reason = "the ports share a subnet";

  /// Each list has at least one planned port.
  [[gnu::cold]] RailPairing(std::span<const PortOffer> first, std::span<const PortOffer> second)
      : first_{first}, second_{second}, wanted_{min(planned(first), planned(second))} {
    // Hosts without a switch are joined by a cable each, whatever the plan says.
    if (pair_by([](const PortOffer& a, const PortOffer& b) {
          return share_subnet(a, b) && are_point_to_point(a, b);
        }))
      return;
    // A subnet on which neither end has a planned port may be a slow one for management.
    for (const int planned_ends : {2, 1}) {
      if (pair_by([planned_ends](const PortOffer& a, const PortOffer& b) {
            return a.is_planned + b.is_planned >= planned_ends &&
                   (share_subnet(a, b) || are_point_to_point(a, b));
          })) {
        if (!share_subnet(first[rails[0][0]], second[rails[0][1]]))
          reason = "each port has a subnet of its own, so ccl expected routes between them";
        return;
      }
    }
    reason = "no port of the other rank is on the subnet of a planned port, so ccl expected routes";
    for (std::size_t index = 0; index < wanted_; ++index) rails.push_back({index, index});
  }

 private:
  static std::size_t planned(std::span<const PortOffer> offers) {
    std::size_t count = 0;
    while (count < min(offers.size(), max_rails) && offers[count].is_planned != 0) ++count;
    return count;
  }

  static bool share_subnet(const PortOffer& a, const PortOffer& b) {
    return a.subnet.contains(b.subnet.gid) && b.subnet.contains(a.subnet.gid);
  }

  static bool are_point_to_point(const PortOffer& a, const PortOffer& b) {
    return a.subnet.is_point_to_point() && b.subnet.is_point_to_point();
  }

  /// Pairs ports that have the same position if it can, and then any. Returns whether it found one.
  template <class Fits>
  bool pair_by(Fits fits) {
    const auto add = [&](std::size_t a, std::size_t b) {
      bool is_free = rails.size() < wanted_;
      for (const auto& rail : rails) is_free = is_free && rail[0] != a && rail[1] != b;
      if (is_free && fits(first_[a], second_[b])) rails.push_back({a, b});
    };
    for (std::size_t index = 0; index < wanted_; ++index) add(index, index);
    for (std::size_t a = 0; a < first_.size(); ++a) {
      for (std::size_t b = 0; b < second_.size(); ++b) add(a, b);
    }
    return !rails.empty();
  }

  std::span<const PortOffer> first_;
  std::span<const PortOffer> second_;
  std::size_t wanted_;
};

}  // namespace ccl::inline v1::detail
