#pragma once

#include <mpi.h>

#include <algorithm>
#include <bit>
#include <chrono>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "../bootstrap.hpp"
#include "../detail/util/codec.hpp"
#include "../detail/util/deadline.hpp"
#include "../detail/util/lists.hpp"
#include "../detail/util/text.hpp"

namespace ccl::inline v1 {

/// A `Bootstrap` whose ranks meet through an MPI communicator, and keep its rank numbers. Only
/// joining uses MPI, on the calling thread. No receive for `MPI_ANY_TAG` may be pending on the
/// communicator meanwhile.
class MpiBootstrap {
 public:
  /// The tag of its messages, which is the largest that every MPI allows.
  static constexpr int tag = 32767;

  /// It does not communicate. Joining fails unless `comm` is valid and MPI is initialised.
  explicit MpiBootstrap(MPI_Comm comm) : comm_{comm} {
    int started = 0;
    int ended = 0;
    MPI_Initialized(&started);
    MPI_Finalized(&ended);
    usable_ = started != 0 && ended == 0 && comm != MPI_COMM_NULL &&
              MPI_Comm_rank(comm, &rank_) == MPI_SUCCESS &&
              MPI_Comm_size(comm, &size_) == MPI_SUCCESS;
  }

  [[nodiscard]] int rank() const noexcept { return rank_; }
  [[nodiscard]] int size() const noexcept { return size_; }

  /// Uses messages to and from rank 0, since a collective could not tell who is missing. The table
  /// is then passed down a binary tree, so that no rank sends it more than twice.
  [[gnu::cold]] Result<std::vector<Bytes>> exchange(ByteView offer, const Config& config) const {
    if (!usable_)
      return detail::invalid_argument(
          "MpiBootstrap needs a communicator, between MPI_Init and MPI_Finalize");
    const std::chrono::milliseconds timeout = detail::timeout_of(config);
    const Bytes answer =
        rank_ == 0 ? exchange_as_root(offer, timeout) : exchange_with_root(offer, timeout);
    if (answer.empty())
      return Error{Errc::timeout,
                   detail::text("rank 0 did not join within {}", detail::duration_text(timeout)),
                   0};
    detail::Decoder in{answer};
    if (in.value<std::uint8_t>() == 0) return in.error();
    std::vector<Bytes> offers;
    while (in.ok() && !in.finished()) {
      const ByteView one = in.bytes();
      offers.emplace_back(one.begin(), one.end());
    }
    return offers;
  }

 private:
  /// How much longer than rank 0 the others wait, so that it can say who is missing.
  static std::chrono::milliseconds grace(std::chrono::milliseconds timeout) {
    return std::min<std::chrono::milliseconds>(timeout, std::chrono::hours{1});
  }

  /// Returns nothing if rank 0 stays silent. An empty message means that ranks are still arriving,
  /// and one of a single byte that all have.
  [[nodiscard]] Bytes exchange_with_root(ByteView own, std::chrono::milliseconds timeout) const {
    const auto next_deadline = [&] {
      return detail::deadline_after(timeout, clock_.now() + grace(timeout));
    };
    auto deadline = next_deadline();
    send({own.begin(), own.end()}, {0}, deadline);
    Bytes answer;
    do {
      if (receive(0, answer)) deadline = next_deadline();
    } while (answer.empty() && wait_until(deadline));
    return answer.size() == 1 ? pass_table_on(timeout) : answer;
  }

  /// A rank waits longer than its parent, which would pass on the name of a silent rank above it.
  [[nodiscard]] Bytes pass_table_on(std::chrono::milliseconds timeout) const {
    const int parent = (rank_ - 1) / 2;
    const std::chrono::seconds depth{std::bit_width(static_cast<unsigned>(parent + 1))};
    const auto deadline = detail::deadline_after(timeout, clock_.now() + depth);
    Bytes answer;
    while (!receive(parent, answer) && wait_until(deadline)) {
    }
    if (answer.empty()) {
      const Error silent{Errc::timeout,
                         detail::text("rank {} stopped while the ranks were joining", parent),
                         parent};
      answer = detail::Encoder{}.value(std::uint8_t{0}).error(silent).take();
    }
    send(answer, children(), detail::deadline_after(timeout, clock_.now()));
    return answer;
  }

