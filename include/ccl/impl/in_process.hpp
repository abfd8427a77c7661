#pragma once

#include "../detail/transport/shm/thread_link.hpp"
#include "../transport/in_process.hpp"

namespace ccl::inline v1 {

CCL_IMPL bool InProcess::reaches_all(const TransportContext& context) {
  return context.all_in_process() && !context.config().hostid;
}

CCL_IMPL Reach InProcess::reach(TransportContext& context, int peer, ByteView /*address*/) {
  if (context.peer(peer).host != context.self().host) return Reach::no("another host");
  if (context.peer(peer).process != context.self().process) return Reach::no("another process");
  return {true, name(), "same process", true};
}

CCL_IMPL Result<std::unique_ptr<Link>> InProcess::connect(TransportContext& context,
                                                          const LinkSpec& spec,
                                                          ByteView /*address*/) {
  return detail::ThreadLink::connect(context, spec);
}

}  // namespace ccl::inline v1
