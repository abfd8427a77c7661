#pragma once

#include <cstdint>

// A topic says what a socket between two ranks is for. Transports use the lower 56 bits.

namespace ccl::inline v1::detail {

/// A probe only checks that the peer listens.
inline constexpr std::uint64_t probe_topic = ~std::uint64_t{0};
// The control channel's sockets.
inline constexpr std::uint64_t neighbour_topic = probe_topic - 1;
inline constexpr std::uint64_t batch_topic = probe_topic - 2;
inline constexpr std::uint64_t idle_topic = probe_topic - 3;

/// A subflow is a further connection of a TCP link, which the link can do without. Its number
/// modulo `max_paths` says through which interface of the dialling host it goes.
inline constexpr int max_paths = 8;
inline constexpr int max_subflows = 8 * max_paths;

/// Each end of a link has its own subflows, on which only it sends.
constexpr std::uint64_t subflow_topic(std::uint32_t channel, int sender, int receiver, int number) {
  const std::uint64_t marks = sender < receiver ? 0x40 : 0x41;
  return marks << 56 | std::uint64_t{channel} << 8 | static_cast<std::uint64_t>(number);
}
constexpr bool is_subflow(std::uint64_t topic) { return topic >> 62 == 1; }
constexpr int subflow_number(std::uint64_t topic) { return static_cast<int>(topic % max_subflows); }

}  // namespace ccl::inline v1::detail
