#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <string>

#include "task.hpp"

// No peer's header is needed here, so ccl is compiled once and linked beside each peer.
namespace bench {

/// Makes the task's call a number of times.
using HostLibrary = std::function<void(const Task<float>& task, int calls)>;

/// The processes that mpirun started.
class World {
 public:
  virtual ~World() = default;
  [[nodiscard]] virtual Position place() const = 0;
  [[nodiscard]] virtual std::string version() const = 0;
  virtual void barrier() = 0;
  /// Broadcasts from rank 0.
  virtual void share(std::span<std::byte> bytes) = 0;
  virtual double largest(double own) = 0;
  /// Returns a cache line of zeros that every rank has mapped. Every rank calls it once.
  virtual void* shared_line() = 0;
  /// Makes the calls through MPI. A broadcast is in place, in `out`.
  virtual void run(const Task<float>& task, int calls) = 0;
};

std::unique_ptr<World> start_mpi();

/// The comparison with Gloo has only the all-reduce.
HostLibrary join_gloo(World& world);

}  // namespace bench
