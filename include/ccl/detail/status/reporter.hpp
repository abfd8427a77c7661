#pragma once

#include "../fault/journal.hpp"
#include "../fault/related_comms.hpp"
#include "monitor.hpp"
#include "report.hpp"
#include "survey.hpp"

namespace ccl::inline v1::detail {

/// Makes a rank's report from what its communicators keep in any case. Only the control thread
/// uses it.
class Reporter {
 public:
  struct Source {
    const ControlPlane& control;
    const RelatedComms& related_comms;
    const Journals& journals;
    const Monitor& monitor;
    Survey& survey;

    /// It is false while the ranks join, and once a communicator has been left or replaced.
    [[nodiscard]] bool is_in_use() const {
      return !control.loop().has_ended() && related_comms.is_active();
    }
  };

  explicit Reporter(const WaitTotals& totals) : totals_{totals} {}

  /// A communicator and its splits, oldest first.
  std::list<Source> sources;

  [[nodiscard]] const Source* find(std::uint64_t communicator) const noexcept {
    return find_in(sources, [communicator](const Source& one) {
      return one.control.attribution().id() == communicator && !one.control.loop().has_ended();
    });
  }

  [[nodiscard, gnu::cold]] Bytes report(const Source& asked) const noexcept {
    RankReport report{asked.control.rank(), asked.related_comms.waits()};
    // A send or a receive in the background holds nothing up. A collective passes its wait on.
    erase_where(report.waits, [this](const RankWait& wait) {
      return wait.in.is_transfer() && is_in_background(wait);
    });
    for (const RankWait& wait : report.waits)
      report.is_blocked = report.is_blocked || !is_in_background(wait);
    const Source& latest = called_last(asked);
    const Attribution& names = latest.control.attribution();
    report.latest_call = latest.journals.find(latest.monitor.latest_activity());
    report.latest_communicator = names.name();
    if (const int peer = latest.monitor.awaited(); peer != Monitor::nobody) {
      report.awaited = peer < 0 ? peer : names.job_rank(peer);
      report.awaited_for = Clock::now() - latest.monitor.awaited_since();
    }
    report.failure = asked.control.health().recorded();
    if (!report.failure) report.failure = latest.control.health().recorded();
    report.excluded_in_shrink = asked.related_comms.excluded_in_shrink();
    for (const int rank : neighbours(asked.control.rank(), asked.control.size())) {
      if (asked.control.is_gone(rank)) report.gone.push_back(rank);
    }
    add_totals(report);
    return pack(report);
  }

 private:
  static constexpr std::size_t max_totals = 64;

  /// A communicator in which a thread is waiting comes first.
  [[nodiscard]] const Source& called_last(const Source& otherwise) const {
    const auto order = [](const Source& source) {
      return std::pair{source.monitor.awaited() != Monitor::nobody, source.monitor.latest_call()};
    };
    const Source* latest = &otherwise;
    for (const Source& source : sources) {
      if (order(source) > order(*latest) && source.is_in_use()) latest = &source;
    }
    return *latest;
  }

  /// Returns whether this is a host call for which no thread waits.
  [[nodiscard]] bool is_in_background(const RankWait& wait) const {
    const Source* const source = find(wait.communicator);
    return source != nullptr && wait.in.is_on_host() && !source->monitor.has_waiter();
  }

  void add_totals(RankReport& report) const {
    report.span = Clock::now() - totals_.since;
    const int any_source = count_of(totals_.by_job_rank) - 1;
    for (int rank = 0; rank <= any_source; ++rank) {
      const Clock::duration waited{item(totals_.by_job_rank, rank).load(std::memory_order_relaxed)};
      report.waited += waited;
      if (waited.count() == 0 || rank == any_source) continue;
      if (report.totals.size() < max_totals) {
        report.totals.push_back({rank, waited});
        continue;
      }
      RankReport::Total* least = report.totals.data();
      for (RankReport::Total& total : report.totals) {
        if (total.waited < least->waited) least = &total;
      }
      if (least->waited < waited) *least = {rank, waited};
    }
  }

  const WaitTotals& totals_;
};

}  // namespace ccl::inline v1::detail
