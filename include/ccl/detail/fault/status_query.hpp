#pragma once

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdint>
#include <list>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "journal.hpp"
#include "related_comms.hpp"

namespace ccl::inline v1::detail {

/// A rank can have one wait of each kind at the same time.
enum class WaitLine : std::uint8_t {
  joining,
  host_collective,
  host_transfer,
  device_collective,
  device_channel,  ///< A kernel's further blocks, which do not know the call's sequence number.
  device_transfer,
};
inline constexpr std::size_t wait_kinds = 6;

/// Asks other ranks for their RankState, and answers their queries. It runs on the control thread,
/// so a rank answers whatever its program is doing.
class StatusQuery {
 public:
  /// One step of a message, between two ranks of one communicator.
  struct Hop {
    std::uint64_t communicator = 0;
    int from = 0;
    int to = 0;
  };
  /// A route starts in this communicator. The rank at the end of each hop forwards the message.
  using Route = std::list<Hop>;

  /// Extends the route to `next.to`, by a short cut if the route has been in that communicator.
  static void extend(Route& route, const Hop& next) noexcept {
    auto hop = route.begin();
    while (hop != route.end() && hop->communicator != next.communicator) ++hop;
    if (hop == route.end()) return route.push_back(next);
    hop->to = next.to;
    route.erase(++hop, route.end());
  }

  /// The latest answer of a rank. The times are by the event loop's clock.
  struct Target {
    std::uint64_t communicator = 0;
    int rank = 0;
    /// When the oldest unanswered query was sent.
    std::optional<Clock::time_point> silent_since;
    Clock::time_point asked;
    Clock::time_point answered;
    RankState state;
  };

  StatusQuery(ControlPlane& control, const RelatedComms& related_comms, const Journals& journals,
              std::chrono::milliseconds timeout, Function<void()> on_answer)
      : control_{control},
        related_comms_{related_comms},
        journals_{journals},
        timeout_{timeout},
        on_answer_{std::move(on_answer)} {
    control.set_handler(Service::status_query, [this](int, Decoder& in) { receive(in); });
  }

  /// This rank's current waits in this communicator.
  std::array<std::optional<RankWait>, wait_kinds> waits;
  /// The call in which this rank has found a mismatch.
  std::optional<CallRecord> mismatched_call;

  /// Calls to ask about. The list is filled from the front, and the rest is null.
  using Subjects = std::array<const CallRecord*, wait_kinds>;

  /// Returns the rank's latest answer. It sends a query too, if that is older than `max_age`.
  [[gnu::cold]] const Target& ask(int rank, const Subjects& subjects,
                                  Clock::duration max_age) noexcept {
    Route route;
    route.push_back({control_.attribution().id(), control_.rank(), rank});
    return ask(route, subjects, max_age);
  }

  [[gnu::cold]] const Target& ask(const Route& route, const Subjects& subjects,
                                  Clock::duration max_age) noexcept {
    Target& target = target_of(route);
    const Clock::time_point now = control_.loop().now();
    if (target.silent_since ? now - target.asked < retry_interval(target)
                            : now - target.answered < max_age) {
      return target;
    }
    target.asked = now;
    if (!target.silent_since) target.silent_since = now;
    std::list<CallRecord> calls;
    for (const CallRecord* subject : subjects) {
      if (subject != nullptr) calls.push_back(*subject);
    }
    send(route.front().to, Kind::query, 0, route, pack(calls));
    return target;
  }

  /// Fails the communicator in which the route ends.
  void report_deadlock(const Route& route, const std::string& message,
                       std::uint64_t culprit_process) noexcept {
    send(route.front().to, Kind::deadlock, 0, route, pack(message, culprit_process));
  }

 private:
  enum class Kind : std::uint8_t { query, answer, deadlock };

  /// A query may have been lost, but queries to a stopped rank must not pile up, so they back off.
  [[nodiscard]] Clock::duration retry_interval(const Target& target) const {
    Clock::duration interval = target.asked - *target.silent_since;
    if (timeout_.count() != 0 &&
        timeout_ / 4 < std::chrono::duration_cast<std::chrono::milliseconds>(interval)) {
      interval = timeout_ / 4;
    }
    return std::max<Clock::duration>(interval, std::chrono::milliseconds{400});
  }

