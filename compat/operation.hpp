#pragma once

#include <array>
#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "comm.hpp"

namespace compat {

enum class Kind {
  all_reduce,
  reduce,
  reduce_scatter,
  broadcast,
  all_gather,
  all_to_all,
  gather,
  scatter,
  send,
  recv
};

/// A call whose arguments have been checked. A buffer that this rank does not use is empty.
struct Operation {
  Kind kind = Kind::all_reduce;
  Joined comm{};
  int device = 0;
  std::span<const std::byte> in{};
  std::span<std::byte> out{};
  ncclDataType_t type = ncclUint8;
  ncclRedOp_t op = ncclSum;
  /// CCL_REPRODUCIBLE asks for the pairwise order.
  bool pairwise = false;
  /// A copy, since the op may be destroyed before its group ends.
  std::optional<Multiplier> multiplier{};
  /// The root, or the peer of a send or receive.
  int root = 0;
  cudaStream_t stream = nullptr;
  /// If not null, it is recorded at the launch.
  cudaEvent_t launched = nullptr;

  [[nodiscard]] bool reduces() const { return kind <= Kind::reduce_scatter; }
};

/// Work that is enqueued after the operations. Each step owns the memory that it needs.
using FollowUps = std::vector<std::function<void()>>;

/// The reductions of one type. Each type is compiled apart, and enters itself before `main`.
struct Reductions {
  void (*issue)(const Operation&, FollowUps&) = nullptr;
  /// A kernel that is loaded at its first launch may wait for one that is waiting for this rank.
  void (*load_kernels)() = nullptr;
};
inline constinit std::array<Reductions, ncclNumTypes> reductions_by_type{};

inline void load_kernels() {
  for (const Reductions& reductions : reductions_by_type) {
    if (reductions.load_kernels != nullptr) reductions.load_kernels();
  }
}

/// Issues an operation that only moves bytes.
void issue_move(const Operation& operation);

/// Throws if there is no such type.
std::size_t size_of(ncclDataType_t type);

}  // namespace compat
