#pragma once

#include <utility>

#include "../../transport_context.hpp"

namespace ccl::inline v1::detail {

/// Whether a connected link has no message, or no room, as the case may be.
inline bool lacks(Link& link, Need need) {
  if (need == Need::room) return link.reserve(0) == nullptr;
  return need == Need::message && !link.poll();
}

/// Reports a link's trouble once.
class LinkAlarm {
 public:
  LinkAlarm(TransportContext& context, int peer) : context_{&context}, peer_{peer} {}

  [[nodiscard]] bool raised() const { return raised_; }

  [[gnu::cold]] void peer_closed() {
    raise_once(
        {Errc::peer_lost,
         text("rank {} closed its link while rank {} still needed it", peer_, context_->rank()),
         peer_});
  }

  [[gnu::cold]] void failed(const Error& cause) {
    raise_once(
        {cause.code(),
         text("the link from rank {} to rank {} failed: {}", context_->rank(), peer_, cause.what()),
         cause.code() == Errc::system ? context_->rank() : peer_});
  }

 private:
  void raise_once(const Error& error) {
    if (!std::exchange(raised_, true)) context_->suspect(error);
  }

  TransportContext* context_;
  int peer_;
  bool raised_ = false;
};

}  // namespace ccl::inline v1::detail
