#pragma once

#include <poll.h>

#include "../../membership/membership.hpp"
#include "slot_link.hpp"

namespace ccl::inline v1::detail {

/// A link between two processes of one host. The lower rank creates the memory and passes it over a
/// unix socket. The socket then stays open to wake a sleeping peer, unless the communicator saves
/// descriptors. In that case the control plane wakes the peer, and there is no outbox.
class ShmLink final : public SlotLink {
 public:
  ShmLink(TransportContext& context, const LinkSpec& spec) : SlotLink{context, spec}, spec_{spec} {
    if (!take_spare()) context.request_socket(spec.peer, SocketKind::local, spec.channel);
  }
  ~ShmLink() override {
    if (!attached() || !guard_.original()) return;
    set_closed_flag();
    const bool is_split = control().attribution().context() != 0;
    if (is_split && spec_.internal.is_host_link && socket_ && !hung_up_ && has_used_only_slots())
      keep_as_spare();
  }

  bool flush() override {
    if (attached()) return true;
    if (!socket_) socket_ = context().take_socket(peer(), spec_.channel);
    if (socket_ && !errors().has_failed()) {
      if (const MaybeError error = connect()) errors().failed(*error);
    }
    return attached();
  }

  Wakeup arm(Need need) override {
    // A peer that died, or never mapped the memory, has not set the closed flag.
    if (attached()) prepare_to_sleep(need, socket_ ? hung_up_ : control().is_gone(peer()));
    if (!socket_ || hung_up_ || errors().has_failed()) return {};
    return {socket_.get(), POLLIN};
  }

  void disarm() override {
    SlotLink::disarm();
    if (attached() && socket_) hung_up_ = read_wakeups(socket_.get()).ended;
  }

 private:
  [[nodiscard]] Membership& membership() const { return context().membership(); }
  [[nodiscard]] ControlPlane& control() const { return membership().control; }

  static SocketTransfer read_wakeups(int socket) {
    std::array<std::byte, 64> wakeups{};
    return receive_some(socket, wakeups);
  }

  /// Both ends have the same spare and the same layout, and so decide alike.
  bool take_spare() {
    std::list<SpareLink> found = membership().spare_links.take_if([this](const SpareLink& spare) {
      return spare.id.peer == control().attribution().job_rank(peer()) &&
             spare.id.channel == spec_.channel && spec_.internal.is_host_link;
    });
    if (found.empty() || found.front().layout != layout(spec_)) return false;
    socket_ = std::move(found.front().socket);
    memory_ = std::move(found.front().memory);
    return true;
  }

  void keep_as_spare() {
    const auto reset = [reset_memory = make_reset(), socket = socket_.get()] {
      reset_memory();
      while (read_wakeups(socket).bytes != 0) continue;
    };
    const Attribution& names = control().attribution();
    membership().family->spare_links.add({{names.context(), spec_.channel, names.job_rank(peer())},
                                          layout(spec_),
                                          std::move(socket_),
                                          std::move(memory_),
                                          reset});
  }

  /// Continues to connect from where the last call had to stop.
  MaybeError connect() {
    if (MaybeError error = share_memory()) return error;
    if (memory_.data() == nullptr) return {};
    if (membership().saves_descriptors && spec_.internal.is_host_link) {
      socket_ = {};
    } else if (SharedOutbox* const outbox = spec_.internal.outbox) {
      if (MaybeError error = exchange_outboxes(*outbox)) return error;
      if (!sent_outbox_ || peer_outbox_.data() == nullptr) return {};
      attach_outboxes(*outbox, peer_outbox_.data());
      outbox->join();
    }
    attach(memory_.data());
    return {};
  }

  MaybeError share_memory() {
    const std::size_t bytes = memory_needed(spec_);
    if (context().rank() > peer()) return receive_memory(memory_, bytes);
    if (memory_.data() != nullptr) return {};
    const Result<Descriptor> file = create_shared_memory(bytes);
    Result<Mapping> memory = Mapping::shared(file, bytes);
    if (!memory) return memory.error();
    const Result<bool> sent = try_send_descriptor(socket_.get(), file->get());
    if (!sent) return sent.error();
    if (*sent) memory_ = std::move(*memory);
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
    // This receives even if the send must be retried, since only receiving makes room for more
    // descriptors in flight.
    return receive_memory(peer_outbox_, outbox.bytes());
  }

  /// Maps the next memory that the peer passes, unless `target` is mapped or none has arrived.
  MaybeError receive_memory(Mapping& target, std::size_t bytes) {
    if (target.data() != nullptr) return {};
    const Result<Descriptor> file = receive_descriptor(socket_.get());
    if (file && !*file) return {};
    Result<Mapping> memory = Mapping::shared(file, bytes);
    if (!memory) return memory.error();
    target = std::move(*memory);
    return {};
  }

  void wake_peer() override {
    if (!socket_) return control().send(peer(), MessageKind::wake, {});
    const std::byte wakeup{};
    (void)send_some(socket_.get(), {&wakeup, 1});
  }

  LinkSpec spec_;
  Socket socket_;
  bool hung_up_ = false;
  bool sent_outbox_ = false;
  Mapping memory_;
  Mapping peer_outbox_;
  ForkGuard guard_;
};

}  // namespace ccl::inline v1::detail
