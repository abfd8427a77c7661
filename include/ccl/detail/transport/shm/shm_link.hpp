#pragma once

#include <poll.h>

#include <array>
#include <utility>

#include "../../os/fork_guard.hpp"
#include "../../os/mapping.hpp"
#include "../../os/socket.hpp"
#include "../link_alarm.hpp"
#include "slot_link.hpp"

namespace ccl::inline v1::detail {

/// Between two processes. The lower rank makes the memory and passes it over a unix socket, which
/// then stays to wake a sleeping peer.
class ShmLink final : public SlotLink {
 public:
  ShmLink(TransportContext& context, const LinkSpec& spec)
      : SlotLink{spec}, context_{context}, spec_{spec}, alarm_{context, spec.peer} {
    context.request_socket(spec.peer, SocketKind::local, spec.channel);
  }
  ~ShmLink() override {
    if (attached() && guard_.original()) announce_closing();
  }

  bool flush() override {
    if (!socket_) socket_ = context_.take_socket(spec_.peer, spec_.channel);
    if (!attached() && socket_ && !alarm_.raised()) {
      if (const MaybeError error = connect()) alarm_.failed(*error);
    }
    return attached();
  }

  Wakeup arm(Need need) override {
    if (attached()) {
      announce_sleep(need);
      // A peer that died, or never mapped the memory, has closed only its socket.
      if (hung_up_ ? lacks(*this, need) : abandoned(need)) alarm_.peer_closed();
    }
    if (!socket_ || hung_up_ || alarm_.raised()) return {};
    return {socket_.get(), POLLIN};
  }

  void disarm() override {
    SlotLink::disarm();
    std::array<std::byte, 64> rings{};
    if (attached()) hung_up_ = receive_some(socket_.get(), rings).ended;
  }

 private:
  /// Goes on from where the last call had to stop.
  MaybeError connect() {
    if (MaybeError error = share_memory()) return error;
    if (memory_.data() == nullptr) return {};
    if (SharedOutbox* const outbox = spec_.internal.outbox) {
      if (MaybeError error = exchange_outboxes(*outbox)) return error;
      if (!sent_outbox_ || peer_outbox_.data() == nullptr) return {};
      attach_outboxes(*outbox, peer_outbox_.data());
      outbox->join();
    }
    attach(memory_.data(), makes_memory() ? 0 : 1, makes_memory() ? 1 : 0);
    return {};
  }

  [[nodiscard]] bool makes_memory() const { return context_.rank() < spec_.peer; }

  MaybeError share_memory() {
    if (memory_.data() != nullptr) return {};
    const std::size_t bytes = memory_needed(spec_);
    const Result<Descriptor> file =
        makes_memory() ? create_shared_memory(bytes) : receive_descriptor(socket_.get());
    if (!file) return file.error();
    if (!*file) return {};
    Result<Mapping> memory = Mapping::shared(*file, bytes);
    if (!memory) return memory.error();
    if (makes_memory()) {
      const Result<bool> sent = try_send_descriptor(socket_.get(), file->get());
      if (!sent) return sent.error();
      if (!*sent) return {};
    }
    memory_ = std::move(*memory);
    return {};
  }

  MaybeError exchange_outboxes(SharedOutbox& outbox) {
    if (!sent_outbox_) {
      const Result<int> own = outbox.file();
      if (!own) return own.error();
      const Result<bool> sent = try_send_descriptor(socket_.get(), *own);
      if (!sent) return sent.error();
      sent_outbox_ = *sent;
    }
    // Even if sending was refused: only receiving makes room for more descriptors in flight.
    if (peer_outbox_.data() != nullptr) return {};
    const Result<Descriptor> file = receive_descriptor(socket_.get());
    if (!file) return file.error();
    if (!*file) return {};
    Result<Mapping> memory = Mapping::shared(*file, outbox.bytes());
    if (!memory) return memory.error();
    peer_outbox_ = std::move(*memory);
    return {};
  }

  void wake_peer() override {
    const std::byte ring{};
    (void)send_some(socket_.get(), {&ring, 1});
  }

  TransportContext& context_;
  LinkSpec spec_;
  LinkAlarm alarm_;
  Socket socket_;
  bool hung_up_ = false;
  bool sent_outbox_ = false;
  Mapping memory_;
  Mapping peer_outbox_;
  ForkGuard guard_;
};

}  // namespace ccl::inline v1::detail
