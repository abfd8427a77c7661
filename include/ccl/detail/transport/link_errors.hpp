#pragma once

#include "../../transport_context.hpp"
#include "../os/socket.hpp"

namespace ccl::inline v1::detail {

/// Returns whether a connected link has no message or no room, whichever `need` asks for.
inline bool would_block(Link& link, Need need) {
  if (need == Need::room) return link.reserve(0) == nullptr;
  return need == Need::message && !link.poll();
}

/// Reports the first failure of a link to the control plane.
class LinkErrorReporter {
 public:
  LinkErrorReporter(TransportContext& context, int peer) : context_{&context}, peer_{peer} {}

  [[nodiscard]] bool has_failed() const { return failed_; }

  [[gnu::cold]] void peer_closed() {
    report({Errc::peer_lost,
            text("rank {} closed its link while rank {} still needed it", peer_, context_->rank()),
            peer_});
  }

  [[gnu::cold]] void failed(const Error& cause) {
    report(
        {cause.code(),
         text("the link from rank {} to rank {} failed: {}", context_->rank(), peer_, cause.what()),
         cause.code() == Errc::system ? context_->rank() : peer_});
  }

  /// Returns the bytes that a transfer moved, and reports a socket that has closed.
  std::size_t check(const SocketTransfer& transfer) {
    if (transfer.ended) peer_closed();
    return transfer.bytes;
  }

 private:
  void report(const Error& error) {
    if (!std::exchange(failed_, true)) context_->suspect(error);
  }

  TransportContext* context_;
  int peer_;
  bool failed_ = false;
};

}  // namespace ccl::inline v1::detail
