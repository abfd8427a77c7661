#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "../../bytes.hpp"
#include "../../error.hpp"
#include "../util/codec.hpp"
#include "../util/deadline.hpp"
#include "../util/text.hpp"
#include "peer_info.hpp"
#include "rendezvous_wire.hpp"

namespace ccl::inline v1::detail {

/// The root's record of one communicator in the making: who came, what came of it, and who has
/// been told. It does no I/O and reads no clock.
///
/// Ranks in the root's own process, its hosts, are told last: once told they may exit, and take
/// the root with them.
class RootSession {
 public:
  /// `reusable` means that another meeting of the same name may follow.
  RootSession(const JoinRequest& first, bool reusable, Clock::time_point now)
      : reusable_{reusable},
        first_rank_{first.rank},
        size_{first.size},
        sites_(static_cast<std::size_t>(first.size)),
        progress_{now} {}

  /// False if the request is not for this meeting, but for one after it.
  [[gnu::cold]] bool enrol(JoinRequest join, bool is_host, Clock::time_point now) {
    const auto rank = static_cast<std::size_t>(join.rank);
    if (rank < sites_.size() && sites_[rank].taken) {
      if (sites_[rank].nonce == join.nonce) return true;
      if (failure_ && reusable_ && sites_[rank].thread == join.thread) return false;
    }
    if (decided() && !failure_) return false;

    // News of a death is not held back for the sake of latecomers.
    if (failure_ != Errc::peer_lost) progress_ = now;
    if (join.timeout.count() > 0) timeout_ = std::min(timeout_, join.timeout);
    if (is_host && host_ < 0) host_ = join.rank;
    ++arrivals_;
    if (join.size > static_cast<int>(sites_.size()))
      sites_.resize(static_cast<std::size_t>(join.size));
    if (const MaybeError objection = objection_to(join)) fail(*objection, now);

    if (sites_[rank].taken) return true;
    const auto same_site = [&](const Maker& maker) { return maker.site == join.site; };
    if (makers_.size() < max_makers && std::none_of(makers_.begin(), makers_.end(), same_site)) {
      makers_.push_back({join.rank, std::move(join.site)});
    }
    sites_[rank] = {join.nonce, join.thread, std::move(join.origin), std::move(join.offer),
                    true,       is_host};
    ++taken_;
    ++(is_host ? untold_hosts_ : untold_others_);
    if (!decided() && taken_ == sites_.size()) complete();
    return true;
  }

  /// `rank` has been told the outcome, or is gone.
  [[gnu::cold]] void leave(int rank, Clock::time_point now) {
    if (!decided()) {
      fail({Errc::peer_lost, text("rank {} was lost while the ranks were joining", rank), rank},
           now);
    }
    Site& site = sites_[static_cast<std::size_t>(rank)];
    if (std::exchange(site.told, true)) return;
    --(site.is_host ? untold_hosts_ : untold_others_);
    if (!failure_) progress_ = now;
  }

  [[gnu::cold]] void check_timeout(Clock::time_point now) {
    if (decided() || now < deadline_after(timeout_, progress_)) return;
    fail(absence(timeout_), now);
  }

  /// The first cause stands.
  [[gnu::cold]] void fail(const Error& error, Clock::time_point now) {
    if (decided()) return;
    outcome_ = failure_reply(error);
    failure_ = error.code();
    progress_ = now;
  }

  /// Who is late, the first time that it is worth saying. Otherwise empty.
  [[gnu::cold]] std::string take_warning(Clock::time_point now) {
    if (decided() || now < progress_ + quiet_time(timeout_) || std::exchange(warned_, true)) {
      return {};
    }
    return absence(quiet_time(timeout_)).what();
  }

  [[nodiscard]] bool decided() const { return !outcome_.empty(); }

  /// The frame that every rank gets.
  [[nodiscard]] ByteView outcome() const { return outcome_; }

  /// A rank that lives in the root's process, or -1.
  [[nodiscard]] int host() const { return host_; }

  /// The shortest that any rank asked for.
  [[nodiscard]] std::chrono::milliseconds timeout() const { return timeout_; }

  [[nodiscard]] bool may_tell_hosts(Clock::time_point now) const {
    return decided() && ((untold_others_ == 0 && !expects_more()) || now >= progress_ + hold());
  }

  /// Whether every rank that came, or may yet be expected to, has been told.
  [[nodiscard]] bool all_told() const {
    return untold_others_ + untold_hosts_ == 0 &&
           (reusable_ ? !expects_more() : taken_ == sites_.size());
  }

