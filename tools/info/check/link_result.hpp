#pragma once

#include "link_meter.hpp"

namespace info {

/// What one end of a link has seen.
struct LinkEnd {
  int host = 0;
  std::string transport{};
  /// Why that transport was chosen.
  std::string reason{};
  std::string interface{};
  /// It is 0 unless the link uses a network interface.
  int mtu = 0;
  /// Whether this end could open a TCP connection to the other.
  bool can_dial = true;
  bool connected = false;
  ccl::MaybeError error{};
  /// These are for what this end sent.
  Timings message{};
  Timings byte{};

  void serialize(Archive& archive) {
    archive(host, transport, reason, interface, mtu, can_dial, connected, error, message, byte);
  }
};

/// The link between two hosts on one rail. The first end is that of the lower host.
struct LinkResult {
  int rail = 0;
  std::array<LinkEnd, 2> ends{};
  /// How often the link has been tested.
  int attempts = 1;

  void serialize(Archive& archive) { archive(rail, ends[0], ends[1]); }

  [[nodiscard]] bool failed() const { return ends[0].error || ends[1].error; }
  [[nodiscard]] bool connected() const { return ends[0].connected && ends[1].connected; }
  [[nodiscard]] bool touches(int host) const {
    return ends[0].host == host || ends[1].host == host;
  }
  [[nodiscard]] const LinkEnd& end_at(int host) const { return ends[ends[0].host == host ? 0 : 1]; }

  /// Requires `failed`. An end's own fault says more than what its peer made of it.
  [[nodiscard]] const ccl::Error& error() const {
    const bool second = !ends[0].error || (ends[1].error && is_local(*ends[1].error));
    return *ends[second ? 1 : 0].error;
  }

  /// Returns whether the error comes from a host and not from the network.
  static bool is_local(const ccl::Error& error) {
    return error.code() != ccl::Errc::timeout && error.code() != ccl::Errc::peer_lost;
  }

  [[nodiscard]] Timings message() const {
    Timings both = ends[0].message;
    both.add(ends[1].message);
    return both;
  }

  /// Returns the timings of the slower direction.
  [[nodiscard]] const Timings& byte() const {
    return ends[ends[0].byte.best < ends[1].byte.best ? 1 : 0].byte;
  }

  /// Takes in a further test of the same link. One success outweighs any failure.
  void add(LinkResult again) {
    again.attempts = ++attempts;
    if (again.failed() && !failed()) return;
    for (std::size_t end = 0; end < ends.size(); ++end) {
      again.ends[end].message.add(ends[end].message);
      again.ends[end].byte.add(ends[end].byte);
      again.ends[end].can_dial = again.ends[end].can_dial || ends[end].can_dial;
    }
    *this = std::move(again);
  }
};

/// A list of links that may be longer than an Archive allows.
struct LinkResults {
  std::vector<LinkResult> links{};

  void serialize(Archive& archive) { serialize_long_list(archive, links); }
};

}  // namespace info