  [[nodiscard]] std::vector<int> children() const {
    std::vector<int> ranks;
    for (int child = 2 * rank_ + 1; child < size_ && ranks.size() < 2; ++child)
      ranks.push_back(child);
    return ranks;
  }

  [[nodiscard]] Bytes exchange_as_root(ByteView own, std::chrono::milliseconds timeout) const {
    std::vector<Bytes> offers(static_cast<std::size_t>(size_));
    offers[0].assign(own.begin(), own.end());
    std::vector<int> present;
    std::vector<int> missing;
    for (int rank = 1; rank < size_; ++rank) missing.push_back(rank);
    const auto has_arrived = [&](int rank) {
      if (!receive(rank, detail::item(offers, rank))) return false;
      present.push_back(rank);
      return true;
    };
    auto deadline = detail::deadline_after(timeout, clock_.now());
    auto next_keepalive = detail::Clock::time_point::min();
    do {
      if (std::erase_if(missing, has_arrived) == 0) continue;
      deadline = detail::deadline_after(timeout, clock_.now());
      if (missing.empty() || clock_.now() < next_keepalive) continue;
      send({}, present, deadline);
      next_keepalive = detail::deadline_after(grace(timeout) / 2, clock_.now());
    } while (!missing.empty() && wait_until(deadline));
    detail::Encoder out;
    out.value(static_cast<std::uint8_t>(missing.empty() ? 1 : 0));
    if (missing.empty()) {
      for (const Bytes& offer : offers) out.bytes(offer);
    } else {
      const std::string more =
          missing.size() > 1 ? detail::text(" and {} more", missing.size() - 1) : "";
      out.error({Errc::timeout,
                 detail::text("rank {}{} did not join within {}", missing[0], more,
                              detail::duration_text(timeout)),
                 missing[0]});
    }
    Bytes answer = out.take();
    deadline = detail::deadline_after(timeout, clock_.now());
    send(missing.empty() ? Bytes(1) : answer, present, deadline);
    if (missing.empty()) send(answer, children(), deadline);
    return answer;
  }

  void send(Bytes message, const std::vector<int>& ranks,
            detail::Clock::time_point deadline) const {
    auto kept = std::make_unique<Bytes>(std::move(message));
    std::vector<MPI_Request> requests(ranks.size(), MPI_REQUEST_NULL);
    for (std::size_t i = 0; i < ranks.size(); ++i) {
      MPI_Isend(kept->data(), detail::count_of(*kept), MPI_BYTE, ranks[i], tag, comm_,
                &requests[i]);
    }
    int done = 0;
    while (MPI_Testall(detail::count_of(requests), requests.data(), &done, MPI_STATUSES_IGNORE) ==
               MPI_SUCCESS &&
           done == 0 && wait_until(deadline)) {
    }
    if (done != 0) return;
    // A send cannot be cancelled, so its buffer must never be freed.
    for (MPI_Request& request : requests) {
      if (request != MPI_REQUEST_NULL) MPI_Request_free(&request);
    }
    [[maybe_unused]] const Bytes* const left_to_mpi = kept.release();
  }

  bool receive(int rank, Bytes& message) const {
    int found = 0;
    int bytes = 0;
    MPI_Status status;
    if (MPI_Iprobe(rank, tag, comm_, &found, &status) != MPI_SUCCESS || found == 0) return false;
    MPI_Get_count(&status, MPI_BYTE, &bytes);
    message.resize(static_cast<std::size_t>(bytes));
    return MPI_Recv(message.data(), bytes, MPI_BYTE, rank, tag, comm_, MPI_STATUS_IGNORE) ==
           MPI_SUCCESS;
  }

  /// Pauses, and returns whether there is time left.
  bool wait_until(detail::Clock::time_point deadline) const {
    std::this_thread::sleep_for(std::chrono::microseconds{100});
    return clock_.now() < deadline;
  }

  mutable detail::RunningClock clock_;
  MPI_Comm comm_;
  int rank_ = 0;
  int size_ = 1;
  bool usable_ = false;
};

static_assert(Bootstrap<MpiBootstrap>);

}  // namespace ccl::inline v1
