#pragma once

#include <memory>
#include <string>

#include "../detail/api/any_transport.hpp"
#include "../transport_context.hpp"

namespace ccl::inline v1 {

/// A `Transport` between any two ranks, over IPv4 or IPv6. Large messages are striped over the
/// fastest interfaces that lead to the peer. Traffic is not encrypted.
class Tcp {
 public:
  static std::string name() { return "Tcp"; }
  /// Not part of the interface.
  static constexpr detail::NetworkKind network_kind = detail::NetworkKind::socket;
  static Result<Bytes> open(TransportContext& context);
  /// Once there is a link to the peer, the reason names the interfaces that it sends over.
  static Reach reach(TransportContext& context, int peer, ByteView address);
  /// Returns the host's interface if it has only one. Among several, each link chooses for itself.
  static std::vector<std::string> nics(TransportContext& context);
  static Result<std::unique_ptr<Link>> connect(TransportContext& context, const LinkSpec& spec,
                                               ByteView address);
};

}  // namespace ccl::inline v1

#if defined(CCL_INCLUDE_IMPL)
#include "../impl/tcp.hpp"
#endif
