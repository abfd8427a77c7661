#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <string>
#include <vector>

#include "../control/card.hpp"
#include "inquiry.hpp"

namespace ccl::inline v1::detail {

/// Follows a wait from rank to rank, to the one that waits for nobody.
class Trail {
 public:
  struct Limits {
    /// Older answers do not count.
    Clock::time_point fresh;
    /// How long a rank may take to answer, and how long a wait in another call must have lasted
    /// to excuse it.
    Clock::duration patience;
    std::size_t hops;
  };

  /// Sends the questions that are missing. Make another when answers have come.
  [[gnu::cold]] Trail(const Wait& start, const Limits& limits, Inquiry& inquiry,
                      const ControlPlane& control, const std::vector<Card>& cards)
      : control_{control}, cards_{cards}, limits_{limits}, hops_{{control.rank(), start}} {
    while (finding_.empty()) {
      const Wait wait = hops_.back().wait;
      culprit_ = wait.awaited;
      if (control.is_gone(culprit_)) {
        finding_ = " has left";
      } else if (hops_.size() > limits.hops) {
        finding_ = " may be waiting too";
      } else if (!follow(inquiry.ask(culprit_, {wait.in}, Clock::now() - limits.fresh), wait)) {
        return;
      }
    }
  }

  [[nodiscard]] bool has_ended() const { return !finding_.empty(); }
  [[nodiscard]] bool is_circle() const { return is_circle_; }
  [[nodiscard]] int culprit() const { return culprit_; }

  [[nodiscard, gnu::cold]] std::string to_string(std::chrono::milliseconds waited) const {
    constexpr std::size_t most_shown = 6;
    const Hop& first = hops_.front();
    std::string out = text(describe_rank(card().peer, culprit_), finding_, "; rank ", first.rank,
                           " has waited ", duration_text(waited), " for rank ", first.wait.awaited,
                           " in ", first.wait.in.to_string());
    for (std::size_t i = 1; i < hops_.size(); ++i) {
      if (i >= most_shown && i + 1 < hops_.size()) {
        if (i == most_shown) out += "; ...";
        continue;
      }
      const Wait& wait = hops_[i].wait;
      out += text("; rank ", hops_[i].rank, " waits for rank ", wait.awaited, " in ",
                  is_alike(wait, first.wait) ? "the same call" : wait.in.to_string());
    }
    return out;
  }

 private:
  struct Hop {
    int rank;
    Wait wait;
  };

  static bool is_alike(const Wait& a, const Wait& b) {
    return a.in.activity == b.in.activity && !a.in.is_transfer() && !b.in.is_transfer() &&
           a.in.call.sequence == b.in.call.sequence;
  }

  [[nodiscard]] const Card& card() const { return cards_[static_cast<std::size_t>(culprit_)]; }

  /// A rank may be passed again by another of its waits, which can lead out of the circle.
  [[nodiscard]] bool has_followed(const Wait& wait) const {
    return std::any_of(hops_.begin(), hops_.end(), [&](const Hop& hop) {
      return hop.rank == culprit_ && hop.wait.awaited == wait.awaited;
    });
  }

  /// False while the rank may yet answer.
  bool follow(const Inquiry::Contact& contact, const Wait& wait) {
    if (contact.answered < limits_.fresh) {
      if (!contact.silent_since || Clock::now() - *contact.silent_since < limits_.patience)
        return false;
      const bool near = are_near(card().peer, cards_[static_cast<std::size_t>(hops_[0].rank)].peer);
      finding_ = near || control_.mailbox_of(culprit_) != nullptr
                     ? " does not answer: it is stopped"
                     : text(" does not answer at ", control_.addresses_of(culprit_),
                            ": it is stopped, or the network drops its packets");
    } else if (const Wait* next = excuse(contact.answer, wait)) {
      if (has_followed(*next)) {
        blame_odd_one();
      } else {
        hops_.push_back({culprit_, *next});
      }
    } else if (wait.in.activity == Activity::joining) {
      finding_ = " has not finished joining";
    } else if (contact.answer.latest.empty()) {
      finding_ = " is late: it has made no such call yet";
    } else {
      finding_ = " is late: its latest call is " + contact.answer.latest.front().to_string();
    }
    return true;
  }

  /// The wait that keeps a rank from doing its part in `wait`.
  [[nodiscard]] const Wait* excuse(const Answer& answer, const Wait& wait) const {
    const Wait* longest = nullptr;
    for (const Wait& own : answer.waits) {
      if (own.in.activity == wait.in.activity && !own.in.is_transfer() && !wait.in.is_transfer() &&
          !comes_before(wait.in.call.sequence, own.in.call.sequence)) {
        return &own;
      }
      if (longest == nullptr || own.since < longest->since) longest = &own;
    }
    const bool long_enough =
        longest != nullptr && Clock::now() - longest->since >= limits_.patience / 2;
    return long_enough ? longest : nullptr;
  }

  /// In a circle, the first rank that is in another call than this one.
  void blame_odd_one() {
    is_circle_ = true;
    const auto odd = std::find_if(hops_.begin() + 1, hops_.end(), [&](const Hop& hop) {
      return !is_alike(hop.wait, hops_.front().wait);
    });
    culprit_ = odd != hops_.end() ? odd->rank : hops_.front().wait.awaited;
    finding_ = odd != hops_.end() || hops_.size() == 1
                   ? " is in a deadlock"
                   : " is in the same call, but data does not get through";
  }

  const ControlPlane& control_;
  const std::vector<Card>& cards_;
  Limits limits_;
  std::vector<Hop> hops_;
  int culprit_ = 0;
  bool is_circle_ = false;
  std::string finding_;
};

}  // namespace ccl::inline v1::detail
