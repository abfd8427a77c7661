#pragma once

#include <memory>
#include <string>

#include "../transport_context.hpp"

namespace ccl::inline v1 {

/// A `Transport` between any two ranks, over IPv4 or IPv6. Traffic is not encrypted.
class Tcp {
 public:
  static std::string name() { return "Tcp"; }
  static Result<Bytes> open(TransportContext& context);
  static Reach reach(TransportContext& context, int peer, ByteView address);
  /// Returns the interface that peers try first. The kernel's routing table decides from there.
  static std::vector<std::string> nics(TransportContext& context);
  static Result<std::unique_ptr<Link>> connect(TransportContext& context, const LinkSpec& spec,
                                               ByteView address);
};

}  // namespace ccl::inline v1

#if defined(CCL_INCLUDE_IMPL)
#include "../impl/tcp.hpp"
#endif
