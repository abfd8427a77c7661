#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "../bootstrap.hpp"
#include "../detail/util/linkage.hpp"

namespace ccl::inline v1 {

/// A `Bootstrap` for ranks that are threads of one process. They meet in memory, with no sockets.
class InProcessBootstrap {
 public:
  static constexpr bool in_process = true;

  /// Returns one bootstrap for each rank, in order. Each can make one communicator.
  static std::vector<InProcessBootstrap> create(int size);

  [[nodiscard]] int rank() const noexcept { return rank_; }
  [[nodiscard]] int size() const noexcept { return size_; }

  Result<std::vector<Bytes>> exchange(ByteView offer, const Config& config) const;
  void withdraw(const Error& cause, const Config& config) const;

 private:
  struct Shared;

  InProcessBootstrap(std::shared_ptr<Shared> shared, int rank, int size)
      : shared_{std::move(shared)}, rank_{rank}, size_{size} {}

  std::shared_ptr<Shared> shared_;
  int rank_;
  int size_;
};

}  // namespace ccl::inline v1

#if defined(CCL_INCLUDE_IMPL)
#include "../impl/in_process_bootstrap.hpp"
#endif
