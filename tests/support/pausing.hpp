#pragma once

#include <ccl/ccl.hpp>
#include <functional>
#include <memory>
#include <utility>

#include "forwarding_link.hpp"

// Transports between threads, with which a test holds a rank up at an exact point.
namespace ccl::testing {

/// Lets a thread pause while it joins: before the exchange in `open`, and after it in `reach`.
struct Pausing : ccl::InProcess {
  static inline thread_local std::function<void()> on_open;
  static inline thread_local std::function<void()> on_reach;

  static ccl::Result<ccl::Bytes> open(ccl::TransportContext& /*context*/) {
    if (on_open) on_open();
    return ccl::Bytes{};
  }
  static ccl::Reach reach(ccl::TransportContext& context, int peer, ccl::ByteView address) {
    if (on_reach) std::exchange(on_reach, {})();
    return InProcess::reach(context, peer, address);
  }
};

/// Lets a thread stop in the middle of a collective.
struct Interrupted : ccl::InProcess {
  static inline thread_local std::function<void(int peer)> on_post;

  struct Link final : ForwardingLink {
    Link(std::unique_ptr<ccl::Link> link, int to) : ForwardingLink{std::move(link)}, peer{to} {}
    bool post(const ccl::Envelope& envelope, const std::byte* payload) override {
      if (on_post) on_post(peer);
      return ForwardingLink::post(envelope, payload);
    }
    int peer;
  };

  static ccl::Result<std::unique_ptr<ccl::Link>> connect(ccl::TransportContext& context,
                                                         const ccl::LinkSpec& spec,
                                                         ccl::ByteView address) {
    auto link = InProcess::connect(context, spec, address);
    if (!link) return link;
    return std::unique_ptr<ccl::Link>{new Link{std::move(*link), spec.peer}};
  }
};

}  // namespace ccl::testing
