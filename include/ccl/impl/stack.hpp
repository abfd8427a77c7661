#pragma once

#include "../detail/membership/membership.hpp"
#include "../transport/stack.hpp"

// A stack's address is the list of its members' addresses. Members behind one that reaches all
// ranks are never opened or asked.
namespace ccl::inline v1::detail {

inline bool is_network(const AnyTransport& member) {
  return member.has_network(NetworkKind::socket) || member.has_network(NetworkKind::rdma) ||
         member.has_network(NetworkKind::plugin);
}

CCL_IMPL std::string stack_name(std::initializer_list<std::string> members) {
  std::string name;
  for (const std::string& member : members)
    name += text("{}{}", name.empty() ? "Stack<" : ", ", member);
  return name + '>';
}

CCL_IMPL AnyStack::AnyStack(std::initializer_list<std::unique_ptr<AnyTransport> (*)()> members) {
  for (const auto make : members) {
    std::unique_ptr<AnyTransport> member = make();
    if (AnyStack* const nested = member->as_stack()) {
      for (auto& inner : nested->members_) members_.push_back(std::move(inner));
    } else {
      members_.push_back(std::move(member));
    }
  }
}

/// A program that was built without the named network keeps those that it has, since a setting for
/// a whole cluster reaches every program.
[[gnu::cold]] CCL_IMPL void AnyStack::select_network(const std::string& name) {
  NetworkKind kind = name == "IB" ? NetworkKind::rdma : NetworkKind::plugin;
  if (name == "Socket") kind = NetworkKind::socket;
  for (const auto& member : members_) obeys_net_ = obeys_net_ || member->has_network(kind);
  if (!obeys_net_) return;
  std::size_t kept = 0;
  for (auto& member : members_) {
    if (member->has_network(kind) || !is_network(*member)) member.swap(members_[kept++]);
  }
  while (members_.size() > kept) members_.pop_back();
}

CCL_IMPL Result<Bytes> AnyStack::open(TransportContext& context) {
  if (context.config().net) select_network(*context.config().net);
  Encoder addresses;
  for (const auto& member : members_) {
    const Result<Bytes> address = member->open(context);
    if (!address) return address.error();
    addresses.bytes(*address);
    if (member->reaches_all(context)) break;
  }
  return addresses.take();
}

CCL_IMPL Reach AnyStack::reach(TransportContext& context, int peer, ByteView address) {
  Decoder addresses{address};
  const std::optional<std::string>& net = context.config().net;
  std::string refusals;
  std::uint64_t bit = 1;
  for (const auto& member : members_) {
    Reach verdict = member->reach(context, peer, addresses.bytes());
    if (verdict.reached) {
      in_use_ |= bit;
      if (net && is_network(*member)) {
        if (obeys_net_) {
          verdict.reason += text(", as CCL_NET is {}", *net);
        } else {
          context.membership().log.warn_once(text(
              "CCL_NET is {}, but the program's stack has no transport for that, so it uses {}",
              *net, member->name()));
        }
      }
      if (!refusals.empty()) verdict.reason += text("; {}", refusals);
      return verdict;
    }
    refusals += text("{}not {}: {}", refusals.empty() ? "" : "; ", member->name(), verdict.reason);
    bit <<= 1U;
  }
  if (obeys_net_) refusals += text("; CCL_NET is {}, which rules out other networks", *net);
  return Reach::no(refusals);
}

CCL_IMPL Result<std::unique_ptr<Link>> AnyStack::connect(TransportContext& context,
                                                         const LinkSpec& spec, ByteView address) {
  Decoder addresses{address};
  for (const auto& member : members_) {
    const ByteView own = addresses.bytes();
    if (member->reach(context, spec.peer, own).reached) return member->connect(context, spec, own);
  }
  return invalid_argument("no transport reaches rank {}", spec.peer);
}

CCL_IMPL std::vector<std::string> AnyStack::nics(TransportContext& context) {
  for (const auto& member : members_) {
    std::vector<std::string> names = member->nics(context);
    if (!names.empty() || member->reaches_all(context)) return names;
  }
  return {};
}

CCL_IMPL Result<std::shared_ptr<void>> AnyStack::register_memory(TransportContext& context,
                                                                 const Memory& memory) {
  std::shared_ptr<void> held;
  std::uint64_t rest = in_use_;
  for (auto member = members_.begin(); rest != 0; ++member, rest >>= 1U) {
    if ((rest & 1U) == 0) continue;
    Result<std::shared_ptr<void>> hold = (*member)->register_memory(context, memory);
    if (!hold) return hold;
    if (*hold == nullptr) continue;
    // The deleter keeps both registrations.
    held = held ? std::shared_ptr<void>{hold->get(), [held, hold = *hold](void*) {}} : *hold;
  }
  return held;
}

}  // namespace ccl::inline v1::detail
