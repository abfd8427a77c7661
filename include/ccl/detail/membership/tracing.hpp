#pragma once

#include "../status/trace_files.hpp"
#include "membership.hpp"

namespace ccl::inline v1::detail {

/// Gives a communicator its timeline, if CCL_TRACE_FILE is set. Call it before the ranks meet.
/// `split_of` is null unless the communicator is a split.
[[gnu::cold]] inline MaybeError start_trace(Membership& membership, const Membership* split_of) {
  if (split_of != nullptr) {
    if (const Timeline* const timeline = split_of->monitor.timeline())
      membership.monitor.trace_to(timeline->file);
    return {};
  }
  if (!membership.config.trace_file) return {};
  const ControlPlane& control = membership.control;
  int ranks_in_process = 0;
  for (const PeerInfo& peer_info : membership.peer_infos)
    ranks_in_process += peer_info.peer.process == membership.self.process ? 1 : 0;
  const Result<TraceFile*> file = TraceFiles::open(
      {*membership.config.trace_file, control.attribution().job_rank(control.rank()),
       control.size(), ranks_in_process == 1},
      membership.log);
  if (!file) return file.error();
  membership.monitor.trace_to(**file);
  membership.clock_sync->use(**file);
  return {};
}

/// Call this once the ranks have met, unless the communicator is a split.
[[gnu::cold]] inline void set_trace_clock(Membership& membership) {
  const Timeline* const timeline = membership.monitor.timeline();
  if (timeline == nullptr) return;
  membership.clock_sync->synchronize();
  timeline->joined();
}

}  // namespace ccl::inline v1::detail
