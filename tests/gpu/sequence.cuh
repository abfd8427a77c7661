#pragma once

#include "../support/sequence.hpp"
#include "support.cuh"

namespace ccl::testing {

/// Each rank makes a batch's calls one by one or as a group, and launches them or replays a graph.
inline void run_gpu_sequence(GpuCommunicator& comm, const Workbench& bench, SequenceShape shape) {
  if (is_emulated) {
    shape.batches = detail::divide_up(shape.batches, 8);
    shape.max_bytes = std::min<std::size_t>(shape.max_bytes, 128 << 10);
  }
  std::vector<Replay> replays;
  run_sequence(comm, shape, [&](Bytes& image, const auto& issue, std::mt19937_64& dice) {
    const std::span<std::byte> memory = bench.upload(image);
    const auto calls = [&, grouped = dice() % 2 == 0] {
      if (!grouped) return issue(memory.data(), bench.stream());
      group([&] { issue(memory.data(), bench.stream()); });
    };
    const bool captured = dice() % 3 == 0;
    if (captured) replays.push_back(bench.instantiate(bench.capture(calls)));
    // Making a graph can wait for the GPU, so no rank's kernel may be waiting yet.
    comm.barrier();
    captured ? bench.launch(replays.back()) : calls();
    image = bench.download(memory);
    comm.check();
    comm.barrier();
  });
}

}  // namespace ccl::testing
