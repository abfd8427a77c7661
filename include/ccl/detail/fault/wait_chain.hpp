#pragma once

#include "status_query.hpp"

namespace ccl::inline v1::detail {

/// Follows the wait-for graph from one wait, across ranks and communicators, until it reaches a
/// rank that waits for nobody or finds a cycle. It points into the StatusQuery's answers, so it
/// must not outlive the callback that made it.
class WaitChain {
 public:
  struct Limits {
    /// Older answers do not count. This is by the event loop's clock.
    Clock::time_point not_before;
    /// How long a rank may take to answer. A wait in another call counts after half of this.
    Clock::duration answer_timeout;
    std::size_t max_hops;
    /// Whether the wait has lasted so long that a rank's other threads are not expected to end it.
    bool is_long = false;
  };

  /// What holds up the rank at the end of the chain.
  enum class End { unknown, left, too_far, silent, late, cycle, shrinking };

  /// Sends the queries that are missing. While the end is unknown, make a new chain later.
  [[gnu::cold]] WaitChain(const RankWait& start, const Limits& limits, StatusQuery& status_query,
                          const ControlPlane& control, const RelatedComms& related_comms) noexcept
      : control_{control}, related_comms_{related_comms}, limits_{limits}, start_{start} {
    visit(start);
    while (end_ == End::unknown) {
      const RankWait& wait = *hops_.back();
      blamed_ = &wait;
      if (is_own(wait) ? control.is_gone(wait.awaited) : wait.awaited_is_gone) {
        conclude(End::left, "has left");
      } else if (hops_.size() > limits.max_hops) {
        conclude(End::too_far, "may be waiting too");
      } else {
        const Clock::duration max_age = now() - limits.not_before;
        if (!follow(wait, status_query.ask(route(hops_.size()), {wait.in}, max_age))) return;
      }
    }
  }

  [[nodiscard]] End end() const { return end_; }

  [[nodiscard]] bool ends_in_joining() const {
    return hops_.back()->in.activity == Activity::joining;
  }

  /// Returns an error if the failure of a related communicator means that the wait can never end.
  [[nodiscard]] MaybeError related_failure() const noexcept {
    if (end_ == End::shrinking) return consequence(*cause_);
    if ((end_ != End::silent && end_ != End::late) || !is_in_job(*blamed_)) return {};
    // A late rank may still come, unless the others are about to go on without it.
    const MaybeError cause =
        related_comms_.timeout_by(blamed_->awaited_job_rank, end_ == End::late);
    return cause ? consequence(*cause) : cause;
  }

  /// Returns an error that needs no further work by the Attribution.
  [[nodiscard, gnu::cold]] Error to_error(std::chrono::milliseconds waited) const noexcept {
    if (cause_) return consequence(*cause_);
    const Attribution& names = control_.attribution();
    const Errc code = end_ == End::left ? Errc::peer_lost : Errc::timeout;
    bool crosses_comms = false;
    for (const RankWait* hop : hops_) crosses_comms = crosses_comms || !is_own(*hop);
    const std::string chain = describe_hops(waited, crosses_comms) + describe_lost_sender();
    if (!crosses_comms) {
      const int culprit = blamed_->awaited;
      return names.explain(rank_error(
          code, culprit, "{} {}{}", describe_rank(names.peer(culprit), culprit), finding_, chain));
    }
    const bool in_job = is_in_job(*blamed_);
    const std::optional<int> job_rank =
        in_job ? blamed_->awaited_job_rank : names.job_rank_of_process(blamed_->awaited_process);
    return {code,
            text("{}{} {}{}", blamed_->awaited_name, in_job ? " of the job" : "", finding_, chain),
            names.rank_of(job_rank), job_rank};
  }

  /// Other jobs' communicators in the cycle get no causes from this job, so they are told directly.
  void notify_other_jobs(StatusQuery& status_query, const Error& deadlock) const noexcept {
    for (std::size_t i = 1; i < hops_.size(); ++i) {
      if (is_in_job(*hops_[i]) || hops_[i]->communicator == hops_[i - 1]->communicator) continue;
      status_query.report_deadlock(route(i + 1), deadlock.what(), blamed_->awaited_process);
    }
  }

