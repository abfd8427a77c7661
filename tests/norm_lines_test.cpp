#include <array>
#include <ccl/detail/device/norm_lines.hpp>
#include <cstdint>
#include <string>
#include <utility>

#include "support/catch.hpp"

namespace {

using namespace ccl::detail;

/// Runs one round of a block's two shots on symbols, and returns the first fault or nothing.
std::string fault_in_two_shots(int size, int warps, int block, int slots) {
  // A term says whose vectors it holds, and a sum has `size` in place of a rank. 0 is a clear line.
  const auto symbol = [](int rank, int warp, int slot) {
    return 1 + rank + 16 * (warp + 16 * slot);
  };
  std::array<std::array<int, norm_inbox_bytes / norm_line_bytes>, max_norm_ranks> inboxes{};
  const auto line_of = [&](int rank, std::uint32_t first, int after = 0) -> int& {
    return inboxes.at(static_cast<std::size_t>(rank)).at(first + static_cast<std::size_t>(after));
  };
  const NormWork work{.workers = static_cast<std::uint32_t>(32 * warps),
                      .ranks_reciprocal = TwoShotLines::reciprocal_of(size)};
  const auto for_each_warp = [&](const auto& visit) {
    for (int rank = 0; rank < size; ++rank) {
      const DeviceComm comm{.rank = rank, .size = size};
      for (int warp = 0; warp < warps; ++warp)
        visit(rank, warp, TwoShotLines{comm, work, block, warp});
    }
  };
  const char* fault = "";
  const auto send = [&](int& line, int value) {
    if (std::exchange(line, value) != 0) fault = "a line is written twice";
  };

  for_each_warp([&](int rank, int warp, const TwoShotLines& lines) {
    for (int slot = 0; slot < slots; ++slot) {
      send(line_of(lines.owner(), lines.term_line(), slot * int{norm_term_lines}),
           symbol(rank, warp, slot));
    }
  });
  for_each_warp([&](int rank, int /*warp*/, const TwoShotLines& lines) {
    lines.for_each_sum(slots, [&](std::uint32_t terms, std::uint32_t sum) {
      const int first = line_of(rank, terms);
      for (int peer = 0; peer < size; ++peer) {
        if (std::exchange(line_of(rank, terms, peer), 0) != first + peer || first % 16 != 1)
          fault = "a sum does not have each rank's term";
        send(line_of(peer, sum), first + size);
      }
    });
  });
  for_each_warp([&](int rank, int warp, const TwoShotLines& /*lines*/) {
    for (int slot = 0; slot < slots; ++slot) {
      if (std::exchange(line_of(rank, 0, slot * int{norm_sum_lines} + warp), 0) !=
          symbol(size, warp, slot))
        fault = "a warp does not get its sum";
    }
  });
  return inboxes == decltype(inboxes){} ? fault : "a line is not cleared";
}

}  // namespace

TEST_CASE(
    "in the fused norm's two shots, each warp gets the sum of its own terms, whatever the shape") {
  for (int size = 2; size <= max_norm_ranks; ++size) {
    for (int warps = 1; warps <= max_norm_workers / 32; ++warps) {
      // The numbers of slots take turns, since a block's lines repeat after `size` blocks.
      for (int block = 0; block < max_norm_blocks; ++block) {
        const int slots = 1 + block / size % max_norm_slots;
        const std::string fault = fault_in_two_shots(size, warps, block, slots);
        CAPTURE(size, warps, block, slots, fault);
        REQUIRE(fault.empty());
      }
    }
  }
}
