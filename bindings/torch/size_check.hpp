#pragma once

#include <array>
#include <cstdint>

#include "calls.hpp"

namespace ccl_torch {

/// Gives all ranks the number of elements in any rank's longest part, and whether any rank has to
/// stage its tensors. This call has a file of its own because ccl's messages give the file's name,
/// which tells it from the program's calls. Those never reduce its type, so none can match it.
class SizeCheck {
 public:
  SizeCheck(std::size_t longest, bool staged) : values_{longest, staged ? 1U : 0U} {}

  ccl::Request start(SharedCommunicator& shared) {
    const std::lock_guard lock{shared.mutex};
    return shared.comm.all_reduce(values_, ccl::max, ccl::async);
  }

  [[nodiscard]] std::size_t longest() const { return values_[0]; }
  [[nodiscard]] bool staged() const { return values_[1] != 0; }

 private:
  std::array<std::uint64_t, 2> values_;
};

}  // namespace ccl_torch
