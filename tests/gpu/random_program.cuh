#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <random>
#include <span>
#include <string>
#include <thread>
#include <vector>

#include "../support/scenario.hpp"
#include "support.cuh"

namespace ccl::testing {

/// Random calls on up to three communicators, in an order that all ranks share. Each rank decides
/// for itself which calls it groups, which streams they take, and which it replays from graphs.
class RandomProgram {
 public:
  static constexpr std::size_t max_calls = 12;
  static constexpr std::size_t max_bytes = is_emulated ? 192 << 10 : 3 << 20;
  static constexpr std::size_t memory = max_calls * 2 * (max_bytes + 1024);

  /// The calls use the memory of the first bench, and the streams of both.
  RandomProgram(std::span<GpuCommunicator* const> comms, std::array<const Workbench*, 2> benches,
                std::uint64_t seed)
      : comms_{comms},
        benches_{benches},
        seed_{seed},
        own_random_{seed * 1000 + static_cast<std::uint64_t>(comms[0]->rank())} {
    draw_calls();
    draw_steps();
  }

  /// Throws if any byte of this rank's memory is not as a serial computation leaves it.
  void run() {
    const std::span<std::byte> device = benches_[0]->upload(before_);
    // Making a graph can wait for the GPU, so no rank's kernel may be waiting yet.
    comms_[0]->barrier();
    for (const Step& step : steps_) {
      if (own_random_() % 4 == 0)
        std::this_thread::sleep_for(std::chrono::microseconds{own_random_() % 800});
      step.replay ? benches_[step.stream]->launch(step.replay) : issue(step);
    }
    for (const Workbench* bench : benches_) bench->wait();
    for (const GpuCommunicator* comm : comms_) comm->check();
    compare(benches_[0]->download(device));
    comms_[0]->barrier();
  }

 private:
  struct Call {
    GpuCommunicator* comm;
    RankPart part;
    /// The offset at which its buffers end in the memory.
    std::size_t end;
  };
  /// Consecutive calls that this rank issues in the same way.
  struct Step {
    std::span<const Call> calls;
    bool grouped;
    /// Whether its calls take both streams in turn.
    bool spread;
    std::size_t stream;
    Replay replay{};
  };

  void draw_calls() {
    std::mt19937_64 shared{seed_};
    const auto transfers_in_four = shared() % 4;
    for (std::size_t left = 1 + shared() % max_calls; left > 0; --left) {
      GpuCommunicator& comm = *comms_[shared() % 2 == 0 ? 0 : shared() % comms_.size()];
      Operation operation = draw_operation(shared, comms_[0]->size(), max_bytes);
      if (shared() % 4 < transfers_in_four) operation.collective = Collective::transfer;
      if (operation.collective == Collective::transfer) operation.in_place = false;
      if (seed_ % 3 == 0) operation.count /= 64;
      operation.root %= comm.size();
      operation.uneven_transfer = shared() % 3 != 0;
      const RankPart part{operation, comm.rank(), comm.size(), before_, after_};
      calls_.push_back({&comm, part, before_.size()});
    }
  }

  void draw_steps() {
    for (std::span<const Call> rest{calls_}; !rest.empty();) {
      const std::size_t length = 1 + own_random_() % rest.size();
      Step& step = steps_.emplace_back(Step{rest.first(length), own_random_() % 2 == 0,
                                            own_random_() % 3 == 0, own_random_() % 2});
      rest = rest.subspan(length);
      if (own_random_() % 3 != 0) continue;
      const Workbench& bench = *benches_[step.stream];
      const Workbench& other = *benches_[1 - step.stream];
      step.replay = bench.instantiate(bench.capture([&] {
        if (step.spread) order_streams(bench, other);
        issue(step);
        if (step.spread) order_streams(other, bench);
      }));
    }
  }

  /// In a capture, this forks or joins the second stream.
  static void order_streams(const Workbench& first, const Workbench& second) {
    cudaEvent_t event = nullptr;
    must(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
    const Owned<CUevent_st, &cudaEventDestroy> owner{event};
    must(cudaEventRecord(event, first.stream()));
    must(cudaStreamWaitEvent(second.stream(), event, 0));
  }

  void issue(const Step& step) const {
    const auto all = [&] {
      std::size_t stream = step.stream;
      for (const Call& call : step.calls) {
        call.part.issue(*call.comm, benches_[0]->bytes().data(), benches_[stream]->stream());
        if (step.spread) stream = 1 - stream;
      }
    };
    step.grouped ? group(all) : all();
  }

  void compare(const Bytes& found) const {
    if (found == after_) return;
    const auto wrong =
        static_cast<std::size_t>(std::ranges::mismatch(found, after_).in1 - found.begin());
    const auto call = std::ranges::upper_bound(calls_, wrong, {}, &Call::end);
    throw std::runtime_error{
        detail::text("byte {} is wrong, in {}", wrong, call->part.operation().name())};
  }

  std::span<GpuCommunicator* const> comms_;
  std::array<const Workbench*, 2> benches_;
  std::uint64_t seed_;
  /// Makes the choices in which the ranks differ.
  std::mt19937_64 own_random_;
  Bytes before_;
  Bytes after_;
  std::vector<Call> calls_;
  std::vector<Step> steps_;
};

/// Runs each program twice, so that its graphs are replayed after plain calls too.
inline void run_random_programs(GpuCommunicator& world, const Workbench& first,
                                const Workbench& second, std::uint64_t seed, int programs) {
  GpuCommunicator backward = world.split(0, -world.rank());
  GpuCommunicator half = world.split(world.rank() % 2, 0);
  const std::array comms{&world, &backward, &half};
  for (const std::uint64_t end = seed + static_cast<std::uint64_t>(programs); seed < end; ++seed) {
    try {
      RandomProgram program{comms, {&first, &second}, seed};
      program.run();
      program.run();
    } catch (const std::runtime_error& error) {
      const std::string what =
          detail::text("program {}, rank {}: {}", seed, world.rank(), error.what());
      for (GpuCommunicator* comm : comms) comm->abort();
      // The rank that aborted first has the cause, and run_on_gpus prefers any error to this code.
      const auto* const failure = dynamic_cast<const Error*>(&error);
      if (failure != nullptr && failure->code() == Errc::aborted)
        throw Error{Errc::peer_lost, what};
      throw std::runtime_error{what};
    }
    // Destroying a graph can wait for the GPU, so no rank may launch before all have done that.
    world.barrier();
  }
}

}  // namespace ccl::testing
