#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "status_query.hpp"

namespace ccl::inline v1::detail {

/// Follows a wait from rank to rank and across communicators, to the rank that waits for nobody.
class WaitChain {
 public:
  struct Limits {
    /// Older answers do not count. By the control thread's clock.
    Clock::time_point fresh;
    /// How long a rank may take to answer, and how long a wait in another call must have lasted
    /// to excuse it.
    Clock::duration patience;
    std::size_t hops;
    /// Whether the wait has lasted so long that a rank's other threads are not counted on.
    bool is_long = false;
  };

  enum class End { unknown, left, too_far, silent, late, circle, shrinking };

  /// Sends the questions that are missing. Make another when answers have come.
  [[gnu::cold]] WaitChain(const RankWait& start, const Limits& limits, StatusQuery& status_query,
                          const ControlPlane& control, const RelatedComms& related_comms)
      : control_{control}, related_comms_{related_comms}, limits_{limits}, hops_{start} {
    followed_.push_back(start);
    while (end_ == End::unknown) {
      const RankWait wait = hops_.back();
      blamed_ = hops_.size() - 1;
      if (is_own(wait) ? control.is_gone(wait.awaited) : wait.awaited_is_gone) {
        conclude(End::left, " has left");
      } else if (hops_.size() > limits.hops) {
        conclude(End::too_far, " may be waiting too");
      } else if (!follow(status_query.ask(route(hops_.size()), {wait.in}, now() - limits.fresh),
                         wait)) {
        return;
      }
    }
  }

  [[nodiscard]] End end() const { return end_; }

  [[nodiscard]] bool ends_in_joining() const {
    return hops_.back().in.activity == Activity::joining;
  }

  /// Set if a failure in a related communicator means that the wait cannot end.
  [[nodiscard, gnu::cold]] MaybeError doom() const {
    if (end_ == End::shrinking) return consequence(*cause_);
    if ((end_ != End::silent && end_ != End::late) || !is_of_job(blamed())) return {};
    // A late rank may still come, unless the others are about to go on without it.
    const MaybeError cause =
        related_comms_.timeout_by(blamed().awaited_job_rank, end_ == End::late);
    return cause ? consequence(*cause) : cause;
  }

  /// Explained already.
  [[nodiscard, gnu::cold]] Error to_error(std::chrono::milliseconds waited) const {
    if (cause_) return consequence(*cause_);
    const Attribution& names = control_.attribution();
    const Errc code = end_ == End::left ? Errc::peer_lost : Errc::timeout;
    const auto own = [this](const RankWait& hop) { return is_own(hop); };
    if (std::all_of(hops_.begin(), hops_.end(), own)) {
      const int culprit = blamed().awaited;
      return names.explain({code,
                            text("{}{}{}", describe_rank(names.peer(culprit), culprit), finding_,
                                 chain(waited, false)),
                            culprit});
    }
    const std::optional<int> in_job = is_of_job(blamed())
                                          ? blamed().awaited_job_rank
                                          : names.job_rank_in(blamed().awaited_process);
    return {code,
            text("{}{}{}{}", blamed().awaited_name, is_of_job(blamed()) ? " of the job" : "",
                 finding_, chain(waited, true)),
            names.rank_of(in_job), in_job};
  }

  /// The communicators of other jobs that are in the circle would hear of no cause.
  [[gnu::cold]] void tell_other_jobs(StatusQuery& status_query, const Error& verdict) const {
    for (std::size_t i = 1; end_ == End::circle && i < hops_.size(); ++i) {
      if (!is_of_job(hops_[i]) && hops_[i].communicator != hops_[i - 1].communicator)
        status_query.report_deadlock(route(i + 1), verdict.what(), blamed().awaited_process);
    }
  }

 private:
  /// Another wait of a rank on the trail, which would come after so many hops.
  struct Branch {
    std::size_t depth;
    RankWait wait;
  };

  static constexpr int max_branches_tried = 64;

  [[nodiscard]] StatusQuery::Route route(std::size_t hops) const {
    StatusQuery::Route legs;
    for (const RankWait& hop : std::span{hops_}.first(hops))
      StatusQuery::extend(legs, {hop.communicator, hop.rank, hop.awaited});
    return legs;
  }

  [[nodiscard]] Clock::time_point now() const { return control_.loop().now(); }
  [[nodiscard]] const RankWait& blamed() const { return hops_[blamed_]; }
  [[nodiscard]] bool is_of_job(const RankWait& wait) const { return wait.job == hops_[0].job; }
  [[nodiscard]] bool is_own(const RankWait& wait) const {
    return wait.communicator == hops_[0].communicator;
  }

  static bool is_alike(const RankWait& a, const RankWait& b) {
    return a.communicator == b.communicator && a.in.activity == b.in.activity &&
           !a.in.is_transfer() && !b.in.is_transfer() && a.in.call.sequence == b.in.call.sequence;
  }

  [[nodiscard]] Error consequence(const Error& cause) const {
    return control_.attribution().consequence(cause, hops_[0].awaited_job_rank);
  }

