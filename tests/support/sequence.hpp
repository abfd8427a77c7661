#pragma once

#include <chrono>
#include <functional>
#include <stdexcept>
#include <thread>

#include "scenario.hpp"

namespace ccl::testing {

struct SequenceShape {
  std::uint64_t seed = 1;
  int batches = 10;
  std::size_t max_bytes = 1 << 20;

  /// If set, it may change a batch's operations on this rank.
  std::function<void(int batch, std::vector<Operation>&)> tamper{};

  static constexpr std::size_t max_operations = 6;
  /// Of one rank, for one batch.
  [[nodiscard]] std::size_t memory() const { return max_operations * 2 * (max_bytes + 1024); }
};

/// Runs batches of random operations back to back, each rank with its own delays, and throws if any
/// byte of its memory is not as it should be. `execute(image, issue, dice)` must call
/// `issue(memory, how...)` once on a copy of `image`, and leave the outcome in `image`. The dice
/// fall differently on each rank.
template <class Comm, class Execute>
void run_sequence(Comm& comm, const SequenceShape& shape, const Execute& execute) {
  std::mt19937_64 shared{shape.seed};
  std::mt19937_64 dice{shape.seed * 1000 + static_cast<std::uint64_t>(comm.rank())};
  for (int batch = 0; batch < shape.batches; ++batch) {
    Bytes image;
    Bytes expected;
    std::vector<RankPart> parts;
    std::vector<std::size_t> ends;
    std::vector<Operation> operations;

    // Every other batch keeps to one type and small sizes, which a group can launch as one.
    const Arithmetic common = draw_operation(shared, comm.size(), 64).arithmetic;
    for (std::size_t left = 1 + shared() % shape.max_operations; left > 0; --left) {
      Operation operation = draw_operation(shared, comm.size(), shape.max_bytes);
      if (batch % 2 == 1) {
        operation.arithmetic = common;
        operation.count /= 64;
        if (shared() % 2 == 0) operation.collective = Collective::all_reduce;
      }

      operations.push_back(operation);
    }
    if (shape.tamper) shape.tamper(batch, operations);
    for (const Operation& operation : operations) {
      parts.emplace_back(operation, comm.rank(), comm.size(), image, expected);
      ends.push_back(image.size());
    }
    const auto issue = [&](std::byte* memory, auto... how) {
      for (const RankPart& part : parts) {
        if (dice() % 4 == 0) std::this_thread::sleep_for(std::chrono::microseconds{dice() % 1500});
        part.issue(comm, memory, how...);
      }
    };
    execute(image, issue, dice);
    if (std::memcmp(image.data(), expected.data(), image.size()) == 0) continue;

    const auto wrong = static_cast<std::size_t>(
        std::mismatch(image.begin(), image.end(), expected.begin()).first - image.begin());
    const auto index = std::upper_bound(ends.begin(), ends.end(), wrong) - ends.begin();
    throw std::runtime_error{detail::text(
        "seed {}, batch {}, rank {} of {}: byte {} is wrong, in {}", shape.seed, batch, comm.rank(),
        comm.size(), wrong, parts[static_cast<std::size_t>(index)].operation().name())};
  }
}

/// Each rank makes a batch's calls one by one, as a group, or in the background.
template <class Comm>
void run_host_sequence(Comm& comm, const SequenceShape& shape) {
  run_sequence(comm, shape, [](Bytes& image, const auto& issue, std::mt19937_64& dice) {
    const auto all = [&] { issue(image.data()); };
    const auto manner = dice() % 4;
    if (manner == 0) return group(all);
    if (manner == 1) return group(all, async).wait();
    all();
  });
}

inline Config config_for_seed(std::uint64_t seed) {
  return {.timeout = std::chrono::seconds{60},
          .algo = static_cast<Algorithm>(seed % 4),
          .reproducible = seed % 13 == 0};
}

}  // namespace ccl::testing
