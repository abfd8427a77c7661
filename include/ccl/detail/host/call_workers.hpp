#pragma once

#include "../os/worker_pool.hpp"
#include "../reduce/pairwise.hpp"
#include "host_call.hpp"
#include "own_cpus.hpp"

namespace ccl::inline v1::detail {

/// A communicator's worker threads, and the rules for when a call gets them.
class CallWorkers {
 public:
  CallWorkers(const Membership& membership, bool in_memory)
      : membership_{membership}, may_start_{in_memory && membership.control.size() > 1} {
    if constexpr (WorkerPool::is_available)
      SharedCpus::get().add(membership.peer_infos, membership.self.host_name);
  }

  [[nodiscard]] WorkerPool& pool() { return pool_; }

  /// Call this before working on `task`. A call that nobody waits for gets no workers, since the
  /// program is computing on their cores.
  void engage_for(const HostCall& task) {
    if constexpr (WorkerPool::is_available) {
      const std::uint64_t bytes = max(task.call.read.bytes, task.call.written.bytes);
      const bool is_wanted = bytes >= min_bytes && task.is_awaited();
      if (is_wanted && may_start_) start();
      pool_.set_engaged(is_wanted, bytes >= min_waking_bytes);
    }
  }

 private:
  static constexpr std::uint64_t min_bytes = 256 << 10;
  /// A shorter call may be over before a worker is awake.
  static constexpr std::uint64_t min_waking_bytes = 1 << 20;

  [[gnu::cold, gnu::noinline]] void start() {
    may_start_ = false;
    // A program with many splits would otherwise come to have threads for each.
    if (membership_.saves_descriptors) return;
    const Config& config = membership_.config;
    Bytes cpus = membership_.peer_info(membership_.control.rank()).cpus;
    int threads = config.host_threads.value_or(0);
    if (threads == 0) {
      threads = SharedCpus::get().narrow(cpus, cpu_quota(read_or_empty("/proc/self/cgroup", 8192),
                                                         config.sysfs_root.value_or("/sys")));
    }
    pool_.start(min(threads, WorkerPool::max_threads) - 1, cpus);
  }

  const Membership& membership_;
  bool may_start_;
  WorkerPool pool_;
};

/// Like `reduce_on_host`, but spread over the workers where that is possible.
[[gnu::noinline]] inline void reduce_in_pieces(WorkerPool& workers, const Reducer& reducer,
                                               const ReduceTask& task) {
  constexpr std::size_t max_operands = 32;
  if (!reducer.is_divisible || task.operands.size() > max_operands)
    return reduce_on_host(reducer, task);
  workers.run(task.bytes, [&reducer, &task](std::size_t begin, std::size_t end) {
    std::array<Operand, max_operands> operands;
    std::size_t count = 0;
    for (const Operand& whole : task.operands)
      operands[count++] = {whole.data + begin, whole.weight};
    reduce_on_host(reducer, {{operands.data(), count},
                             task.result + begin * reducer.growth,
                             end - begin,
                             task.finish,
                             task.pairwise});
  });
}

}  // namespace ccl::inline v1::detail
