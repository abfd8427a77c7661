#pragma once

#include "../fault/diagnosis.hpp"

namespace ccl::inline v1::detail {

/// Lets joining ranks wait for each other over the control plane, before there are any links.
class Agreement {
 public:
  /// One entry for each rank. It is empty for a rank that has nothing to tell.
  using PerRankBytes = std::vector<Bytes>;

  Agreement(ControlPlane& control, Diagnosis& diagnosis)
      : control_{control}, diagnosis_{diagnosis} {
    control.set_handler(MessageKind::agreement, [this](int, Decoder& in) noexcept {
      const std::lock_guard lock{mutex_};
      received_.push_back(copy_bytes(in.rest()));
      control_.doorbell().ring();
    });
  }

  /// If this is set, waits poll it, and an error from it fails the communicator.
  Function<MaybeError()> check_cancelled;

  /// A dissemination barrier that also returns the bitwise AND of all ranks' `flags`. If `gathered`
  /// is given, with this rank's entry filled in, the barrier all-gathers it as well.
  [[gnu::cold]] Result<std::uint64_t> agree(std::uint64_t flags, PerRankBytes* gathered = nullptr) {
    const std::vector<int> ahead = ranks_ahead(control_.rank(), control_.size());
    const std::vector<int> behind = ranks_ahead(control_.rank(), control_.size(), -1);
    for (std::size_t step = 0; step < ahead.size(); ++step) {
      control_.send(ahead[step], MessageKind::agreement,
                    gathered != nullptr ? pack(++round_, flags, *gathered)
                                        : pack(++round_, flags, PerRankBytes{}));
      const auto arrived = [&] { return merge_round(flags, gathered); };
      if (MaybeError error = await(behind[step], arrived, Diagnosis::stall_threshold))
        return *error;
    }
    return flags;
  }

  /// Sleeps until `ready` or until the communicator fails. `peer` is the rank that is waited for.
  [[gnu::cold]] MaybeError await(int peer, const Function<bool()>& ready,
                                 std::chrono::milliseconds poll_interval) {
    const Clock::time_point start = Clock::now();
    bool reported = false;
    while (!ready()) {
      if (const MaybeError error = check_cancelled ? check_cancelled() : std::nullopt)
        control_.fail(*error);
      if (control_.health().failed()) return control_.health().failure();
      if (!reported && Clock::now() - start >= Diagnosis::stall_threshold) {
        diagnosis_.report(WaitKind::joining, Wait{{}, peer, start});
        reported = true;
      }
      control_.doorbell().sleep(poll_interval);
    }
    if (reported) diagnosis_.report(WaitKind::joining, {});
    return {};
  }

 private:
  /// Returns false if the message of the current round has not arrived.
  [[gnu::cold]] bool merge_round(std::uint64_t& flags, PerRankBytes* gathered) {
    const std::lock_guard lock{mutex_};
    for (Bytes& message : received_) {
      Decoder in{message};
      if (in.value<std::uint64_t>() != round_) continue;
      flags &= in.value<std::uint64_t>();
      PerRankBytes entries;
      unpack(in, entries);
      for (std::size_t rank = 0; gathered != nullptr && rank < gathered->size(); ++rank) {
        if (rank < entries.size() && !entries[rank].empty()) (*gathered)[rank].swap(entries[rank]);
      }
      message.swap(received_.back());
      received_.pop_back();
      return true;
    }
    return false;
  }

  ControlPlane& control_;
  Diagnosis& diagnosis_;
  std::uint64_t round_ = 0;
  std::mutex mutex_;  ///< Guards `received_`.
  std::vector<Bytes> received_;
};

}  // namespace ccl::inline v1::detail
