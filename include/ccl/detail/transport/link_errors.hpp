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

  /// Returns the bytes that a transfer moved, and reports a socket that has closed. `ends` gives
  /// the addresses of a connection that crosses a network, where others than the peer can break it.
  std::size_t check(const SocketTransfer& transfer, std::string_view ends = {}) {
    if (transfer.ended)
      transfer.failure == 0 || ends.empty() ? peer_closed() : broken(transfer.failure, ends);
    return transfer.bytes;
  }

 private:
  [[gnu::cold]] void broken(int failure, std::string_view ends) {
    const std::string name =
        text("the connection of rank {} to rank {}, {},", context_->rank(), peer_, ends);
    if (!is_reset(failure)) {
      return report(
          {Errc::timeout, system_error(failure, "{} has stopped answering", name).what(), peer_});
    }
    report(
        {Errc::peer_lost,
         text("{} was reset, by a firewall or a proxy unless rank {} has just left", name, peer_),
         peer_});
  }

  void report(const Error& error) {
    if (!std::exchange(failed_, true)) context_->suspect(error);
  }

  TransportContext* context_;
  int peer_;
  bool failed_ = false;
};

}  // namespace ccl::inline v1::detail
