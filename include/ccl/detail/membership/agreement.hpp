#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <mutex>
#include <vector>

#include "../control/control_plane.hpp"
#include "../fault/diagnosis.hpp"
#include "../util/function.hpp"

namespace ccl::inline v1::detail {

/// How ranks wait for each other while they join, before there are links.
class Agreement {
 public:
  Agreement(ControlPlane& control, Diagnosis& diagnosis)
      : control_{control}, diagnosis_{diagnosis} {
    control.staff(Recipient::agreement, [this](int, Decoder& in) { keep(in); });
  }

  /// If set, it is asked during waits, and an error from it fails the communicator.
  Function<MaybeError()> called_off;

  /// What some ranks have to tell all, by rank. Empty for the others.
  using News = std::vector<Bytes>;

  /// A barrier that also returns the bits that are set in every rank's `flags`. If `news` is given
  /// with this rank's, it is completed with every other's.
  Result<std::uint64_t> agree(std::uint64_t flags, News* news = nullptr) {
    const std::vector<int> ahead = ranks_ahead(control_.rank(), control_.size());
    const std::vector<int> behind = ranks_behind(control_.rank(), control_.size());
    for (std::size_t round = 0; round < ahead.size(); ++round) {
      Encoder vote;
      vote.value(++ballot_).value(flags);
      for (std::size_t rank = 0; news != nullptr && rank < news->size(); ++rank) {
        if (!(*news)[rank].empty()) vote.value(rank).bytes((*news)[rank]);
      }
      control_.write(ahead[round], Recipient::agreement, vote.take());
      const auto heard = [&] { return take_vote(flags, news); };
      if (MaybeError error = await(behind[round], heard, Diagnosis::stall_threshold)) return *error;
    }
    return flags;
  }

  /// Sleeps until `ready`, for something that `peer` owes this rank, or until a failure.
  MaybeError await(int peer, const Function<bool()>& ready, std::chrono::milliseconds interval) {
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
  void keep(Decoder& in) {
    const ByteView vote = in.rest();
    const std::lock_guard lock{mutex_};
    votes_.emplace_back(vote.begin(), vote.end());
    control_.doorbell().ring();
  }

  bool take_vote(std::uint64_t& flags, News* news) {
    const std::lock_guard lock{mutex_};
    for (auto vote = votes_.begin(); vote != votes_.end(); ++vote) {
      Decoder in{*vote};
      if (in.value<std::uint64_t>() != ballot_) continue;
      flags &= in.value<std::uint64_t>();
      while (news != nullptr && in.ok() && !in.finished()) {
        const auto rank = in.value<std::size_t>();
        const ByteView told = in.bytes();
        if (rank < news->size()) (*news)[rank].assign(told.begin(), told.end());
      }
      votes_.erase(vote);
      return true;
    }
    return false;
  }

  ControlPlane& control_;
  Diagnosis& diagnosis_;
  std::uint64_t ballot_ = 0;
  std::mutex mutex_;
  std::vector<Bytes> votes_;
};

}  // namespace ccl::inline v1::detail
