#pragma once

#include <concepts>
#include <vector>

#include "bytes.hpp"
#include "config.hpp"
#include "result.hpp"

namespace ccl::inline v1 {

/// A way for ranks to meet. A communicator calls `exchange` once: every rank offers some bytes and
/// gets every rank's, in rank order. The bytes carry the key to the communicator's listeners, so
/// they should reach the job's ranks only. `config` has been completed from the environment.
///
/// Optional members:
/// - `void withdraw(const Error&, const Config&)` is called in place of `exchange` by a rank that
///   cannot join, to tell the others why. It must not wait for them.
/// - `static constexpr bool in_process = true` promises that all ranks share one process, so the
///   control plane needs no sockets.
template <class B>
concept Bootstrap = requires(B bootstrap, ByteView offer, const Config& config) {
  { bootstrap.rank() } -> std::convertible_to<int>;
  { bootstrap.size() } -> std::convertible_to<int>;
  { bootstrap.exchange(offer, config) } -> std::same_as<Result<std::vector<Bytes>>>;
};

}  // namespace ccl::inline v1