  [[gnu::cold]] Target& target_of(const Route& route) noexcept {
    const Hop& last = route.back();
    for (Target& known : targets_) {
      if (known.communicator == last.communicator && known.rank == last.to) return known;
    }
    Target& added = targets_.emplace_back();
    added.communicator = last.communicator;
    added.rank = last.to;
    return added;
  }

  /// `index` says which hop of the route the message is on. An answer follows the route backwards.
  [[gnu::cold]] static Bytes wrap(Kind kind, std::size_t index, const Route& route,
                                  ByteView body) noexcept {
    return Encoder{}.raw(pack(kind, index, route)).raw(body).take();
  }

  [[gnu::cold]] void send(int peer, Kind kind, std::size_t index, const Route& route,
                          ByteView body) noexcept {
    control_.send(peer, Service::status_query, wrap(kind, index, route, body));
  }

  static const Hop& hop_at(const Route& route, std::size_t index) {
    return *std::next(route.begin(), static_cast<std::ptrdiff_t>(index));
  }

  [[gnu::cold]] void receive(Decoder& in) noexcept {
    Kind kind{};
    std::size_t index = 0;
    Route route;
    unpack(in, kind, index, route);
    if (index >= route.size() || !control_.is_rank(hop_at(route, index).from)) return in.reject();
    const bool outbound = kind != Kind::answer;
    if (outbound ? index + 1 < route.size() : index > 0) {
      const std::size_t next = outbound ? index + 1 : index - 1;
      const Hop& hop = hop_at(route, next);
      related_comms_.forward(hop.communicator, outbound ? hop.from : hop.to,
                             outbound ? hop.to : hop.from, wrap(kind, next, route, in.rest()));
    } else if (kind == Kind::deadlock) {
      on_deadlock(in);
    } else if (kind == Kind::answer) {
      on_answer(route, in);
    } else if (std::list<CallRecord> subjects; unpack(in, subjects)) {
      send(route.back().from, Kind::answer, index, route, pack(own_state(subjects)));
    }
  }

  void on_deadlock(Decoder& in) noexcept {
    std::string message;
    std::uint64_t culprit_process = 0;
    if (!unpack(in, message, culprit_process)) return;
    Attribution& names = control_.attribution();
    const std::optional<int> job_rank = names.job_rank_of_process(culprit_process);
    const Error deadlock{Errc::timeout, message, names.rank_of(job_rank), job_rank};
    names.set_deadlock(deadlock);
    control_.suspect(deadlock, true);
  }

  [[gnu::cold]] void on_answer(const Route& route, Decoder& in) noexcept {
    RankState state;
    if (!unpack(in, state)) return;
    for (const RankWait& wait : state.waits) {
      const bool is_own = wait.communicator == control_.attribution().id();
      if (is_own && !control_.is_rank(wait.awaited)) return in.reject();
    }
    Target& target = target_of(route);
    target.state = std::move(state);
    target.answered = control_.loop().now();
    target.silent_since.reset();
    on_answer_();
  }

  [[nodiscard]] RankState own_state(const std::list<CallRecord>& subjects) const noexcept {
    RankState state{related_comms_.waits(), {}, {}, {}, related_comms_.shrinks(),
                    related_comms_.cause()};
    for (const CallRecord& subject : subjects) {
      if (const std::optional<CallRecord> own = find_call(subject)) state.calls.push_back(*own);
    }
    if (subjects.empty()) return state;
    state.located.emplace(journals_.located(subjects.front()));
    if (const auto latest = journals_.latest(subjects.front().activity)) {
      state.latest_call = latest->to_string();
    }
    return state;
  }

  /// The waits come before the journal, since in a graph's replay only the kernel knows the number.
  [[nodiscard]] std::optional<CallRecord> find_call(const CallRecord& subject) const noexcept {
    if (mismatched_call && mismatched_call->same_sequence(subject)) return mismatched_call;
    for (const std::optional<RankWait>& wait : waits) {
      if (wait && wait->in.same_sequence(subject)) return wait->in;
    }
    return journals_.find(subject);
  }

  ControlPlane& control_;
  const RelatedComms& related_comms_;
  const Journals& journals_;
  std::chrono::milliseconds timeout_;
  Function<void()> on_answer_;
  std::list<Target> targets_;
};

}  // namespace ccl::inline v1::detail
