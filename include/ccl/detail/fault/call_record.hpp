#pragma once

#include <chrono>
#include <cstdint>
#include <string>

#include "../algorithms/describe.hpp"
#include "../bootstrap/rank_errors.hpp"
#include "../socket/archive.hpp"
#include "../util/deadline.hpp"

namespace ccl::inline v1::detail {

enum class Activity : std::uint8_t { joining, host, device };

/// Describes one call of a rank, for error messages and for other ranks.
struct CallRecord {
  Activity activity = Activity::joining;
  Signature call{};
  /// Whether `call.sequence` can be compared with other ranks' sequence numbers.
  bool numbered = false;
  /// The peer and the direction of a send or a receive.
  int peer = -1;
  bool sends = false;
  /// The file and line, or empty if they are unknown.
  std::string place{};

  [[nodiscard]] bool is_transfer() const { return call.collective == Collective::transfer; }

  [[nodiscard]] bool same_sequence(const CallRecord& other) const {
    return numbered && other.numbered && activity == other.activity &&
           call.sequence == other.call.sequence;
  }

  /// Returns a text such as "call 3, all_reduce(1024 x float32, sum) at train.cpp:40".
  [[nodiscard, gnu::cold]] std::string to_string() const {
    if (activity == Activity::joining) return "the communicator's constructor";
    std::string out = activity == Activity::device ? "device " : "";
    if (numbered) out += text("call {}, ", call.sequence);
    out += describe(call);
    if (is_transfer()) out += text(" {} rank {}", sends ? "to" : "from", peer);
    if (!place.empty()) (out += " at ") += place;
    return out;
  }

  [[gnu::cold]] void serialize(Archive& archive) {
    archive(activity, call, numbered, peer, sends, place);
    archive.require(activity <= Activity::device);
  }
};

[[gnu::cold]] inline std::string place_of(const char* file, std::uint32_t line) {
  return line == 0 ? std::string{} : text("{}:{}", file, line);
}

/// A call that has made no progress for a while, and the rank that it waits for.
struct Wait {
  CallRecord in;
  int awaited = 0;
  Clock::time_point since{};
  /// A kernel's wait is known to have lasted only until the kernel last reported it.
  Clock::time_point confirmed = Clock::time_point::max();

  /// Hosts have different clocks, so the start of the wait travels as a duration.
  [[gnu::cold]] void serialize(Archive& archive) {
    Clock::duration waited = Clock::now() - since;
    archive(in, awaited, waited);
    const bool valid = waited.count() >= 0 && waited <= std::chrono::years{100};
    archive.require(valid);
    if (archive.is_reading() && valid) since = Clock::now() - waited;
  }
};

[[gnu::cold]] inline Error departure_error(int rank, const CallRecord& call, int peer) {
  return rank_error(
      Errc::peer_lost, peer,
      "rank {} destroyed its communicator or exited without making {}, in which rank {} waits",
      peer, call.to_string(), rank);
}

}  // namespace ccl::inline v1::detail
