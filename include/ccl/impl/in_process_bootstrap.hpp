#pragma once

#include <condition_variable>
#include <mutex>

#include "../bootstrap/in_process.hpp"
#include "../detail/bootstrap/rank_errors.hpp"
#include "../detail/util/deadline.hpp"
#include "../detail/util/lists.hpp"
#include "../detail/util/raise.hpp"

namespace ccl::inline v1 {

struct InProcessBootstrap::Shared {
  std::mutex mutex;
  std::condition_variable changed;
  std::vector<Bytes> offers;
  std::vector<int> present;
  int arrivals = 0;
  MaybeError failure;

  void fail(const Error& error) {
    if (!failure) failure = error;
    changed.notify_all();
  }

  void time_out(std::chrono::milliseconds timeout) {
    std::string missing;
    for (int rank = 0; rank < detail::count_of(present); ++rank) {
      if (detail::item(present, rank) == 0) detail::append_rank(missing, rank);
    }
    fail({Errc::timeout,
          detail::text("no rank joined for {}; missing ranks: {}", detail::duration_text(timeout),
                       missing),
          detail::index_of(present, 0)});
  }
};

CCL_IMPL std::vector<InProcessBootstrap> InProcessBootstrap::create(int size) {
  std::vector<InProcessBootstrap> ranks;
  if (const MaybeError error = detail::check_size(size)) {
    detail::raise(*error);
    return ranks;
  }
  const auto shared = std::make_shared<Shared>();
  shared->offers.resize(static_cast<std::size_t>(size));
  shared->present.resize(static_cast<std::size_t>(size));
  for (int rank = 0; rank < size; ++rank) ranks.push_back({shared, rank, size});
  return ranks;
}

CCL_IMPL Result<std::vector<Bytes>> InProcessBootstrap::exchange(ByteView offer,
                                                                 const Config& config) const {
  Shared& shared = *shared_;
  std::unique_lock lock{shared.mutex};
  if (std::exchange(detail::item(shared.present, rank_), 1) != 0)
    return detail::invalid_argument("rank {}'s InProcessBootstrap is used up", rank_);
  detail::item(shared.offers, rank_).assign(offer.begin(), offer.end());
  if (++shared.arrivals == size_) shared.changed.notify_all();

  // Each arrival restarts the timeout.
  const auto timeout = detail::timeout_of(config);
  const auto done = [&] { return shared.arrivals == size_ || shared.failure; };
  for (int seen = 0; !done() && std::exchange(seen, shared.arrivals) != shared.arrivals;) {
    detail::RunningClock clock;
    for (const auto end = detail::deadline_after(timeout); !done() && clock.now() < end;)
      shared.changed.wait_for(lock, detail::RunningClock::max_sleep);
  }
  if (!done()) shared.time_out(timeout);
  if (shared.failure) return *shared.failure;
  return shared.offers;
}

CCL_IMPL void InProcessBootstrap::withdraw(const Error& cause, const Config& /*config*/) const {
  const std::lock_guard lock{shared_->mutex};
  if (shared_->arrivals < size_) shared_->fail(detail::could_not_join(rank_, cause));
}

}  // namespace ccl::inline v1
