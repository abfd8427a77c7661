#pragma once

#include "../algorithms/describe.hpp"
#include "../bootstrap/rank_errors.hpp"
#include "../os/archive.hpp"
#include "../util/deadline.hpp"

// What a rank tells other ranks about its calls and its waits, across all its communicators.

namespace ccl::inline v1::detail {

enum class Activity : std::uint8_t { joining, host, device };

/// Describes one call of a rank, for error messages and for other ranks.
struct CallRecord {
  Activity activity = Activity::joining;
  Signature call{};
  /// Whether `call.sequence` can be compared with other ranks' sequence numbers.
  bool numbered = false;
  /// The peer and the direction of a send or a receive. A negative peer stands for any source.
  int peer = -1;
  bool sends = false;
  /// The file and line, or empty if they are unknown.
  std::string place{};
  /// A message with another tag that has come while a receive waits, if the source is not negative.
  int unexpected_source = -1;
  int unexpected_tag = 0;

  [[nodiscard]] bool is_transfer() const { return call.collective == Collective::transfer; }

  [[nodiscard]] bool is_on_host() const { return activity == Activity::host; }
  [[nodiscard]] bool takes_any_source() const { return is_transfer() && is_on_host() && peer < 0; }
  [[nodiscard]] int tag() const { return is_transfer() && is_on_host() ? call.tag() : 0; }

  [[nodiscard]] bool same_sequence(const CallRecord& other) const {
    return numbered && other.numbered && activity == other.activity &&
           call.sequence == other.call.sequence;
  }

  /// Returns a text such as "call 3, all_reduce(1024 x float32, sum) at train.cpp:40".
  [[nodiscard, gnu::cold]] std::string to_string() const {
    if (activity == Activity::joining) return "the communicator's constructor";
    std::string out = activity == Activity::device ? "device " : "";
    if (numbered) out += text("call {}, ", call.sequence);
    const char* const sizeless = is_on_host() ? "probe" : "wait for a signal";
    out += is_transfer() && call.is_probe() ? sizeless : describe(call);
    if (tag() != 0 || unexpected_source >= 0) out += text(" with tag {}", tag());
    if (takes_any_source()) {
      out += " from any rank";
    } else if (is_transfer()) {
      out += text(" {} rank {}", sends ? "to" : "from", peer);
    }
    if (!place.empty()) (out += " at ") += place;
    if (unexpected_source >= 0) {
      out += text(" (rank {} has sent a message with tag {} instead)", unexpected_source,
                  unexpected_tag);
    }
    return out;
  }

  [[gnu::cold]] void serialize(Archive& archive) {
    archive(activity, call, numbered, peer, sends, place, unexpected_source, unexpected_tag);
    archive.require(activity <= Activity::device);
  }
};

[[gnu::cold]] inline std::string call_site_text(const char* file, std::uint32_t line) {
  return line == 0 ? std::string{} : text("{}:{}", file, line);
}

/// A rank can have one wait of each kind at the same time.
enum class WaitKind : std::uint8_t {
  joining,
  host_collective,
  host_transfer,
  device_collective,
  device_channel,  ///< A kernel's further blocks, which do not know the call's sequence number.
  device_transfer,
};
inline constexpr std::size_t wait_kinds = 6;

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

/// A wait, with all that a rank outside its communicator needs in order to follow and describe it.
struct RankWait : Wait {
  std::uint64_t job = 0;
  std::uint64_t communicator = 0;
  std::string communicator_name{};
  int rank = 0;
  int job_rank = 0;
  int awaited_job_rank = 0;
  std::uint64_t awaited_process = 0;
  std::string awaited_name{};       ///< Names the rank by its job rank.
  std::string awaited_addresses{};  ///< Empty if no network lies between the two ranks.
  bool awaited_is_gone = false;

  [[gnu::cold]] void serialize(Archive& archive) {
    Wait::serialize(archive);
    archive(job, communicator, communicator_name, rank, job_rank, awaited_job_rank, awaited_process,
            awaited_name, awaited_addresses, awaited_is_gone);
  }
};

/// A call of `shrink` in which a rank waits, as seen from one of its other communicators.
struct PendingShrink {
  std::uint64_t communicator = 0;
  std::vector<int> excluded;
  /// Whether another thread makes that other communicator's calls, and so may go on making them.
  bool on_other_thread = false;

  void serialize(Archive& archive) { archive(communicator, excluded, on_other_thread); }
};

/// A rank's answer to a status query. The query may list some calls to ask about.
struct RankState {
  std::list<RankWait> waits;
  /// The rank's own calls with the sequence numbers that were asked about.
  std::list<CallRecord> calls;
  /// The first call that was asked about, with the places where the rank made such a call.
  std::optional<CallRecord> located;
  /// Describes the rank's latest call of the same activity. It is empty if there was none.
  std::string latest_call;
  std::list<PendingShrink> shrinks;
  /// The failure of another communicator that the rank is handling.
  MaybeError cause;

  void serialize(Archive& archive) { archive(waits, calls, located, latest_call, shrinks, cause); }

  /// Returns the rank's call with the sequence number of `call`, or null.
  [[nodiscard]] const CallRecord* find_call(const CallRecord& call) const {
    return find_in(calls, [&](const CallRecord& own) { return own.same_sequence(call); });
  }
};

[[gnu::cold]] inline Error departure_error(int rank, const CallRecord& call, int peer) {
  return rank_error(
      Errc::peer_lost, peer,
      "rank {} destroyed its communicator or exited without making {}, in which rank {} waits",
      peer, call.to_string(), rank);
}

}  // namespace ccl::inline v1::detail
