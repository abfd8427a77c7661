#pragma once

#include <concepts>
#include <memory>
#include <string>
#include <type_traits>

#include "../../bootstrap.hpp"
#include "../../bootstrap/socket.hpp"
#include "../../transport/stack.hpp"
#include "../comm/joining.hpp"
#include "../control/socket_control_channel.hpp"

// Where the choices made at compile time, a bootstrap and a transport, become plain values.
namespace ccl::inline v1::detail {

/// What a stack does about devices: nothing, unless it has a device transport.
template <class T>
struct DevicesOf {
  static constexpr Planning::ReadGpus read_gpus = nullptr;

  static Result<int> count() { return 1; }
  static MaybeError select(int /*device*/) { return {}; }
  static int borrow(const DeviceExecutor* /*executor*/) { return 0; }
  static Result<std::unique_ptr<DeviceExecutor>> start(const DeviceStart& /*start*/) {
    return std::unique_ptr<DeviceExecutor>{};
  }
};

template <HasDeviceTransport T>
struct DevicesOf<T> : DeviceSupport<typename DeviceTransportOf<T>::type> {};

template <Transport T>
class ErasedTransport final : public AnyTransport {
 public:
  [[nodiscard]] std::string name() const override { return T::name(); }
  [[nodiscard]] bool has_device() const override { return HasDeviceTransport<T>; }
  [[nodiscard]] bool has_rdma() const override { return includes<T, Verbs>; }
  Result<Bytes> open(TransportContext& context) override { return transport_.open(context); }
  Reach reach(TransportContext& context, int peer, ByteView address) override {
    return transport_.reach(context, peer, address);
  }
  Result<std::unique_ptr<Link>> connect(TransportContext& context, const LinkSpec& spec,
                                        ByteView address) override {
    return transport_.connect(context, spec, address);
  }
  std::vector<std::string> nics(TransportContext& context) override {
    return nics_of(transport_, context);
  }

  [[nodiscard]] Planning::ReadGpus gpu_reader() const override { return DevicesOf<T>::read_gpus; }

  Result<std::shared_ptr<void>> register_memory(TransportContext& context,
                                                const Memory& memory) override {
    return register_with(transport_, context, memory);
  }

  Result<std::unique_ptr<DeviceExecutor>> start_device(const DeviceStart& start) override {
    return DevicesOf<T>::start(start);
  }

 private:
  T transport_;
};

using MakeTransport = std::unique_ptr<AnyTransport> (*)();

template <Transport T>
std::unique_ptr<AnyTransport> make_transport() {
  return std::make_unique<ErasedTransport<T>>();
}

/// Fills `child` with what `make` joins, on the parent's device.
template <Transport T, class Make>
MaybeError make_child(CoreSlot& child, Core& parent, const Make& make) {
  [[maybe_unused]] const auto on_parents_device = DevicesOf<T>::borrow(parent.device.get());
  Result<CoreSlot> joined = make(&make_transport<T>);
  if (!joined) return joined.error();
  child = std::move(*joined);
  if (child) child->unseen->relate_to(*parent.unseen);
  return {};
}

inline void use_sockets(AnyBootstrap& erased) {
  erased.sockets.listen = [](Membership& membership) {
    const MaybeError error = membership.listen(SocketKind::local);
    return error ? error : membership.listen(SocketKind::network);
  };
  erased.sockets.make_control_channel =
      [](Membership& membership) -> std::unique_ptr<ControlChannel> {
    return std::make_unique<SocketControlChannel>(membership.control, membership.connector(),
                                                  membership.peer_infos,
                                                  timeout_of(membership.config));
  };
}

/// It refers to `bootstrap`.
template <Bootstrap B>
AnyBootstrap erase_bootstrap(B& bootstrap) {
  AnyBootstrap erased{.rank = bootstrap.rank(), .size = bootstrap.size()};
  erased.exchange = [&bootstrap](ByteView offer, const Config& config) {
    return bootstrap.exchange(offer, config);
  };
  if constexpr (requires(const Error& cause) { bootstrap.withdraw(cause, Config{}); }) {
    erased.withdraw = [&bootstrap](const Error& cause, const Config& config) {
      bootstrap.withdraw(cause, config);
    };
  }
  if constexpr (std::same_as<std::remove_const_t<B>, SocketBootstrap>) {
    erased.token = BootstrapAccess::token(bootstrap);
    erased.root = BootstrapAccess::root(bootstrap);
  }
  if constexpr (!requires { requires B::in_process; }) use_sockets(erased);
  return erased;
}

template <Transport T, Bootstrap B>
Result<CoreSlot> join(B& bootstrap, const Config& config, Plan plan = {}) {
  return Joining::run(erase_bootstrap(bootstrap), config, make_transport<T>(), std::move(plan));
}

}  // namespace ccl::inline v1::detail
