#pragma once

#include <memory>
#include <string>

#include "../detail/transport/shm/thread_link.hpp"
#include "../transport_context.hpp"

namespace ccl::inline v1 {

/// Joins ranks that are threads of one process.
class InProcess {
 public:
  static std::string name() { return "InProcess"; }

  static Result<Bytes> open(TransportContext& /*context*/) { return Bytes{}; }

  /// Lets a stack leave its later members, and their sockets, unopened.
  static bool reaches_all(const TransportContext& context) {
    return context.all_in_process() && !context.config().hostid;
  }

  static Reach reach(TransportContext& context, int peer, ByteView /*address*/) {
    if (context.peer(peer).host != context.self().host) return Reach::no("another host");
    if (context.peer(peer).process != context.self().process) return Reach::no("another process");
    return {true, name(), "same process", true};
  }

  static Result<std::unique_ptr<Link>> connect(TransportContext& context, const LinkSpec& spec,
                                               ByteView /*address*/) {
    return detail::ThreadLink::connect(context, spec);
  }
};

}  // namespace ccl::inline v1
