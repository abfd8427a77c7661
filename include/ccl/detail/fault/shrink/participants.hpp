#pragma once

#include "../../control/control_plane.hpp"
#include "messages.hpp"

namespace ccl::inline v1::detail {

/// The failure detector of a shrink: it pings ranks, and says which are still worth waiting for. It
/// runs on the control thread and uses the event loop's clock, so a pause of this rank does not
/// count against another.
class Participants {
 public:
  /// Returns how long the leader may need for one message from every rank. All intervals and limits
  /// grow by this, so that a large job does not overload its leader and then give up on it.
  static std::chrono::milliseconds fan_in_time(int size) {
    return std::chrono::milliseconds{5} * size;
  }

  Participants(ControlPlane& control, std::chrono::milliseconds timeout,
               const std::vector<int>& excluded, Function<void(int)> send_ping) noexcept
      : control_{control},
        send_ping_{std::move(send_ping)},
        states_(static_cast<std::size_t>(control.size())) {
    using std::chrono::milliseconds;
    constexpr milliseconds longest{5000};
    silence_limit_ =
        timeout.count() == 0 ? longest : std::clamp(timeout, milliseconds{1000}, longest);
    silence_limit_ += 10 * fan_in_time(control.size());
    const Clock::time_point deadline = deadline_after(timeout, now());
    for (State& state : states_) state.deadline = deadline;
    for (const int rank : excluded) item(states_, rank).excluded = true;
    last_extension_ = deadline_after(timeout, deadline);
    // The rank that caused a timeout has been waited for already.
    const MaybeError failure = control.health().recorded();
    const int late =
        failure && failure->code() == Errc::timeout ? failure->culprit().value_or(-1) : -1;
    if (control.is_rank(late)) item(states_, late).deadline = now() + silence_limit_;
  }

  [[nodiscard]] bool is_excluded(int rank) const { return item(states_, rank).excluded; }

  void on_message(int rank, const ShrinkMessage& message) noexcept {
    State& state = item(states_, rank);
    // The rank cannot call `shrink` until its wait has ended, which may take a timeout of its own.
    if (message.is_waiting && now() < last_extension_) {
      state.deadline = std::max(state.deadline, now() + silence_limit_);
    }
    // Such a wait may also have ended just before this rank first asked, as a new leader does.
    if (!std::exchange(state.was_heard, true)) {
      state.deadline = std::max(state.deadline, std::min(now() + silence_limit_, last_extension_));
    }
    if (state.silent_since) {
      state.round_trip = now() - *state.silent_since;
      if (!is_silent(state)) slowest_answer_ = std::max(slowest_answer_, state.round_trip);
    }
    state.silent_since.reset();
    if (message.kind == ShrinkKind::withdrawn) {
      state.withdrawn = true;
    } else if (message.kind != ShrinkKind::absent) {
      state.present = true;
    }
  }

  void double_silence_limit() {
    silence_limit_ = std::min<std::chrono::milliseconds>(2 * silence_limit_, default_timeout);
  }

  /// Returns whether the rank may still take part, and pings it if that is due.
  [[gnu::cold]] bool expects(int rank) noexcept {
    if (rank == control_.rank()) return true;
    const State& state = item(states_, rank);
    if (control_.is_gone(rank) || state.withdrawn || state.excluded) return false;
    if (is_silent(state)) return false;
    // An overdue rank is pinged once more, since it may be present by now, or gone.
    const bool has_answered = state.pinged && !state.silent_since;
    if (has_answered && !state.present && *state.pinged > state.deadline) return false;
    if (!state.pinged || now() - *state.pinged >= ping_interval_ + backoff(state)) ping(rank);
    return true;
  }

  /// An excluded rank is pinged once, and has a moment to answer that it excludes this rank in
  /// turn. Returns whether that answer may still come.
  [[gnu::cold]] bool may_object(int rank) noexcept {
    if (control_.is_gone(rank)) return false;
    if (!item(states_, rank).pinged) ping(rank);
    const State& state = item(states_, rank);
    return state.silent_since && now() - *state.silent_since <= ping_interval_;
  }

  [[nodiscard]] bool is_slow(int rank) const noexcept {
    const State& state = item(states_, rank);
    return state.silent_since && now() - *state.silent_since > silence_limit_ / 4;
  }

 private:
  struct State {
    bool was_heard = false;
    bool present = false;
    bool withdrawn = false;
    bool excluded = false;
    std::optional<Clock::time_point> pinged;
    std::optional<Clock::time_point> silent_since;
    Clock::duration round_trip{};
    Clock::time_point deadline;  ///< By when the rank must have called `shrink`.
  };

  [[nodiscard]] Clock::time_point now() const { return control_.loop().now(); }

  /// If others are slow to answer too, the cause may be a backlog at this rank or an overloaded
  /// host.
  [[nodiscard]] bool is_silent(const State& state) const {
    const auto allowance = std::min<Clock::duration>(2 * slowest_answer_, default_timeout);
    return state.silent_since && now() - *state.silent_since > silence_limit_ + allowance;
  }

  /// Slow answers make pings rarer. At a fixed rate they would use up the CPU of an overloaded
  /// host, and the shrink would never end.
  [[nodiscard]] Clock::duration backoff(const State& state) const {
    if (state.silent_since) return *state.pinged - *state.silent_since + state.round_trip;
    return std::min<Clock::duration>(8 * state.round_trip, silence_limit_);
  }

  void ping(int rank) noexcept {
    State& state = item(states_, rank);
    state.pinged = now();
    if (!state.silent_since) state.silent_since = state.pinged;
    send_ping_(rank);
  }

  ControlPlane& control_;
  Function<void(int)> send_ping_;
  std::chrono::milliseconds ping_interval_ =
      std::chrono::milliseconds{200} + fan_in_time(control_.size());
  std::chrono::milliseconds silence_limit_{};
  Clock::duration slowest_answer_{};
  Clock::time_point last_extension_;  ///< No deadline is extended after this time.
  std::vector<State> states_;
};

}  // namespace ccl::inline v1::detail
