#pragma once

#include "../fault/diagnosis.hpp"
#include "gather.hpp"

namespace ccl::inline v1::detail {

/// Lets joining ranks wait for each other over the control plane, before there are any links.
class Agreement {
 public:
  /// One entry for each rank. It is empty for a rank that has nothing to tell.
  using PerRankBytes = std::vector<Bytes>;

  Agreement(ControlPlane& control, Diagnosis& diagnosis)
      : control_{control}, diagnosis_{diagnosis} {
    control.set_handler(MessageKind::agreement, [this](int from, Decoder& in) noexcept {
      const std::lock_guard lock{mutex_};
      if (in.finished()) {
        if (from == awaited_) awaited_waits_too_ = true;
        return;
      }
      received_.push_back(copy_bytes(in.rest()));
      control_.doorbell().ring();
    });
  }

  /// If this is set, waits poll it, and an error from it fails the communicator.
  Function<MaybeError()> check_cancelled;

  /// Set this while ranks may know only their neighbours' addresses, and so cannot follow a chain
  /// of waits. A rank that waits then tells those that may wait for it, which restarts their
  /// timeouts. Only the rank next to the cause times out.
  bool announces_waits = false;

  /// A dissemination barrier that also returns the bitwise AND of all ranks' `flags`. If `gathered`
  /// is given, with this rank's entry filled in, the barrier all-gathers it as well.
  [[gnu::cold]] Result<std::uint64_t> agree(std::uint64_t flags, PerRankBytes* gathered = nullptr) {
    const std::vector<int> ahead = ranks_ahead(control_.rank(), control_.size());
    const std::vector<int> behind = ranks_ahead(control_.rank(), control_.size(), -1);
    for (std::size_t step = 0; step < ahead.size(); ++step) {
      Encoder out;
      out.value(++round_).value(flags);
      if (gathered != nullptr) write_gathered(out, *gathered, control_.rank(), 1 << step);
      control_.send(ahead[step], MessageKind::agreement, out.take());
      const auto arrived = [&] { return merge_round(flags, gathered); };
      if (MaybeError error = await(behind[step], arrived, Diagnosis::stall_threshold))
        return *error;
    }
    return flags;
  }

  /// Sleeps until `ready` or until the communicator fails. `peer` is the rank that is waited for.
  [[gnu::cold]] MaybeError await(int peer, const Function<bool()>& ready,
                                 std::chrono::milliseconds poll_interval) {
    Clock::time_point start = Clock::now();
    Clock::time_point announced = start;
    bool reported = false;
    while (!ready()) {
      if (const MaybeError error = check_cancelled ? check_cancelled() : std::nullopt)
        control_.fail(*error);
      if (control_.health().failed()) return control_.health().failure();
      const Clock::time_point now = Clock::now();
      if (announces_waits && now - announced >= announcement_interval) {
        announced = now;
        if (announce_wait(peer)) {
          start = now;
          diagnosis_.report(WaitKind::joining, Wait{{}, peer, start});
        }
      }
      if (!reported && now - start >= Diagnosis::stall_threshold) {
        diagnosis_.report(WaitKind::joining, Wait{{}, peer, start});
        reported = true;
      }
      control_.doorbell().sleep(poll_interval);
    }
    if (reported) diagnosis_.report(WaitKind::joining, {});
    return {};
  }

 private:
  static constexpr std::chrono::milliseconds announcement_interval{200};

  /// Returns whether `peer` has announced a wait of its own since the last call.
  [[gnu::cold]] bool announce_wait(int peer) {
    for (const int rank : ranks_ahead(control_.rank(), control_.size())) {
      control_.send(rank, MessageKind::agreement, {});
    }
    const std::lock_guard lock{mutex_};
    const bool same_peer = std::exchange(awaited_, peer) == peer;
    return std::exchange(awaited_waits_too_, false) && same_peer;
  }

  /// Returns false if the message of the current round has not arrived.
  [[gnu::cold]] bool merge_round(std::uint64_t& flags, PerRankBytes* gathered) {
    const std::lock_guard lock{mutex_};
    for (Bytes& message : received_) {
      Decoder in{message};
      if (in.value<std::uint64_t>() != round_) continue;
      flags &= in.value<std::uint64_t>();
      if (gathered != nullptr) (void)read_table(in, *gathered);
      message.swap(received_.back());
      received_.pop_back();
      return true;
    }
    return false;
  }

  ControlPlane& control_;
  Diagnosis& diagnosis_;
  std::uint64_t round_ = 0;
  std::mutex mutex_;  ///< Guards what follows.
  int awaited_ = -1;
  bool awaited_waits_too_ = false;
  std::vector<Bytes> received_;
};

}  // namespace ccl::inline v1::detail
