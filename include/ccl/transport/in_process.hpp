#pragma once

#include <memory>
#include <string>

#include "../transport_context.hpp"

namespace ccl::inline v1 {

/// A `Transport` between ranks that are threads of one process.
class InProcess {
 public:
  static std::string name() { return "InProcess"; }
  /// Lets a stack leave its later members, and their sockets, unopened.
  static bool reaches_all(const TransportContext& context);
  static Result<Bytes> open(TransportContext& /*context*/) { return Bytes{}; }
  static Reach reach(TransportContext& context, int peer, ByteView address);
  static Result<std::unique_ptr<Link>> connect(TransportContext& context, const LinkSpec& spec,
                                               ByteView address);
};

}  // namespace ccl::inline v1

#if defined(CCL_INCLUDE_IMPL)
#include "../impl/in_process.hpp"
#endif
