#pragma once

#include "../detail/util/codec.hpp"
#include "../detail/util/text.hpp"
#include "../transport/stack.hpp"

// A stack's address is the list of its members' addresses. Members behind one that reaches all
// ranks are never opened or asked.
namespace ccl::inline v1::detail {

inline constexpr const char* stack_prefix = "Stack<";

CCL_IMPL std::string stack_name(std::initializer_list<std::string> members) {
  std::string name;
  for (const std::string& member : members)
    name += text("{}{}", name.empty() ? stack_prefix : ", ", member);
  return name + '>';
}

CCL_IMPL AnyStack::AnyStack(std::initializer_list<std::unique_ptr<AnyTransport> (*)()> members)
    : members_(members.size()) {
  for (std::size_t i = 0; i < members.size(); ++i) members_[i] = members.begin()[i]();
}

CCL_IMPL Result<Bytes> AnyStack::open(TransportContext& context) {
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
  std::string refusals;
  for (const auto& member : members_) {
    Reach verdict = member->reach(context, peer, addresses.bytes());
    if (verdict.reached) {
      if (!refusals.empty()) verdict.reason += text("; {}", refusals);
      return verdict;
    }
    if (!refusals.empty()) refusals += "; ";
    // A nested stack has named its own members.
    const std::string name = member->name();
    refusals +=
        name.starts_with(stack_prefix) ? verdict.reason : text("not {}: {}", name, verdict.reason);
  }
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
  for (const auto& member : members_) {
    Result<std::shared_ptr<void>> hold = member->register_memory(context, memory);
    if (!hold || *hold != nullptr || member->reaches_all(context)) return hold;
  }
  return std::shared_ptr<void>{};
}

}  // namespace ccl::inline v1::detail
