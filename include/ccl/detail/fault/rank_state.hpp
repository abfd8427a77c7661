#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "../control/control_plane.hpp"
#include "call_record.hpp"

// What a rank tells others of itself, across all its communicators.
namespace ccl::inline v1::detail {

/// A wait, with all that a rank outside its communicator needs to follow it and to show it.
struct RankWait : Wait {
  std::uint64_t job = 0;
  std::uint64_t communicator = 0;
  std::string communicator_name{};
  int rank = 0;
  int job_rank = 0;
  int awaited_job_rank = 0;
  std::uint64_t awaited_process = 0;
  /// With its rank in the job.
  std::string awaited_name{};
  /// Empty if no network lies between the two.
  std::string awaited_addresses{};
  bool awaited_is_gone = false;

  /// On the control thread.
  [[gnu::cold]] static RankWait of(const Wait& wait, const ControlPlane& control,
                                   std::uint64_t job) {
    const Attribution& names = control.attribution();
    const Peer& awaited = names.peer(wait.awaited);
    return {wait,
            job,
            names.id(),
            names.name(),
            control.rank(),
            names.job_rank(control.rank()),
            names.job_rank(wait.awaited),
            awaited.process,
            describe_rank(awaited, names.job_rank(wait.awaited)),
            control.addresses_of(wait.awaited)};
  }

  [[gnu::cold]] void encode(Encoder& out) const {
    Wait::encode(out);
    out.value(job).value(communicator).string(communicator_name).value(rank).value(job_rank);
    out.value(awaited_job_rank).value(awaited_process).string(awaited_name);
    out.string(awaited_addresses).value(static_cast<std::uint8_t>(awaited_is_gone ? 1 : 0));
  }

  [[gnu::cold]] static RankWait decode(Decoder& in) {
    return {Wait::decode(in),
            in.value<std::uint64_t>(),
            in.value<std::uint64_t>(),
            in.string(),
            in.value<int>(),
            in.value<int>(),
            in.value<int>(),
            in.value<std::uint64_t>(),
            in.string(),
            in.string(),
            in.value<std::uint8_t>() != 0};
  }
};

/// A call of `shrink` in which a rank waits, as one of its other communicators sees it.
struct PendingShrink {
  std::uint64_t communicator = 0;
  std::vector<int> excluded;
  /// Whether another thread makes that other communicator's calls, and so may go on making them.
  bool on_other_thread = false;

  [[gnu::cold]] void encode(Encoder& out) const {
    encode_ranks(out.value(communicator), excluded);
    out.value(static_cast<std::uint8_t>(on_other_thread ? 1 : 0));
  }

  [[gnu::cold]] static PendingShrink decode(Decoder& in) {
    return {in.value<std::uint64_t>(), decode_ranks(in), in.value<std::uint8_t>() != 0};
  }
};

}  // namespace ccl::inline v1::detail