 private:
  using Waits = std::vector<const RankWait*>;

  static constexpr int max_branches_tried = 64;

  [[nodiscard, gnu::cold]] StatusQuery::Route route(std::size_t length) const noexcept {
    StatusQuery::Route out;
    for (std::size_t i = 0; i < length; ++i) {
      StatusQuery::extend(out, {hops_[i]->communicator, hops_[i]->rank, hops_[i]->awaited});
    }
    return out;
  }

  [[nodiscard]] Clock::time_point now() const { return control_.loop().now(); }
  [[nodiscard]] bool is_in_job(const RankWait& wait) const { return wait.job == start_.job; }
  [[nodiscard]] bool is_own(const RankWait& wait) const {
    return wait.communicator == start_.communicator;
  }

  /// Returns whether both waits are in collectives whose sequence numbers can be compared.
  static bool are_comparable(const RankWait& a, const RankWait& b) {
    return a.communicator == b.communicator && a.in.activity == b.in.activity &&
           !a.in.is_transfer() && !b.in.is_transfer();
  }

  [[nodiscard]] bool is_in_first_call(const RankWait& wait) const {
    return are_comparable(wait, start_) && wait.in.call.sequence == start_.in.call.sequence;
  }

  [[nodiscard]] Error consequence(const Error& cause) const {
    return control_.attribution().consequence(cause, start_.awaited_job_rank);
  }

  /// A chain that crosses communicators is described with job ranks.
  [[nodiscard, gnu::cold]] std::string describe_hops(std::chrono::milliseconds waited,
                                                     bool crosses_comms) const noexcept {
    constexpr std::size_t max_shown = 6;
    std::string out;
    for (std::size_t i = 0; i < hops_.size(); ++i) {
      if (i >= max_shown && i + 1 < hops_.size()) {
        if (i == max_shown) out += "; ...";
        continue;
      }
      const RankWait& hop = *hops_[i];
      const bool same = i > 0 && !crosses_comms && is_in_first_call(hop);
      out += text("; rank {} {} for rank {} in {}", crosses_comms ? hop.job_rank : hop.rank,
                  i == 0 ? text("has waited {}", duration_text(waited)).c_str() : "waits",
                  crosses_comms ? hop.awaited_job_rank : hop.awaited,
                  same ? "the same call" : hop.in.to_string().c_str());
      if (!crosses_comms) continue;
      (out += ", in ") += is_in_job(hop) ? hop.communicator_name.c_str() : "another communicator";
    }
    return out;
  }

  /// A wait for any source looks like a deadlock if the rank that should send has returned early.
  [[nodiscard, gnu::cold]] std::string describe_lost_sender() const noexcept {
    const std::optional<Departure> departure = control_.health().departures().host;
    const auto takes_any = [&](const RankWait* hop) { return hop->in.takes_any_source(); };
    if (end_ != End::cycle || !departure || find_in(hops_, takes_any) == nullptr) return {};
    for (const RankWait* hop : hops_) {
      if (!is_own(*hop)) return {};
    }
    return text("; rank {} has left, and may have been the sender", departure->rank);
  }

  [[nodiscard]] bool was_visited(const RankWait& wait) const {
    return nullptr != find_in(visited_, [&](const RankWait* seen) {
             return seen->communicator == wait.communicator && seen->rank == wait.rank &&
                    seen->awaited == wait.awaited;
           });
  }

  [[gnu::cold]] void visit(const RankWait& wait) noexcept {
    hops_.push_back(&wait);
    visited_.push_back(&wait);
  }

  [[gnu::cold]] void conclude(End end, std::string_view finding) noexcept {
    end_ = end;
    finding_ = finding;
  }

