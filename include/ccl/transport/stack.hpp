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
  Result<std::unique_ptr<Link>> connect(TransportContext& context, const LinkSpec& spec,
                                        ByteView address);
  /// Returns the NICs of the first member that has any.
  std::vector<std::string> nics(TransportContext& context);
  /// Registers the memory with the first member that registers anything.
  Result<std::shared_ptr<void>> register_memory(TransportContext& context, const Memory& memory);

 private:
  std::vector<std::unique_ptr<AnyTransport>> members_;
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

  /// Not part of the interface.
  static const detail::DeviceBackend* device_backend()
    requires(detail::HasDeviceTransport<Members> || ...)
  {
    const detail::DeviceBackend* found = nullptr;
    (void)((found = detail::device_backend_of<Members>()) || ...);
    return found;
  }
};

}  // namespace ccl::inline v1

#if defined(CCL_INCLUDE_IMPL)
#include "../impl/stack.hpp"
#endif
