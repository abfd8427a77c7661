#pragma once

#include <cstdint>
#include <list>
#include <optional>
#include <string>
#include <vector>

#include "call_record.hpp"

// What a rank tells other ranks about itself, across all its communicators.

namespace ccl::inline v1::detail {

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
    for (const CallRecord& own : calls) {
      if (own.same_sequence(call)) return &own;
    }
    return nullptr;
  }
};

}  // namespace ccl::inline v1::detail