  /// Takes one step from `wait` to the rank that it waits for. Returns false if that rank's answer
  /// is still outstanding.
  [[gnu::cold]] bool follow(const RankWait& wait, const StatusQuery::Target& target) noexcept {
    const RankState& state = target.state;
    if (target.answered < limits_.not_before) {
      if (!target.silent_since || now() - *target.silent_since < limits_.answer_timeout)
        return false;
      const std::string addresses =
          is_own(wait) ? control_.addresses_of(wait.awaited) : wait.awaited_addresses;
      conclude(End::silent,
               addresses.empty()
                   ? "does not answer: it is stopped"
                   : text("does not answer at {}: it is stopped, or the network drops its packets",
                          addresses));
    } else if (find_blocking_shrink(state, wait)) {
      end_ = End::shrinking;
    } else if (const RankWait* next = blocking_wait(state, wait)) {
      for (const RankWait& other : state.waits) {
        if (&other == next || !has_lasted(other)) continue;
        branches_.push_back(&other);
        branch_depths_.push_back(count_of(hops_));
      }
      was_visited(*next) ? backtrack() : visit(*next);
    } else if (wait.in.activity == Activity::joining) {
      conclude(End::late, "has not finished joining");
    } else {
      if (is_in_job(wait)) cause_ = state.cause;
      conclude(End::late, state.latest_call.empty() ? "is late: it has made no such call yet"
                                                    : "is late: its latest call is ");
      finding_ += state.latest_call;
    }
    return true;
  }

  /// Returns whether the awaited rank cannot make the call until a `shrink` ends that needs this
  /// rank. The failure that led to that shrink is then the cause.
  bool find_blocking_shrink(const RankState& state, const RankWait& wait) noexcept {
    if (state.find_call(wait.in) != nullptr) return false;
    // A host call in the background lets this rank shrink, but a kernel may hold up its joining.
    const bool on_device = start_.in.activity == Activity::device;
    for (const PendingShrink& shrink : state.shrinks) {
      if (shrink.on_other_thread && !limits_.is_long) continue;
      cause_ = related_comms_.failure_behind(shrink, on_device);
      if (cause_) return true;
    }
    return false;
  }

  /// Returns the wait that keeps the awaited rank from doing its part in `wait`, or null.
  [[nodiscard]] const RankWait* blocking_wait(const RankState& state, const RankWait& wait) const {
    const RankWait* longest = nullptr;
    for (const RankWait& own : state.waits) {
      if (are_comparable(own, wait) && !comes_before(wait.in.call.sequence, own.in.call.sequence)) {
        return &own;
      }
      if (longest == nullptr || own.since < longest->since) longest = &own;
    }
    return longest != nullptr && has_lasted(*longest) ? longest : nullptr;
  }

  [[nodiscard]] bool has_lasted(const RankWait& wait) const {
    return Clock::now() - wait.since >= limits_.answer_timeout / 2;
  }

  /// A wait in the background holds up no other call, so a cycle is a deadlock only if no other
  /// wait leads out of it.
  [[gnu::cold]] void backtrack() noexcept {
    if (first_cycle_.empty()) first_cycle_ = Waits(hops_);
    while (!branches_.empty() && was_visited(*branches_.back())) {
      branches_.pop_back();
      branch_depths_.pop_back();
    }
    if (branches_.empty() || ++branches_tried_ > max_branches_tried) return blame_cycle();
    while (count_of(hops_) > branch_depths_.back()) hops_.pop_back();
    visit(*branches_.back());
  }

  /// Blames the first rank in the cycle that is in a different call from this rank.
  void blame_cycle() noexcept {
    hops_.swap(first_cycle_);
    std::size_t different = 1;
    while (different < hops_.size() && is_in_first_call(*hops_[different])) ++different;
    const bool found = different < hops_.size();
    blamed_ = hops_[found ? different - 1 : 0];
    conclude(End::cycle, found || hops_.size() == 1
                             ? "is in a deadlock"
                             : "is in the same call, but data does not get through");
  }

  const ControlPlane& control_;
  const RelatedComms& related_comms_;
  Limits limits_;
  const RankWait& start_;
  Waits hops_;
  Waits visited_;
  Waits first_cycle_;
  /// The other waits of ranks in the chain, and how many hops come before each.
  Waits branches_;
  std::vector<int> branch_depths_;
  int branches_tried_ = 0;
  const RankWait* blamed_ = nullptr;  ///< The hop whose awaited rank is at fault.
  End end_ = End::unknown;
  std::string finding_;
  MaybeError cause_;  ///< The failure that the rank at the end is handling.
};

}  // namespace ccl::inline v1::detail
