#pragma once

#include "../../membership/membership.hpp"
#include "../handshake_socket.hpp"
#include "plugin.hpp"
#include "setup_thread.hpp"

namespace ccl::inline v1::detail {

/// What a link needs of its transport.
struct PluginRoute {
  Plugin& plugin;
  SetupThread& setup_thread;
  int device;
  /// Holds the link's landing and the payloads that it will be lent, or is null.
  std::shared_ptr<const PluginMemory> shared;
};

/// A plugin's send comm and receive comm to one peer, and the handshake that connects them.
class PluginConnection {
 public:
  struct Deregister {
    const PluginTable* table;
    void* comm;
    void operator()(void* mhandle) const { table->dereg_mr(comm, mhandle); }
  };
  using Registration = std::unique_ptr<void, Deregister>;

  /// One direction, with its registrations of the link's slots and of the proxy's memory.
  struct Comm {
    std::unique_ptr<void, int (*)(void*)> handle;
    Registration slots{nullptr, {}};
    Registration shared{nullptr, {}};
  };

  [[gnu::cold]] PluginConnection(TransportContext& context, const LinkSpec& spec,
                                 LinkErrorReporter& errors, const PluginRoute& route)
      : context_{context},
        errors_{errors},
        handshake_{context, spec, errors},
        plugin_{route.plugin},
        setup_thread_{route.setup_thread},
        peer_{spec.peer},
        device_{route.device},
        shared_{route.shared},
        listener_{nullptr, plugin_.table().close_listen},
        send_{{nullptr, plugin_.table().close_send}},
        recv_{{nullptr, plugin_.table().close_recv}} {
    own_offer_.has_landing = shared_ ? 1 : 0;
    item(plugin_.devices(), device_).copy(own_offer_.device.data(), own_offer_.device.size() - 1);
  }
  PluginConnection(const PluginConnection&) = delete;
  PluginConnection& operator=(const PluginConnection&) = delete;
  ~PluginConnection() {
    (void)setup_thread_.run([this] {
      for (Comm* comm : {&send_, &recv_}) const Comm closed = std::move(*comm);
      listener_.reset();
      return MaybeError{};
    });
  }

  [[gnu::cold]] MaybeError listen() {
    const Result<Key> random = random_key();
    if (!random) return random.error();
    std::memcpy(&own_offer_.first_number, random->data(), sizeof own_offer_.first_number);
    void* listener = nullptr;
    if (MaybeError error = setup_thread_.run(
            [&] { return plugin_.listen(device_, own_offer_.handle, &listener); })) {
      return Error{error->code(), text("cannot listen for rank {} on {}: {}", peer_,
                                       own_offer_.device.data(), error->what())};
    }
    listener_.reset(listener);
    return {};
  }

  /// Goes on connecting, and returns true once both comms have registered their memory.
  [[gnu::cold]] bool advance(std::span<std::byte> send_slots, std::span<std::byte> recv_slots) {
    if (!has_offer_) {
      has_offer_ = handshake_.exchange(std::as_bytes(std::span{&own_offer_, 1}),
                                       std::as_writable_bytes(std::span{&peer_offer_, 1}));
      peer_offer_.device.back() = '\0';
      started_ = Clock::now();
    }
    if (!has_offer_ || errors_.has_failed()) return false;
    const MaybeError error = setup_thread_.run([&] {
      MaybeError failure = open(send_, send_slots);
      if (!failure) failure = open(recv_, recv_slots);
      if (send_.handle && recv_.handle) listener_.reset();
      return failure;
    });
    if (error) return errors_.failed(on_route(*error)), false;
    if (!send_.handle || !recv_.handle) return warn_if_slow(), false;
    return true;
  }

  [[nodiscard]] Wakeup wakeup() const { return has_offer_ ? Wakeup{} : handshake_.wakeup(); }
  Socket take_socket() { return handshake_.take(); }

  [[nodiscard]] const Comm& send() const { return send_; }
  [[nodiscard]] const Comm& recv() const { return recv_; }
  [[nodiscard]] const PluginMemory* shared() const { return shared_.get(); }
  [[nodiscard]] bool peer_has_landing() const { return peer_offer_.has_landing != 0; }
  /// Each direction numbers its messages from a random start, which tells them from other links'.
  [[nodiscard]] std::uint64_t first_sent_number() const { return own_offer_.first_number; }
  [[nodiscard]] std::uint64_t first_received_number() const { return peer_offer_.first_number; }

  /// Adds the devices of both ends to an error.
  [[nodiscard, gnu::cold]] Error on_route(const Error& cause) const {
    return {cause.code(), text("from {} to {}, {}", own_offer_.device.data(),
                               peer_offer_.device.data(), cause.what())};
  }

 private:
  struct Offer {
    /// Plugins keep their own structures in it.
    alignas(16) PluginHandle handle{};
    std::uint64_t first_number = 0;
    std::array<char, 55> device{};
    std::uint8_t has_landing = 0;
  };

  /// Tries to get a comm, unless it is there, and then registers its memory.
  MaybeError open(Comm& comm, std::span<std::byte> slots) {
    if (comm.handle) return {};
    void* handle = nullptr;
    MaybeError error = &comm == &send_ ? plugin_.connect(device_, peer_offer_.handle, &handle)
                                       : plugin_.accept(listener_.get(), &handle);
    if (error || handle == nullptr) return error;
    comm.handle.reset(handle);
    const auto add = [&](Registration& registration, const PluginMemory& memory) {
      void* mhandle = nullptr;
      error = plugin_.reg_mr(handle, memory, &mhandle);
      if (!error) registration = {mhandle, {&plugin_.table(), handle}};
    };
    add(comm.slots, {slots});
    if (!error && shared_) add(comm.shared, *shared_);
    return error;
  }

  /// A plugin that cannot reach its peer may say "not yet" for ever, and the call's timeout would
  /// not name the devices.
  void warn_if_slow() {
    constexpr std::chrono::milliseconds longest{10'000};
    const std::chrono::milliseconds half = timeout_of(context_.config()) / 2;
    const auto time_limit = half.count() == 0 ? longest : std::min(half, longest);
    if (Clock::now() - started_ < time_limit || std::exchange(has_warned_, true)) return;
    context_.membership().log.warn(
        "the plugin {} has not connected {} of rank {} and {} of rank {} after {}; its {} is "
        "pending",
        plugin_.name(), own_offer_.device.data(), context_.rank(), peer_offer_.device.data(), peer_,
        duration_text(time_limit), send_.handle ? "accept" : "connect");
  }

  TransportContext& context_;
  LinkErrorReporter& errors_;
  HandshakeSocket handshake_;
  Plugin& plugin_;
  SetupThread& setup_thread_;
  int peer_;
  int device_;
  std::shared_ptr<const PluginMemory> shared_;
  Offer own_offer_;
  Offer peer_offer_;
  bool has_offer_ = false;
  bool has_warned_ = false;
  Clock::time_point started_;
  std::unique_ptr<void, int (*)(void*)> listener_;
  Comm send_;
  Comm recv_;
};

}  // namespace ccl::inline v1::detail