  /// Whether those still untold have had their chance.
  [[nodiscard]] bool stale(Clock::time_point now) const {
    return decided() && now >= progress_ + memory();
  }

  /// When the mere passing of time next changes an answer.
  [[nodiscard]] Clock::time_point next_change(Clock::time_point now) const {
    if (!decided()) {
      return warned_ ? deadline_after(timeout_, progress_) : progress_ + quiet_time(timeout_);
    }
    return progress_ + (now < progress_ + hold() ? hold() : memory());
  }

 private:
  struct Site {
    Key nonce{};
    std::uint64_t thread = 0;
    std::string origin;
    Bytes offer;
    bool taken = false;
    bool is_host = false;
    bool told = false;
  };

  /// The first rank that came from a call site.
  struct Maker {
    int rank;
    CallSite site;
  };
  static constexpr std::size_t max_makers = 64;

  /// Ranks that are still dialling should hear of a failure, unless it is that they never came.
  [[nodiscard]] bool expects_more() const {
    return taken_ < sites_.size() && failure_ != Errc::timeout;
  }

  /// How long hosts wait for the others to be told. Longer than a rank's pause between dials.
  [[nodiscard]] std::chrono::milliseconds hold() const {
    return std::chrono::milliseconds{failure_ ? 500 : 2000} + std::chrono::milliseconds{size_ / 8};
  }

  /// How long the outcome is kept. A failure must not linger where it would meet a new attempt.
  [[nodiscard]] std::chrono::milliseconds memory() const {
    if (failure_ && (reusable_ || arrivals_ >= sites_.size())) return hold();
    return hold() + std::min(timeout_, std::chrono::milliseconds{30'000});
  }

  [[nodiscard, gnu::cold]] MaybeError objection_to(const JoinRequest& join) const {
    const Site& site = sites_[static_cast<std::size_t>(join.rank)];
    if (join.withdrawal) return could_not_join(join.rank, *join.withdrawal);
    if (join.size != size_) {
      return Error{
          Errc::mismatch,
          text("the ranks disagree on their number: rank {} has size {} and rank {} has size {}",
               first_rank_, size_, join.rank, join.size),
          std::max(first_rank_, join.rank)};
    }
    for (const Maker& maker : makers_) {
      if (!maker.site.is_crossed_with(join.site)) continue;
      return Error{Errc::mismatch,
                   text("the ranks seem to make different communicators: rank {} at {} and rank {} "
                        "at {}; give each communicator a Config::name, and make them in the same "
                        "order on every rank",
                        maker.rank, maker.site.to_string(), join.rank, join.site.to_string()),
                   std::max(maker.rank, join.rank)};
    }
    if (!site.taken) return std::nullopt;
    return Error{Errc::mismatch,
                 text("rank {} is claimed twice: by {} and by {}{}", join.rank,
                      site.origin.substr(0, 100), join.origin.substr(0, 100),
                      site.origin == join.origin
                          ? "; communicators that are made at once need a Config::name each"
                          : ""),
                 join.rank};
  }

  [[nodiscard, gnu::cold]] Error absence(std::chrono::milliseconds waited) const {
    constexpr std::size_t max_named = 16;
    const std::size_t missing = sites_.size() - taken_;
    std::string names;
    int first = -1;
    for (std::size_t rank = 0, named = 0; rank < sites_.size() && named < max_named; ++rank) {
      if (sites_[rank].taken) continue;
      if (named++ == 0) first = static_cast<int>(rank);
      names += text("{}{}", names.empty() ? "" : ", ", rank);
    }
    if (missing > max_named) names += text(" and {} more", missing - max_named);
    return {Errc::timeout,
            text("{}{} did not join within {}; {} of {} did", missing == 1 ? "rank " : "ranks ",
                 names, duration_text(waited), taken_, size_),
            first};
  }

  [[gnu::cold]] void complete() {
    Encoder table;
    table.value(RootReply::table);
    for (Site& site : sites_) table.bytes(std::exchange(site.offer, {}));
    outcome_ = table.take();
  }

  bool reusable_;
  int first_rank_;
  int size_;
  std::vector<Site> sites_;
  std::vector<Maker> makers_;
  bool warned_ = false;
  Clock::time_point progress_;
  std::chrono::milliseconds timeout_ = std::chrono::milliseconds::max();
  int host_ = -1;
  std::size_t arrivals_ = 0;  ///< Counts both claimants of one number.
  std::size_t taken_ = 0;
  std::size_t untold_hosts_ = 0;
  std::size_t untold_others_ = 0;
  Bytes outcome_;
  std::optional<Errc> failure_;
};

}  // namespace ccl::inline v1::detail
