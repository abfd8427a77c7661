#pragma once

#include "control_plane.hpp"

namespace ccl::inline v1::detail {

/// Passes a short message from neighbour to neighbour, to a rank that this one cannot dial. It may
/// arrive several times, or not at all. Only the control thread uses a relay.
class Relay {
 public:
  [[gnu::cold]] Relay(ControlPlane& control, ControlPlane::Handler on_message)
      : control_{control}, on_message_{std::move(on_message)} {
    control.set_handler(MessageKind::relay, [this](int, Decoder& in) noexcept { receive(in); });
  }

  /// With `by_all_ways`, every neighbour gets a copy, in case a rank on the shortest way is
  /// stopped.
  [[gnu::cold]] void send(int target, ByteView body, bool by_all_ways) noexcept {
    const Bytes message = wrap(control_.rank(), target, body);
    if (!by_all_ways || control_.is_connected(target))
      return forward(control_.rank(), target, message);
    for (const int neighbour : neighbours(control_.rank(), control_.size())) {
      if (control_.is_connected(neighbour)) control_.send(neighbour, MessageKind::relay, message);
    }
  }

 private:
  static Bytes wrap(int origin, int target, ByteView body) {
    return Encoder{}.value(origin).value(target).raw(body).take();
  }

  /// Counts the hops of a way that goes only ahead or only back.
  [[nodiscard]] int hops(int from, int to) const {
    const int size = control_.size();
    const auto ahead = static_cast<unsigned>((to - from + size) % size);
    return std::min(std::popcount(ahead), std::popcount(static_cast<unsigned>(size) - ahead));
  }

  [[gnu::cold]] void receive(Decoder& in) noexcept {
    const int origin = in.value<int>();
    const int target = in.value<int>();
    if (!control_.is_rank(origin) || !control_.is_rank(target)) return in.reject();
    if (target == control_.rank()) return on_message_(origin, in);
    forward(origin, target, wrap(origin, target, in.rest()));
  }

  /// Each hop gets nearer to the target, so no message goes round for ever.
  [[gnu::cold]] void forward(int origin, int target, const Bytes& message) noexcept {
    for (const int neighbour : neighbours(control_.rank(), control_.size())) {
      if (hops(neighbour, target) < hops(control_.rank(), target) && neighbour != origin &&
          control_.is_connected(neighbour)) {
        return control_.send(neighbour, MessageKind::relay, message);
      }
    }
  }

  ControlPlane& control_;
  ControlPlane::Handler on_message_;
};

}  // namespace ccl::inline v1::detail
