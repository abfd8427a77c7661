#pragma once

#include "../detail/membership/membership.hpp"
#include "../transport_context.hpp"

namespace ccl::inline v1 {

CCL_IMPL int TransportContext::rank() const { return membership_->control.rank(); }
CCL_IMPL int TransportContext::size() const { return membership_->control.size(); }
CCL_IMPL const Config& TransportContext::config() const { return membership_->config; }
CCL_IMPL const Peer& TransportContext::self() const { return membership_->self; }
CCL_IMPL bool TransportContext::all_in_process() const { return membership_->in_process; }
CCL_IMPL MaybeError TransportContext::listen(SocketKind kind) { return membership_->listen(kind); }

CCL_IMPL const Peer& TransportContext::peer(int rank) const {
  return membership_->peer_info(rank).peer;
}

CCL_IMPL void TransportContext::request_socket(int peer, SocketKind kind, std::uint64_t topic) {
  const bool keeps_error = static_cast<bool>(on_symptom_);
  if (rank() < peer) return membership_->connector().dial(peer, kind, topic, keeps_error);
  membership_->connector().expect(peer, kind, topic, keeps_error);
}

CCL_IMPL Socket TransportContext::take_socket(int peer, std::uint64_t topic) {
  Result<Socket> socket = membership_->connector().take(peer, topic);
  if (socket) return std::move(*socket);
  suspect(socket.error());
  return {};
}

CCL_IMPL void TransportContext::wake(int rank) const {
  membership_->control.mailbox_of(rank)->doorbell().ring();
}

CCL_IMPL bool TransportContext::has_left(int rank) const {
  return membership_->control.mailbox_of(rank)->closed();
}

CCL_IMPL void TransportContext::suspect(const Error& symptom) {
  on_symptom_ ? on_symptom_(symptom) : membership_->control.suspect(symptom);
}

CCL_IMPL Result<std::shared_ptr<void>> TransportContext::share_any(
    int peer, std::uint64_t topic, const detail::Function<Result<std::shared_ptr<void>>()>& make) {
  const int lower = detail::min(rank(), peer);
  return membership_->control.mailbox_of(lower)->get_or_create(detail::max(rank(), peer), topic,
                                                               make);
}

CCL_IMPL MaybeError TransportContext::await_any(int peer, const detail::Function<bool()>& ready) {
  return membership_->agreement.await(peer, ready, std::chrono::milliseconds{1});
}

}  // namespace ccl::inline v1
