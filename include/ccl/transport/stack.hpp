#pragma once

#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "../detail/util/codec.hpp"
#include "../transport_context.hpp"

namespace ccl::inline v1 {

template <Transport... Members>
class Stack;
class Verbs;

namespace detail {

template <class T>
inline constexpr bool is_stack = false;
template <class... Members>
inline constexpr bool is_stack<Stack<Members...>> = true;

template <class T, class Member>
inline constexpr bool includes = std::is_same_v<T, Member>;
template <class... Members, class Member>
inline constexpr bool includes<Stack<Members...>, Member> = (includes<Members, Member> || ...);

/// The first member of `T` that joins device memory, or void. cuda_p2p.hpp names the one that does.
template <class T>
struct DeviceTransportOf : std::type_identity<void> {};
template <class First, class... Rest>
struct DeviceTransportOf<Stack<First, Rest...>> {
  using type = typename std::conditional_t<std::is_void_v<typename DeviceTransportOf<First>::type>,
                                           DeviceTransportOf<Stack<Rest...>>,
                                           DeviceTransportOf<First>>::type;
};
template <>
struct DeviceTransportOf<Stack<>> : std::type_identity<void> {};

template <class T>
concept HasDeviceTransport = !std::is_void_v<typename DeviceTransportOf<T>::type>;

template <class T>
std::vector<std::string> nics_of([[maybe_unused]] T& transport,
                                 [[maybe_unused]] TransportContext& context) {
  if constexpr (requires { transport.nics(context); }) {
    return transport.nics(context);
  } else {
    return {};
  }
}

/// Null for a transport that registers nothing.
template <class T>
Result<std::shared_ptr<void>> register_with([[maybe_unused]] T& transport,
                                            [[maybe_unused]] TransportContext& context,
                                            [[maybe_unused]] const Memory& memory) {
  if constexpr (requires { transport.register_memory(context, memory); }) {
    return transport.register_memory(context, memory);
  } else {
    return std::shared_ptr<void>{};
  }
}

}  // namespace detail

/// Gives each pair of ranks the first member that reaches both. Stacks nest.
template <Transport... Members>
class Stack {
  static_assert(sizeof...(Members) > 0, "ccl: a Stack needs a transport");

 public:
  static std::string name() {
    std::string names;
    ((names += (names.empty() ? "" : ", ") + std::string{Members::name()}), ...);
    return "Stack<" + names + ">";
  }

  static bool reaches_all(const TransportContext& context) {
    return (member_reaches_all<Members>(context) || ...);
  }

  Result<Bytes> open(TransportContext& context) {
    detail::Encoder addresses;
    MaybeError error;
    until([&]<class Member>(Member& member) {
      const Result<Bytes> address = member.open(context);
      if (!address) error = address.error();
      if (address) addresses.bytes(*address);
      return error || member_reaches_all<Member>(context);
    });
    if (error) return *error;
    return addresses.take();
  }

  Reach reach(TransportContext& context, int peer, ByteView address) {
    Reach verdict;
    std::string refusals;
    until_reached(context, peer, address, [&]<class Member>(Member&, Reach reach, ByteView) {
      verdict = std::move(reach);
      if (verdict.reached) return;
      refusals += refusals.empty() ? "" : "; ";
      if (!detail::is_stack<Member>) refusals += detail::text("not {}: ", Member::name());
      refusals += verdict.reason;
    });
    if (!verdict.reached) return Reach::no(refusals);
    if (!refusals.empty()) verdict.reason += "; " + refusals;
    return verdict;
  }

  /// Those of the first member that has any.
  std::vector<std::string> nics(TransportContext& context) {
    std::vector<std::string> names;
    until([&]<class Member>(Member& member) {
      names = detail::nics_of(member, context);
      return !names.empty() || member_reaches_all<Member>(context);
    });
    return names;
  }

  /// With the first member that registers anything.
  Result<std::shared_ptr<void>> register_memory(TransportContext& context, const Memory& memory) {
    std::optional<Result<std::shared_ptr<void>>> hold;
    until([&]<class Member>(Member& member) {
      const auto& held = hold.emplace(detail::register_with(member, context, memory));
      return !held || *held != nullptr || member_reaches_all<Member>(context);
    });
    return std::move(*hold);
  }

  Result<std::unique_ptr<Link>> connect(TransportContext& context, const LinkSpec& spec,
                                        ByteView address) {
    std::optional<Result<std::unique_ptr<Link>>> link;
    until_reached(context, spec.peer, address, [&](auto& member, const Reach& reach, ByteView own) {
      if (reach.reached) (void)link.emplace(member.connect(context, spec, own));
    });
    if (!link) return detail::invalid_argument("no transport reaches rank {}", spec.peer);
    return std::move(*link);
  }

 private:
  template <class Member>
  static bool member_reaches_all([[maybe_unused]] const TransportContext& context) {
    if constexpr (requires { Member::reaches_all(context); }) {
      return Member::reaches_all(context);
    } else {
      return false;
    }
  }

  template <class Visit>
  bool until(const Visit& visit) {
    return std::apply([&](Members&... members) { return (visit(members) || ...); }, members_);
  }

  template <class Visit>
  void until_reached(TransportContext& context, int peer, ByteView addresses, const Visit& visit) {
    detail::Decoder in{addresses};
    until([&](auto& member) {
      const ByteView address = in.bytes();
      const Reach reach = member.reach(context, peer, address);
      visit(member, reach, address);
      return reach.reached;
    });
  }

  std::tuple<Members...> members_;
};

}  // namespace ccl::inline v1
