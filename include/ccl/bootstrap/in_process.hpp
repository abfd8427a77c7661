#pragma once

#include <algorithm>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "../bootstrap.hpp"
#include "../detail/bootstrap/peer_info.hpp"
#include "../detail/util/deadline.hpp"
#include "../detail/util/raise.hpp"

namespace ccl::inline v1 {

/// Ranks that are threads of one process meet in memory, with no sockets.
class InProcessBootstrap {
 public:
  static constexpr bool in_process = true;

  /// One for each rank, in order. Each makes one communicator.
  static std::vector<InProcessBootstrap> create(int size) {
    std::vector<InProcessBootstrap> ranks;
    if (size < 1) {
      detail::raise(detail::invalid_argument("the size is {}; it must be at least 1", size));
      return ranks;
    }
    const auto meeting = std::make_shared<RootSession>();
    meeting->offers.resize(static_cast<std::size_t>(size));
    meeting->present.resize(static_cast<std::size_t>(size));
    for (int rank = 0; rank < size; ++rank) ranks.push_back({meeting, rank});
    return ranks;
  }

  [[nodiscard]] int rank() const noexcept { return rank_; }
  [[nodiscard]] int size() const noexcept { return static_cast<int>(meeting_->offers.size()); }

  Result<std::vector<Bytes>> exchange(ByteView offer, const Config& config) const {
    RootSession& meeting = *meeting_;
    const auto own = static_cast<std::size_t>(rank_);
    std::unique_lock lock{meeting.mutex};
    if (std::exchange(meeting.present[own], 1) != 0) {
      return detail::invalid_argument("rank {}'s InProcessBootstrap is used up", rank_);
    }
    meeting.offers[own].assign(offer.begin(), offer.end());
    if (++meeting.arrivals == size()) meeting.changed.notify_all();

    const auto timeout = detail::timeout_of(config);
    const auto settled = [&] { return meeting.arrivals == size() || meeting.failure; };
    int seen = 0;
    while (!settled() && std::exchange(seen, meeting.arrivals) != meeting.arrivals) {
      detail::RunningClock clock;
      for (const auto end = detail::deadline_after(timeout); !settled() && clock.now() < end;)
        meeting.changed.wait_for(lock, detail::RunningClock::longest_sleep);
    }
    if (!settled()) end_with(absence(timeout));
    if (meeting.failure) return *meeting.failure;
    return meeting.offers;
  }

  void withdraw(const Error& cause, const Config& /*config*/) const {
    const std::lock_guard lock{meeting_->mutex};
    if (meeting_->arrivals < size()) end_with(detail::could_not_join(rank_, cause));
  }

 private:
  struct RootSession {
    std::mutex mutex;
    std::condition_variable changed;
    std::vector<Bytes> offers;
    std::vector<int> present;
    int arrivals = 0;
    MaybeError failure;
  };

  InProcessBootstrap(std::shared_ptr<RootSession> meeting, int rank)
      : meeting_{std::move(meeting)}, rank_{rank} {}

  void end_with(const Error& error) const {
    if (!meeting_->failure) meeting_->failure = error;
    meeting_->changed.notify_all();
  }

  [[nodiscard]] Error absence(std::chrono::milliseconds timeout) const {
    std::string names;
    std::optional<int> first;
    for (int rank = 0; rank < size(); ++rank) {
      if (meeting_->present[static_cast<std::size_t>(rank)] != 0) continue;
      names += detail::text("{}{}", first ? ", " : "", rank);
      first = first.value_or(rank);
    }
    return {Errc::timeout,
            detail::text("no rank joined for {}; missing ranks: {}", detail::duration_text(timeout),
                         names),
            first};
  }

  std::shared_ptr<RootSession> meeting_;
  int rank_;
};

static_assert(Bootstrap<InProcessBootstrap>);

}  // namespace ccl::inline v1
