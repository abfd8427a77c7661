#pragma once

#include "../../transport.hpp"
#include "../util/has_status.hpp"

namespace ccl::inline v1 {
class InProcess;
}  // namespace ccl::inline v1

namespace ccl::inline v1::detail {

/// The device runtime's entry points. A transport that carries device memory returns them from
/// `device_backend()`, which is how only programs with such a stack come to link that runtime.
struct DeviceBackend;

template <class T>
concept HasDeviceTransport = requires { T::device_backend(); };

template <class T>
bool reaches_all([[maybe_unused]] const TransportContext& context) {
  if constexpr (requires { T::reaches_all(context); }) return T::reaches_all(context);
  return false;
}

/// The networks among which CCL_NET chooses. A transport gives its own as `network_kind`.
enum class NetworkKind : std::uint8_t { none, socket, rdma, plugin };

class AnyStack;

/// Holds for `Stack` itself, and not for a class that derives from it and may change what it does.
template <class T>
inline constexpr bool is_stack = false;

/// A `Transport` with its type erased and its optional members filled in.
class AnyTransport {
 public:
  AnyTransport() = default;
  AnyTransport(const AnyTransport&) = delete;
  AnyTransport& operator=(const AnyTransport&) = delete;
  virtual ~AnyTransport() = default;

  [[nodiscard]] virtual std::string name() const = 0;
  [[nodiscard]] virtual bool reaches_all(const TransportContext& context) const = 0;
  /// Returns whether this transport, or a member of this stack, is of that kind.
  [[nodiscard]] virtual bool has_network(NetworkKind kind) const = 0;
  /// Returns null unless the transport is a stack.
  virtual AnyStack* as_stack() = 0;
  virtual Result<Bytes> open(TransportContext& context) = 0;
  virtual Reach reach(TransportContext& context, int peer, ByteView address) = 0;
  /// Is called when `reach` has been asked once about each peer.
  virtual void after_reach(TransportContext& context) = 0;
  virtual Result<std::unique_ptr<Link>> connect(TransportContext& context, const LinkSpec& spec,
                                                ByteView address) = 0;
  /// Returns null if the transport registers nothing.
  virtual Result<std::shared_ptr<void>> register_memory(TransportContext& context,
                                                        const Memory& memory) = 0;
  virtual std::vector<std::string> nics(TransportContext& context) = 0;
};

template <class T>
const DeviceBackend* device_backend_of() {
  if constexpr (HasDeviceTransport<T>) return T::device_backend();
  return nullptr;
}

template <class T>
constexpr bool has_network([[maybe_unused]] NetworkKind kind) {
  if constexpr (requires { T::has_network(kind); }) return T::has_network(kind);
  if constexpr (requires { T::network_kind; }) return T::network_kind == kind;
  return false;
}

template <Transport T>
class ErasedTransport final : public AnyTransport {
 public:
  [[nodiscard]] std::string name() const override { return T::name(); }
  [[nodiscard]] bool reaches_all(const TransportContext& context) const override {
    return detail::reaches_all<T>(context);
  }
  [[nodiscard]] bool has_network(NetworkKind kind) const override {
    return detail::has_network<T>(kind);
  }
  AnyStack* as_stack() override {
    if constexpr (is_stack<T>) return &transport_;
    return nullptr;
  }
  Result<Bytes> open(TransportContext& context) override { return transport_.open(context); }
  Reach reach(TransportContext& context, int peer, ByteView address) override {
    return transport_.reach(context, peer, address);
  }
  void after_reach([[maybe_unused]] TransportContext& context) override {
    if constexpr (requires { transport_.after_reach(context); }) transport_.after_reach(context);
  }
  Result<std::unique_ptr<Link>> connect(TransportContext& context, const LinkSpec& spec,
                                        ByteView address) override {
    return transport_.connect(context, spec, address);
  }
  Result<std::shared_ptr<void>> register_memory([[maybe_unused]] TransportContext& context,
                                                [[maybe_unused]] const Memory& memory) override {
    if constexpr (requires { transport_.register_memory(context, memory); })
      return transport_.register_memory(context, memory);
    return std::shared_ptr<void>{};
  }
  std::vector<std::string> nics([[maybe_unused]] TransportContext& context) override {
    if constexpr (requires { transport_.nics(context); }) return transport_.nics(context);
    return {};
  }

 private:
  T transport_;
};

template <Transport T>
std::unique_ptr<AnyTransport> make_transport() {
  return std::unique_ptr<AnyTransport>{new ErasedTransport<T>{}};
}

struct Membership;
void start_status_service(Membership& membership);

/// The stack that the user chose at compile time, as a value.
struct TransportFactory {
  std::unique_ptr<AnyTransport> (*make)() = nullptr;
  /// Null if the stack does not carry device memory.
  const DeviceBackend* device_backend = nullptr;
  /// Null for `InProcess` alone, whose programs contain no socket code.
  void (*start_status)(Membership&) = nullptr;
};

template <Transport T>
TransportFactory transport_factory() {
  TransportFactory factory{&make_transport<T>, device_backend_of<T>()};
  if constexpr (has_status && !std::same_as<T, InProcess>)
    factory.start_status = &start_status_service;
  return factory;
}

}  // namespace ccl::inline v1::detail
