#pragma once

#include "../../transport.hpp"

// This folder implements the `Link` contract of ccl/link.hpp, with a subfolder for each transport.
// The classes in ccl/transport/ decide which peers a transport reaches, and create these links. A
// link connects on first use, over a socket that it requests from the control thread. It never
// blocks, and it reports a failure to the control plane instead of to its caller.

namespace ccl::inline v1::detail {

/// A communicator's transport with its type erased, for the executors. Any thread may call it.
class Network {
 public:
  Network() = default;
  Network(const Network&) = delete;
  Network& operator=(const Network&) = delete;
  virtual ~Network() = default;

  virtual Reach reach(int peer) = 0;
  virtual Result<std::unique_ptr<Link>> connect(const LinkSpec& spec) = 0;
  /// Returns a handle that keeps the memory registered, or null if the transport needs no
  /// registration.
  virtual Result<std::shared_ptr<void>> register_memory(const Memory& memory) = 0;
};

}  // namespace ccl::inline v1::detail
