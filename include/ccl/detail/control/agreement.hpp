#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <functional>
#include <mutex>
#include <vector>

#include "../diagnosis/diagnosis.hpp"
#include "control_plane.hpp"

namespace ccl::inline v1::detail {

/// How ranks wait for each other while they join, before there are links.
class Agreement {
 public:
  Agreement(ControlPlane& control, Diagnosis& diagnosis)
      : control_{control}, diagnosis_{diagnosis} {
    control.staff(Desk::agreement, [this](int, Decoder& in) { keep(in.value<Vote>()); });
  }

  /// If set, it is asked during waits, and an error from it fails the communicator.
  std::function<MaybeError()> called_off;

  /// A barrier that also returns the bits that are set in every rank's `flags`.
  Result<std::uint64_t> agree(std::uint64_t flags) {
    const std::vector<int> ahead = ranks_ahead(control_.rank(), control_.size());
    const std::vector<int> behind = ranks_behind(control_.rank(), control_.size());
    for (std::size_t round = 0; round < ahead.size(); ++round) {
      const Vote own{++ballot_, flags};
      control_.write(ahead[round], Desk::agreement, Encoder{}.value(own).take());
      const auto heard = [&] { return take_vote(own.ballot, flags); };
      if (MaybeError error = await(behind[round], heard, Diagnosis::stall_threshold)) return *error;
    }
    return flags;
  }

  /// Sleeps until `ready`, for something that `peer` owes this rank, or until a failure.
  MaybeError await(int peer, const std::function<bool()>& ready,
                   std::chrono::milliseconds interval) {
    const Clock::time_point start = Clock::now();
    bool reported = false;
    while (!ready()) {
      if (const MaybeError error = called_off ? called_off() : std::nullopt) control_.fail(*error);
      if (control_.health().failed()) return control_.health().failure();
      if (!reported && Clock::now() - start >= Diagnosis::stall_threshold) {
        diagnosis_.report(WaitLine::joining, Wait{{}, peer, start});
        reported = true;
      }
      control_.doorbell().sleep(interval);
    }
    if (reported) diagnosis_.report(WaitLine::joining, {});
    return {};
  }

 private:
  struct Vote {
    std::uint64_t ballot;
    std::uint64_t flags;
  };

  void keep(Vote vote) {
    const std::lock_guard lock{mutex_};
    votes_.push_back(vote);
    control_.doorbell().ring();
  }

  bool take_vote(std::uint64_t ballot, std::uint64_t& flags) {
    const std::lock_guard lock{mutex_};
    const auto found = std::find_if(votes_.begin(), votes_.end(),
                                    [&](const Vote& vote) { return vote.ballot == ballot; });
    if (found == votes_.end()) return false;
    flags &= found->flags;
    votes_.erase(found);
    return true;
  }

  ControlPlane& control_;
  Diagnosis& diagnosis_;
  std::uint64_t ballot_ = 0;
  std::mutex mutex_;
  std::vector<Vote> votes_;
};

}  // namespace ccl::inline v1::detail
