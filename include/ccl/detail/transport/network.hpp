#pragma once

#include <memory>

#include "../../transport.hpp"

namespace ccl::inline v1::detail {

/// A communicator's transport, as its executors use it. Any thread.
class Network {
 public:
  Network() = default;
  Network(const Network&) = delete;
  Network& operator=(const Network&) = delete;
  virtual ~Network() = default;

  virtual Reach reach(int peer) = 0;
  virtual Result<std::unique_ptr<Link>> connect(const LinkSpec& spec) = 0;
  /// Null if the transport has no use for it.
  virtual Result<std::shared_ptr<void>> register_memory(const Memory& memory) = 0;
};

}  // namespace ccl::inline v1::detail
