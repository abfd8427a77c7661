#pragma once

#include <string>
#include <vector>

#include "../util/lists.hpp"

namespace ccl::inline v1::detail {

/// Two NICs of different hosts that a cluster is likely to put on one switch, as indices into the
/// lists of their hosts.
struct RailPorts {
  int own;
  int other;
};

/// Pairs the NICs of two hosts by position, as NCCL does. If one host has fewer, as when a NIC is
/// down, names are the better guide. The other host gets the same rails in the same order.
[[gnu::cold]] inline std::vector<RailPorts> common_rails(const std::vector<std::string>& own,
                                                         const std::vector<std::string>& other) {
  const bool own_is_shorter = own.size() < other.size();
  const std::vector<std::string>& shorter = own_is_shorter ? own : other;
  const std::vector<std::string>& longer = own_is_shorter ? other : own;
  bool by_name = own.size() != other.size();
  for (const std::string& name : shorter) by_name = by_name && index_of(longer, name) >= 0;
  std::vector<RailPorts> rails;
  for (int index = 0; index < count_of(shorter); ++index) {
    const int match = by_name ? index_of(longer, item(shorter, index)) : index;
    rails.push_back(own_is_shorter ? RailPorts{index, match} : RailPorts{match, index});
  }
  return rails;
}

}  // namespace ccl::inline v1::detail
