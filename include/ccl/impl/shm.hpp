#pragma once

#include "../detail/transport/shm/shm_link.hpp"
#include "../transport/shm.hpp"

namespace ccl::inline v1 {

CCL_IMPL Result<Bytes> Shm::open(TransportContext& context) {
  // A rank whose `ulimit -f` is below the largest link leaves its peers to the next transport.
  constexpr std::size_t largest_link = std::size_t{6} << 20U;
  if (context.config().shm_disable.value_or(false)) {
    obstacle_ = "CCL_SHM_DISABLE is set";
  } else if (const auto probe = detail::create_shared_memory(largest_link); !probe) {
    obstacle_ = probe.error().what();
  } else if (MaybeError error = context.listen(SocketKind::local)) {
    return *error;
  }
  user_ = ::geteuid();
  return detail::Encoder{}.value(user_).string(obstacle_).take();
}

CCL_IMPL Reach Shm::reach(TransportContext& context, int peer, ByteView address) const {
  detail::Decoder other{address};
  const auto user = other.value<uid_t>();
  const std::string obstacle = other.string();
  if (context.peer(peer).host != context.self().host) return Reach::no("another host");
  if (!obstacle_.empty()) return Reach::no(obstacle_);
  if (!obstacle.empty()) return Reach::no(detail::text("{} on rank {}", obstacle, peer));
  if (user != user_) return Reach::no("another user");
  if (context.peer(peer).network != context.self().network)
    return Reach::no("another network namespace, into which memory cannot be passed");
  return {true, name(), "same host", true};
}

CCL_IMPL Result<std::unique_ptr<Link>> Shm::connect(TransportContext& context, const LinkSpec& spec,
                                                    ByteView /*address*/) {
  return std::unique_ptr<Link>{new detail::ShmLink{context, spec}};
}

}  // namespace ccl::inline v1
