#pragma once

#include <initializer_list>
#include <memory>
#include <string>
#include <vector>

#include "../detail/api/any_transport.hpp"
#include "../transport_context.hpp"

namespace ccl::inline v1 {
namespace detail {

/// The part of a `Stack` that does not depend on the types of its members.
class AnyStack {
 public:
  explicit AnyStack(std::initializer_list<std::unique_ptr<AnyTransport> (*)()> members);

  Result<Bytes> open(TransportContext& context);
  Reach reach(TransportContext& context, int peer, ByteView address);
  void after_reach(TransportContext& context) {
    for (const auto& member : members_) member->after_reach(context);
  }
  Result<std::unique_ptr<Link>> connect(TransportContext& context, const LinkSpec& spec,
                                        ByteView address);
  /// Returns the NICs of the first member that has any.
  std::vector<std::string> nics(TransportContext& context);
  /// Registers the memory with each member that has reached a peer.
  Result<std::shared_ptr<void>> register_memory(TransportContext& context, const Memory& memory);

 private:
  void select_network(const std::string& name);

  /// A nested stack is replaced by its own members.
  std::vector<std::unique_ptr<AnyTransport>> members_;
  /// Has a bit for each member that has reached a peer.
  std::uint64_t in_use_ = 0;
  /// Whether CCL_NET has removed the members for other networks.
  bool obeys_net_ = false;
};

std::string stack_name(std::initializer_list<std::string> members);

}  // namespace detail

/// A `Transport` that gives each pair of ranks the first member that reaches both. Stacks nest.
template <Transport... Members>
class Stack : public detail::AnyStack {
  static_assert(sizeof...(Members) > 0, "ccl: a Stack needs a transport");

 public:
  Stack() : AnyStack{&detail::make_transport<Members>...} {}

  static std::string name() { return detail::stack_name({Members::name()...}); }

  static bool reaches_all(const TransportContext& context) {
    return (detail::reaches_all<Members>(context) || ...);
  }

  /// These two are not part of the interface.
  static constexpr bool has_network(detail::NetworkKind kind) {
    return (detail::has_network<Members>(kind) || ...);
  }
  static const detail::DeviceBackend* device_backend()
    requires(detail::HasDeviceTransport<Members> || ...)
  {
    const detail::DeviceBackend* found = nullptr;
    (void)((found = detail::device_backend_of<Members>()) || ...);
    return found;
  }
};

template <Transport... Members>
inline constexpr bool detail::is_stack<Stack<Members...>> = true;

}  // namespace ccl::inline v1

#if defined(CCL_INCLUDE_IMPL)
#include "../impl/stack.hpp"
#endif
