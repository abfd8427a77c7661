#pragma once

#include "../../os/mapping.hpp"
#include "../../util/host_device.hpp"
#include "../handshake_socket.hpp"
#include "plugin.hpp"

namespace ccl::inline v1::detail {

/// A link over a plugin's send comm and receive comm. Receives are posted ahead. The plugin holds
/// back a send until a receive matches it, which provides the flow control.
class PluginLink final : public Link {
 public:
  [[gnu::cold]] static Result<std::unique_ptr<Link>> connect(TransportContext& context,
                                                             const LinkSpec& spec, Plugin& plugin,
                                                             int device) {
    auto link = std::make_unique<PluginLink>(context, spec, plugin, device);
    Result<Mapping> memory = Mapping::anonymous(2 * slots * link->slot_bytes_);
    if (!memory) return memory.error();
    link->memory_ = std::move(*memory);
    void* listen_comm = nullptr;
    if (MaybeError error = plugin.listen(device, link->own_handle_, &listen_comm)) return *error;
    link->listen_comm_.reset(listen_comm);
    return std::unique_ptr<Link>{std::move(link)};
  }

  PluginLink(TransportContext& context, const LinkSpec& spec, Plugin& plugin, int device)
      : plugin_{plugin},
        device_{device},
        errors_{context, spec.peer},
        handshake_{context, spec, errors_},
        slot_bytes_{round_up<std::size_t>(alignment + spec.largest_payload, 4096)},
        listen_comm_{nullptr, plugin.table().close_listen},
        send_{{nullptr, plugin.table().close_send}},
        recv_{{nullptr, plugin.table().close_recv}} {}

  std::byte* reserve(std::size_t /*bytes*/) override {
    if (!connected_) return nullptr;
    if (sent_ - send_.completed == slots) progress();
    return sent_ - send_.completed == slots ? nullptr : outgoing(sent_) + alignment;
  }

  bool post(const Envelope& envelope, const std::byte* payload) override {
    std::byte* const slot = outgoing(sent_++);
    std::memcpy(slot, &envelope, sizeof envelope);
    if (payload != slot + alignment && envelope.payload_bytes != 0)
      std::memcpy(slot + alignment, payload, envelope.payload_bytes);
    return flush();
  }

  Message poll() override {
    if (connected_ && recv_.completed == released_) progress();
    if (recv_.completed == released_) return {};
    return {reinterpret_cast<const Envelope*>(incoming(released_)),
            incoming(released_) + alignment};
  }

  void release() override {
    ++released_;
    post_receives();
  }

  bool flush() override {
    if (!connected_ && !continue_connecting()) return false;
    progress();
    if (send_.failure) errors_.failed(*send_.failure);
    return send_.completed == sent_;
  }

  std::size_t unfinished() override { return sent_ - send_.completed; }

  /// A plugin has no descriptor to sleep on. A failed receive is reported only when a message is
  /// needed, since it may have been posted ahead for a peer that has finished.
  Wakeup arm(Need need) override {
    if (recv_.failure && need == Need::message && !poll()) errors_.failed(*recv_.failure);
    return handles_exchanged_ ? Wakeup{} : handshake_.wakeup();
  }

 private:
  static constexpr std::uint64_t slots = window;

  using Comm = std::unique_ptr<void, int (*)(void*)>;

  struct Deregister {
    const PluginTable* table;
    void* comm;
    void operator()(void* mhandle) const { table->dereg_mr(comm, mhandle); }
  };

  struct Side {
    Comm comm;
    std::unique_ptr<void, Deregister> mhandle{nullptr, {}};
    std::array<void*, slots> requests{};
    std::uint64_t posted = 0;
    std::uint64_t completed = 0;
    MaybeError failure{};
  };

  [[nodiscard]] std::byte* incoming(std::uint64_t count) const {
    return memory_.data() + count % slots * slot_bytes_;
  }
  [[nodiscard]] std::byte* outgoing(std::uint64_t count) const {
    return incoming(count) + slots * slot_bytes_;
  }

  [[gnu::cold]] bool continue_connecting() {
    handles_exchanged_ = handles_exchanged_ || handshake_.exchange(own_handle_, peer_handle_);
    if (!handles_exchanged_ || errors_.has_failed()) return false;
    handshake_.close();
    MaybeError error = open(send_);
    if (!error) error = open(recv_);
    if (error) errors_.failed(*error);
    connected_ = !error && send_.comm && recv_.comm;
    if (connected_) listen_comm_.reset();
    return connected_;
  }

  /// Tries to get a side's comm, unless it has one, and then registers its slots.
  MaybeError open(Side& side) {
    if (side.comm) return {};
    const bool sends = &side == &send_;
    void* comm = nullptr;
    MaybeError error = sends ? plugin_.connect(device_, peer_handle_, &comm)
                             : plugin_.accept(listen_comm_.get(), &comm);
    if (error || comm == nullptr) return error;
    side.comm.reset(comm);
    void* mhandle = nullptr;
    error = plugin_.reg_mr(comm, sends ? outgoing(0) : incoming(0), slots * slot_bytes_, &mhandle);
    if (!error) side.mhandle = {mhandle, {&plugin_.table(), comm}};
    return error;
  }

  void post_receives() {
    while (!recv_.failure && recv_.posted - released_ < slots) {
      void*& request = recv_.requests[recv_.posted % slots];
      recv_.failure = plugin_.irecv(recv_.comm.get(), incoming(recv_.posted), slot_bytes_,
                                    recv_.mhandle.get(), &request);
      if (recv_.failure || request == nullptr) return;
      ++recv_.posted;
    }
  }

  void post_sends() {
    while (!send_.failure && send_.posted != sent_) {
      std::byte* const slot = outgoing(send_.posted);
      const std::size_t bytes = alignment + reinterpret_cast<const Envelope*>(slot)->payload_bytes;
      void*& request = send_.requests[send_.posted % slots];
      send_.failure = plugin_.isend(send_.comm.get(), slot, bytes, send_.mhandle.get(), &request);
      if (send_.failure || request == nullptr) return;
      ++send_.posted;
    }
  }

  /// Tests both directions, since a plugin may move data only while it is being called.
  void progress() {
    post_receives();
    post_sends();
    for (Side* side : {&send_, &recv_}) {
      while (!side->failure && side->completed != side->posted) {
        void*& request = side->requests[side->completed % slots];
        side->failure = plugin_.test(request);
        if (request != nullptr) break;
        ++side->completed;
      }
    }
  }

  Plugin& plugin_;
  int device_;
  LinkErrorReporter errors_;
  HandshakeSocket handshake_;
  std::size_t slot_bytes_;
  Mapping memory_;
  alignas(16) PluginHandle own_handle_{};
  alignas(16) PluginHandle peer_handle_{};
  bool handles_exchanged_ = false;
  bool connected_ = false;
  Comm listen_comm_;
  Side send_;
  Side recv_;
  std::uint64_t sent_ = 0;
  std::uint64_t released_ = 0;
};

}  // namespace ccl::inline v1::detail
