#pragma once

#include <bit>
#include <cstddef>
#include <optional>

#include "../schedule/step.hpp"
#include "carriers.hpp"
#include "routing.hpp"

namespace ccl::inline v1::detail {

/// The queues between the ranks' kernels.
struct QueueSizes {
  int lanes;
  /// The first lanes, which have a queue to every peer. To a peer that is reached by proxy, the
  /// others have one only if it is a neighbour in their ring or tree.
  int dense_lanes;
  int transfer_lanes;
  /// How many ranks may write into one rank's device memory, itself included.
  int mapped_ranks;
  std::size_t eager_payload;
  std::size_t bulk_payload;

  /// `may_map` is false if peer access is turned off.
  static constexpr int most_lanes(const Terrain& terrain, Carriers carriers, bool may_map,
                                  std::optional<int> asked) {
    // A few blocks fill a socket, or a proxy that copies.
    const bool is_fast = may_map && (terrain.nodes == 1 || carriers.fast_network);
    // More would leave slots too small to be of use.
    const int fitting = smaller(63, 512 / larger(terrain.widest - 1, 1));
    return larger(smaller(asked.value_or(is_fast ? 32 : 8), fitting), 1);
  }

  /// So many that the transfers to and from all ranks have a block for each lane.
  static constexpr int sure_transfer_lanes(int lanes, int size) {
    return smaller(larger(lanes / (2 * size), 1), 8);
  }

  /// However many queues there are, their slots fit a fixed budget, unless `chunk` sets their size.
  /// It is larger for processes that run `in_turns` on one GPU, where a round can cost each of them
  /// a time slice.
  static constexpr QueueSizes of(const Terrain& terrain, bool may_map, int lanes,
                                 std::optional<int> chunk = {}, bool in_turns = false) {
    const std::size_t device_budget = in_turns ? 256 << 20 : 32 << 20;
    const std::size_t largest_mapped = in_turns ? 1 << 20 : 128 << 10;
    constexpr std::size_t proxy_budget = 64 << 20;
    constexpr std::size_t largest_proxied = 256 << 10;
    const int size = smaller(terrain.size, 64);
    const int mapped = may_map ? terrain.widest : 1;
    const bool has_proxy = mapped < terrain.size;
    const int dense = has_proxy ? smaller(larger(32 / size, 1), lanes) : lanes;
    const int transfers = sure_transfer_lanes(lanes, size);
    const auto fitting = [](std::size_t budget, int queues) {
      return std::bit_floor(budget / static_cast<std::size_t>(larger(queues, 1) * schedule_window));
    };
    const int proxied = has_proxy ? (size - 1) * (dense + transfers) + 3 * (lanes - dense) : 0;
    const std::size_t usual =
        smaller(smaller(fitting(device_budget, (lanes + transfers) * mapped - lanes),
                        fitting(proxy_budget, 2 * proxied)),
                has_proxy ? largest_proxied : largest_mapped);
    const std::size_t asked = chunk ? static_cast<std::size_t>(*chunk) : usual;
    const std::size_t bulk = has_proxy ? smaller(asked, largest_proxied) : asked;
    // Transfers get what is left over, and an eighth more.
    const auto queues =
        static_cast<int>((device_budget + device_budget / 8) / (bulk * schedule_window));
    const int affordable = has_proxy ? 0 : (queues + lanes) / mapped - lanes;
    return {lanes,
            dense,
            larger(smaller(affordable, lanes / 2), transfers),
            mapped,
            smaller<std::size_t>(bulk / 4, 16 << 10),
            bulk};
  }
};

}  // namespace ccl::inline v1::detail
