// Times ccl and its host peers in turn, in the same processes and on the same buffers.

#include <algorithm>
#include <atomic>
#include <ccl/ccl.hpp>
#include <chrono>
#include <cstring>
#include <fstream>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "../common/host_data.hpp"
#include "../perf/calls.hpp"
#include "host_peers.hpp"
#include "rounds.hpp"

namespace bench {
namespace {

/// Returns a field of /proc/self/status, in bytes.
double process_status(std::string_view key) {
  std::ifstream status{"/proc/self/status"};
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with(key)) return std::stod(line.substr(key.size())) * 1024;
  }
  throw std::runtime_error{"/proc/self/status has no " + std::string{key}};
}

void exchange_async(ccl::Communicator<>& comm, const Task<float>& task) {
  ccl::Request receive = comm.recv(task.out, task.place.previous(), ccl::async);
  ccl::Request send = comm.send(task.in, task.place.next(), ccl::async);
  receive.wait();
  send.wait();
}

HostLibrary join_ccl(World& world, const ccl::Config& config) {
  const Position place = world.place();
  ccl::UniqueId id;
  if (place.rank == 0) id = ccl::UniqueId::generate();
  world.share(std::as_writable_bytes(std::span{&id, 1}));
  const auto comm = std::make_shared<ccl::Communicator<>>(id, place.rank, place.ranks, config);
  return [comm](const Task<float>& task, int calls) {
    // A broadcast is in place, as MPI's is.
    const std::span in = task.kind == Kind::broadcast ? task.out : task.in;
    const Call call{
        task.kind, std::as_writable_bytes(in), std::as_writable_bytes(task.out), {}, task.place};
    if (task.async) {
      for (int i = 0; i < calls; ++i) exchange_async(*comm, task);
    } else if (collective_of(task.kind).reduces) {
      for (int i = 0; i < calls; ++i) reduce_data<float>(*comm, call, ccl::sum);
    } else {
      for (int i = 0; i < calls; ++i) move_data<float>(*comm, call);
    }
  };
}

/// Ranks 0 and 1 pass a cache line there and back.
HostLibrary round_trips(World& world) {
  auto* line = static_cast<std::uint64_t*>(world.shared_line());
  return [line, trips = std::uint64_t{0}](const Task<float>& task, int calls) mutable {
    if (task.place.rank > 1) return;
    const std::atomic_ref word{*line};
    for (int call = 0; call < calls; ++call) {
      const std::uint64_t own = 2 * trips++ + static_cast<std::uint64_t>(task.place.rank);
      while (word.load(std::memory_order_acquire) != own) {
      }
      word.store(own + 1, std::memory_order_release);
    }
  };
}

void copy_locally(const Task<float>& task, int calls) {
  for (int call = 0; call < calls; ++call) {
    std::memcpy(task.out.data(), task.in.data(), task.in.size_bytes());
    // Without the fence, the compiler could keep only the last copy.
    std::atomic_signal_fence(std::memory_order_seq_cst);
  }
}

class HostComparison final : public Comparison {
 public:
  HostComparison(const Plan& plan, World& world) : plan_{plan}, world_{world} {
    if (plan.has("ccl")) libraries_.emplace_back("ccl", join_ccl(world, {}));
    for (const auto& [name, algorithm] : forced_algorithms) {
      if (plan.has(name)) libraries_.emplace_back(name, join_ccl(world, {.algo = algorithm}));
    }
    if (plan.has("mpi")) {
      libraries_.emplace_back(
          "mpi", [&world](const Task<float>& task, int calls) { world.run(task, calls); });
    }
    if (plan.has("gloo")) libraries_.emplace_back("gloo", join_gloo(world));
    if (plan.has("latency") && place_.ranks > 1) round_trips_ = round_trips(world);
  }

  std::vector<Turn> turns(const Workload& workload, const Message& message) override {
    if (workload.graph || workload.bfloat16 || workload.gemm || workload.ctas)
      throw UsageError{workload.name + " needs a GPU"};
    Task<float> task = make_task<float>(workload.collective, message, place_, in_, out_);
    task.async = workload.async;
    if (task.kind == Kind::broadcast && place_.rank == place_.root) task.out = task.in;

    std::vector<Turn> turns;
    const auto add = [&](std::string_view name, const HostLibrary& library, const Task<float>& own,
                         const Task<float>& lead_in) {
      turns.push_back({name, message, [=, this, &library](std::uint32_t seed) {
                         return time_round(name, library, own, lead_in, message, seed);
                       }});
    };
    for (const auto& [name, library] : libraries_) add(name, library, task, lead_in_);
    const Task<float> nothing = empty_task<float>(place_, in_, out_);
    if (round_trips_ && has_latency_floor(message)) add("latency", round_trips_, nothing, nothing);
    if (plan_.has("copy") && has_copy_floor(message)) {
      add("copy", copy_, copy_like<float>(task, in_, out_), nothing);
    }
    return turns;
  }

  /// Returns the rise in peak resident memory. A page that ranks share counts in full for each.
  double memory_bytes() override {
    return world_.largest(process_status("VmHWM:") - resident_before_);
  }

 private:
  double time_round(std::string_view name, const HostLibrary& library, const Task<float>& task,
                    const Task<float>& lead_in, const Message& message, std::uint32_t seed) {
    const int min_calls = message.bytes > 64 << 20 ? 1 : 3;
    const int calls = calls_per_round(message.bytes, 32 << 20, min_calls, plan_.max_calls);
    const Pattern pattern{.ranks = place_.ranks, .seed = seed};
    task.reset(HostData{}, pattern);

    // A lead-in of the library's own small calls wakes its ranks and starts them together.
    world_.barrier();
    library(lead_in, 32);

    const auto start = std::chrono::steady_clock::now();
    library(task, calls);
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;

    const double slowest = world_.largest(elapsed.count());
    require_correct(task.count_wrong(HostData{}, pattern), name, place_.rank, message.bytes);
    // No time may be reported before every rank has checked its result.
    world_.barrier();
    return slowest / calls;
  }

  const Plan& plan_;
  World& world_;
  Position place_ = world_.place();
  std::vector<float> in_ = std::vector<float>(plan_.capacity(place_.ranks) / sizeof(float));
  std::vector<float> out_ = std::vector<float>(in_.size());
  std::vector<float> small_ = std::vector<float>(4);
  Task<float> lead_in_{
      Kind::all_reduce, place_, std::span{small_}.first(2), std::span{small_}.last(2), {}};
  double resident_before_ = process_status("VmRSS:");
  std::vector<std::pair<std::string_view, HostLibrary>> libraries_;
  HostLibrary round_trips_;
  HostLibrary copy_ = copy_locally;
};

int run(Arguments arguments) {
  const std::optional<Plan> parsed = parse_host_plan(arguments);
  if (!parsed) return 0;
  const Plan& plan = *parsed;
  Watchdog watchdog{plan.timeout};
  const std::unique_ptr<World> world = start_mpi();
  const bool reports = world->place().rank == 0;
  if (reports && plan.has("mpi")) print_fact("mpi", world->version());
  try {
    HostComparison comparison{plan, *world};
    run_rounds(plan, comparison, watchdog, reports);
    watchdog.enter("shutting down");
  } catch (const std::exception& error) {
    fail_now(error.what());
  }
  return 0;
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) { return bench::run_main(argc, argv, bench::run); }