  /// `across` communicators, ranks have their numbers in the job.
  [[nodiscard]] std::string chain(std::chrono::milliseconds waited, bool across) const {
    constexpr std::size_t max_shown = 6;
    std::string out;
    for (std::size_t i = 0; i < hops_.size(); ++i) {
      if (i >= max_shown && i + 1 < hops_.size()) {
        if (i == max_shown) out += "; ...";
        continue;
      }
      const RankWait& hop = hops_[i];
      const bool same = i > 0 && !across && is_alike(hop, hops_[0]);
      out += text("; rank {}{} for rank {} in {}", across ? hop.job_rank : hop.rank,
                  i == 0 ? " has waited " + duration_text(waited) : " waits",
                  across ? hop.awaited_job_rank : hop.awaited,
                  same ? "the same call" : hop.in.to_string());
      if (across)
        out += ", in " + (is_of_job(hop) ? hop.communicator_name : "another communicator");
    }
    return out;
  }

  [[nodiscard]] bool has_followed(const RankWait& wait) const {
    return std::any_of(followed_.begin(), followed_.end(), [&](const RankWait& hop) {
      return hop.communicator == wait.communicator && hop.rank == wait.rank &&
             hop.awaited == wait.awaited;
    });
  }

  void conclude(End end, std::string finding) {
    end_ = end;
    finding_ = std::move(finding);
  }

  /// False while the rank may yet answer.
  bool follow(const StatusQuery::Contact& contact, const RankWait& wait) {
    const Answer& answer = contact.answer;
    if (contact.answered < limits_.fresh) {
      if (!contact.silent_since || now() - *contact.silent_since < limits_.patience) return false;
      const std::string addresses =
          is_own(wait) ? control_.addresses_of(wait.awaited) : wait.awaited_addresses;
      conclude(End::silent,
               addresses.empty()
                   ? " does not answer: it is stopped"
                   : text(" does not answer at {}: it is stopped, or the network drops its packets",
                          addresses));
    } else if (MaybeError mended = shrink_in_the_way(answer, wait)) {
      cause_ = std::move(mended);
      conclude(End::shrinking, {});
    } else if (const RankWait* next = excuse(answer, wait)) {
      for (const RankWait& other : answer.waits) {
        if (&other != next && has_lasted(other)) branches_.push_back({hops_.size(), other});
      }
      has_followed(*next) ? leave_circle() : go_on(*next);
    } else if (wait.in.activity == Activity::joining) {
      conclude(End::late, " has not finished joining");
    } else {
      if (is_of_job(wait)) cause_ = answer.cause;
      conclude(End::late, answer.latest.empty()
                              ? " is late: it has made no such call yet"
                              : " is late: its latest call is " + answer.latest[0].to_string());
    }
    return true;
  }

  /// If the rank cannot make the call until a `shrink` ends that needs this rank, what that is for.
  [[nodiscard]] MaybeError shrink_in_the_way(const Answer& answer, const RankWait& wait) const {
    if (answer.counterpart_of(wait.in) != nullptr) return {};
    // A host call in the background lets this rank shrink, but a kernel may hold up its joining.
    const bool on_device = hops_[0].in.activity == Activity::device;
    for (const PendingShrink& shrink : answer.shrinks) {
      if (shrink.on_other_thread && !limits_.is_long) continue;
      if (MaybeError cause = related_comms_.awaited_in(shrink, on_device)) return cause;
    }
    return {};
  }

  /// The wait that keeps a rank from doing its part in `wait`.
  [[nodiscard]] const RankWait* excuse(const Answer& answer, const RankWait& wait) const {
    const RankWait* longest = nullptr;
    for (const RankWait& own : answer.waits) {
      if (own.communicator == wait.communicator && own.in.activity == wait.in.activity &&
          !own.in.is_transfer() && !wait.in.is_transfer() &&
          !comes_before(wait.in.call.sequence, own.in.call.sequence)) {
        return &own;
      }
      if (longest == nullptr || own.since < longest->since) longest = &own;
    }
    return longest != nullptr && has_lasted(*longest) ? longest : nullptr;
  }

  [[nodiscard]] bool has_lasted(const RankWait& wait) const {
    return Clock::now() - wait.since >= limits_.patience / 2;
  }

  void go_on(const RankWait& wait) {
    hops_.push_back(wait);
    followed_.push_back(wait);
  }

  /// A wait in the background holds up no other call, so a circle is a deadlock only if no other
  /// wait leads out of it.
  void leave_circle() {
    if (first_circle_.empty()) first_circle_ = hops_;
    while (!branches_.empty() && has_followed(branches_.back().wait)) branches_.pop_back();
    if (branches_.empty() || ++branches_tried_ > max_branches_tried) {
      hops_ = first_circle_;
      return blame_odd_one();
    }
    hops_.resize(branches_.back().depth);
    go_on(branches_.back().wait);
  }

  /// In a circle, the first rank that is in another call than this one.
  void blame_odd_one() {
    const auto odd = std::find_if(hops_.begin() + 1, hops_.end(), [&](const RankWait& hop) {
      return !is_alike(hop, hops_.front());
    });
    blamed_ = odd != hops_.end() ? static_cast<std::size_t>(odd - hops_.begin()) - 1 : 0;
    conclude(End::circle, odd != hops_.end() || hops_.size() == 1
                              ? " is in a deadlock"
                              : " is in the same call, but data does not get through");
  }

  const ControlPlane& control_;
  const RelatedComms& related_comms_;
  Limits limits_;
  std::vector<RankWait> hops_;
  std::vector<RankWait> followed_;
  std::vector<Branch> branches_;
  int branches_tried_ = 0;
  std::vector<RankWait> first_circle_;
  /// The hop whose awaited rank is at fault.
  std::size_t blamed_ = 0;
  End end_ = End::unknown;
  std::string finding_;
  /// The failure that the rank at the end is dealing with.
  MaybeError cause_;
};

}  // namespace ccl::inline v1::detail
