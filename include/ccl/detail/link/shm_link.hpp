#pragma once

#include <poll.h>

#include <array>
#include <utility>

#include "../os/fork_guard.hpp"
#include "../os/mapping.hpp"
#include "../os/socket.hpp"
#include "link_alarm.hpp"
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
      if (const MaybeError error = share_memory()) alarm_.failed(*error);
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
  MaybeError share_memory() {
    const bool maker = context_.rank() < spec_.peer;
    const std::size_t bytes = memory_needed(spec_);
    const Result<Descriptor> file =
        maker ? create_shared_memory(bytes) : receive_descriptor(socket_.get());
    if (!file) return file.error();
    if (!*file) return {};
    Result<Mapping> memory = Mapping::shared(*file, bytes);
    if (!memory) return memory.error();
    if (maker) {
      const Result<bool> sent = try_send_descriptor(socket_.get(), file->get());
      if (!sent) return sent.error();
      if (!*sent) return {};
    }
    memory_ = std::move(*memory);
    attach(memory_.data(), maker ? 0 : 1, maker ? 1 : 0);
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
  Mapping memory_;
  ForkGuard guard_;
};

}  // namespace ccl::inline v1::detail
