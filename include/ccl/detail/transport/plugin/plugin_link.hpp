#pragma once

#include <array>
#include <cstdint>
#include <cstring>
#include <memory>
#include <utility>

#include "../../os/mapping.hpp"
#include "../../util/host_device.hpp"
#include "../handshake_socket.hpp"
#include "plugin.hpp"

namespace ccl::inline v1::detail {

/// Two of a plugin's one-way connections. Receives are posted ahead, and the plugin holds back a
/// send that has none to match it.
class PluginLink final : public Link {
 public:
  [[gnu::cold]] static Result<std::unique_ptr<Link>> connect(TransportContext& context,
                                                             const LinkSpec& spec, Plugin& plugin,
                                                             int device) {
    auto link = std::make_unique<PluginLink>(context, spec, plugin, device);
    Result<Mapping> memory = Mapping::anonymous(2 * slots * link->slot_bytes_);
    if (!memory) return memory.error();
    link->memory_ = std::move(*memory);
    void* listener = nullptr;
    if (MaybeError error = plugin.listen(device, link->own_handle_, &listener)) return *error;
    link->listener_.reset(listener);
    return std::unique_ptr<Link>{std::move(link)};
  }

  PluginLink(TransportContext& context, const LinkSpec& spec, Plugin& plugin, int device)
      : plugin_{plugin},
        device_{device},
        alarm_{context, spec.peer},
        handshake_{context, spec, alarm_},
        slot_bytes_{round_up<std::size_t>(alignment + spec.largest_payload, 4096)},
        listener_{nullptr, plugin.table().close_listen},
        out_{{nullptr, plugin.table().close_send}},
        in_{{nullptr, plugin.table().close_receive}} {}

  std::byte* reserve(std::size_t /*bytes*/) override {
    if (!connected_) return nullptr;
    if (sent_ - out_.finished == slots) progress();
    return sent_ - out_.finished == slots ? nullptr : outgoing(sent_) + alignment;
  }

  bool post(const Envelope& envelope, const std::byte* payload) override {
    std::byte* const slot = outgoing(sent_++);
    std::memcpy(slot, &envelope, sizeof envelope);
    if (payload != slot + alignment && envelope.payload_bytes != 0)
      std::memcpy(slot + alignment, payload, envelope.payload_bytes);
    return flush();
  }

  Message poll() override {
    if (connected_ && in_.finished == released_) progress();
    if (in_.finished == released_) return {};
    return {reinterpret_cast<const Envelope*>(incoming(released_)),
            incoming(released_) + alignment};
  }

  void release() override {
    ++released_;
    post_receives();
  }

  bool flush() override {
    if (!connected_ && !shake_hands()) return false;
    progress();
    if (out_.failure) alarm_.failed(*out_.failure);
    return out_.finished == sent_;
  }

  std::size_t unfinished() override { return sent_ - out_.finished; }

  /// A plugin has nothing to sleep on. A receive that fails counts only now: it may be one of those
  /// posted ahead, for a peer that has finished.
  Wakeup arm(Need need) override {
    if (in_.failure && need == Need::message && !poll()) alarm_.failed(*in_.failure);
    return greeted_ ? Wakeup{} : handshake_.wakeup();
  }

 private:
  static constexpr std::uint64_t slots = window;

  using End = std::unique_ptr<void, int (*)(void*)>;

  struct Deregister {
    const PluginTable* table;
    void* end;
    void operator()(void* region) const { table->deregister_memory(end, region); }
  };

  struct Direction {
    End end;
    std::unique_ptr<void, Deregister> region{nullptr, {}};
    std::array<void*, slots> requests{};
    std::uint64_t started = 0;
    std::uint64_t finished = 0;
    MaybeError failure{};
  };

  [[nodiscard]] std::byte* incoming(std::uint64_t count) const {
    return memory_.data() + count % slots * slot_bytes_;
  }
  [[nodiscard]] std::byte* outgoing(std::uint64_t count) const {
    return incoming(count) + slots * slot_bytes_;
  }

  [[gnu::cold]] bool shake_hands() {
    greeted_ = greeted_ || handshake_.exchange(own_handle_, peer_handle_);
    if (!greeted_ || alarm_.raised()) return false;
    handshake_.close();
    const auto open = [this](Direction& way, std::byte* memory, const auto& attempt) -> MaybeError {
      void* end = nullptr;
      if (MaybeError error = way.end ? MaybeError{} : attempt(&end); error || end == nullptr)
        return error;
      way.end.reset(end);
      void* region = nullptr;
      if (MaybeError error = plugin_.register_memory(end, memory, slots * slot_bytes_, &region))
        return error;
      way.region = {region, {&plugin_.table(), end}};
      return {};
    };
    MaybeError error = open(out_, outgoing(0), [this](void** end) {
      return plugin_.connect(device_, peer_handle_, end);
    });
    if (!error)
      error = open(in_, incoming(0),
                   [this](void** end) { return plugin_.accept(listener_.get(), end); });
    if (error) alarm_.failed(*error);
    connected_ = !error && out_.end && in_.end;
    if (connected_) listener_.reset();
    return connected_;
  }

  void post_receives() {
    while (!in_.failure && in_.started - released_ < slots) {
      void*& request = in_.requests[in_.started % slots];
      in_.failure = plugin_.receive(in_.end.get(), incoming(in_.started), slot_bytes_,
                                    in_.region.get(), &request);
      if (in_.failure || request == nullptr) return;
      ++in_.started;
    }
  }

  void post_sends() {
    while (!out_.failure && out_.started != sent_) {
      std::byte* const slot = outgoing(out_.started);
      const std::size_t bytes = alignment + reinterpret_cast<const Envelope*>(slot)->payload_bytes;
      void*& request = out_.requests[out_.started % slots];
      out_.failure = plugin_.send(out_.end.get(), slot, bytes, out_.region.get(), &request);
      if (out_.failure || request == nullptr) return;
      ++out_.started;
    }
  }

  /// Both ways, since a plugin may move data only while it is asked about it.
  void progress() {
    post_receives();
    post_sends();
    for (Direction* way : {&out_, &in_}) {
      while (!way->failure && way->finished != way->started) {
        void*& request = way->requests[way->finished % slots];
        way->failure = plugin_.test(request);
        if (request != nullptr) break;
        ++way->finished;
      }
    }
  }

  Plugin& plugin_;
  int device_;
  LinkAlarm alarm_;
  HandshakeSocket handshake_;
  std::size_t slot_bytes_;
  Mapping memory_;
  alignas(16) PluginHandle own_handle_{};
  alignas(16) PluginHandle peer_handle_{};
  bool greeted_ = false;
  bool connected_ = false;
  End listener_;
  Direction out_;
  Direction in_;
  std::uint64_t sent_ = 0;
  std::uint64_t released_ = 0;
};

}  // namespace ccl::inline v1::detail
