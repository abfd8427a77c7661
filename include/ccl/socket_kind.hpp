#pragma once

namespace ccl::inline v1 {

enum class SocketKind {
  /// TCP, over the chosen interface.
  network,
  /// An abstract unix socket, for peers with the same `Peer::network`. It can pass descriptors.
  local,
};

}  // namespace ccl::inline v1
