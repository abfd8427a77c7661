#pragma once

#include <ccl/detail/os/identity.hpp>
#include <ccl/detail/os/random.hpp>
#include <ccl/detail/socket/connection.hpp>
#include <list>
#include <memory>

#include "discovery.hpp"

namespace status {

/// Has each local rank report, and the first of each job survey the rest.
class Collector {
 public:
  static std::vector<Job> collect(const std::vector<LocalRank>& ranks) {
    Collector collector;
    for (const LocalRank& rank : ranks) {
      if (ring(rank, collector.number_)) collector.locals_.push_back({rank});
    }
    if (!collector.locals_.empty()) collector.run();
    return collector.finish();
  }

 private:
  struct Local {
    LocalRank rank;
    bool has_answered = false;
  };

  struct Caller {
    std::optional<Connection> connection;
    bool has_greeted = false;
    Job* job = nullptr;
    bool surveys = false;
  };

  static constexpr std::chrono::milliseconds check_interval{5};
  /// A tracer stops a process for moments, so even a stopped one gets this long.
  static constexpr std::chrono::milliseconds stopped_timeout{100};
  static constexpr std::chrono::milliseconds flood_time{250};
  static constexpr std::chrono::milliseconds answer_timeout{650};
  static constexpr std::size_t max_asked_directly = 16;
  static constexpr std::size_t max_frame = std::size_t{1} << 20;
  static constexpr int max_job_size = 1 << 20;

  template <class T>
  static T value_of(ccl::Result<T> result) {
    if (!result) throw ccl::Error{result.error()};
    return std::move(*result);
  }

  void run() {
    const Clock::time_point start = Clock::now();
    const Watch watch =
        loop_->watch(listener_.socket.get(), EPOLLIN, [this](std::uint32_t) { accept(); });
    const Timer direct = loop_->after(flood_time, [this] { ask_the_missing(); });
    const Timer check = loop_->every(check_interval, [this, start] {
      const Clock::duration elapsed = Clock::now() - start;
      if (elapsed >= answer_timeout || is_complete(elapsed >= stopped_timeout)) loop_->stop();
    });
    loop_->run();
  }

  void accept() {
    SocketAttempt attempt = accept_from(listener_.socket.get());
    if (!attempt.socket || !peer_is_same_user(attempt.socket.get())) return;
    Caller& caller = callers_.emplace_back();
    const auto on_frame = [this, &caller](ccl::ByteView frame) {
      Decoder in{frame};
      if (!std::exchange(caller.has_greeted, true)) return on_greeting(caller, in);
      if (caller.job == nullptr) return;
      in.value<StatusFrame>() == StatusFrame::member ? on_member(*caller.job, in)
                                                     : on_report(*caller.job, in);
      // Its own report is all that it sends, and a host may have more ranks than descriptors.
      if (!caller.surveys) caller.connection.reset();
    };
    caller.connection.emplace(*loop_, std::move(attempt.socket), max_frame, on_frame, [] {});
  }

  Job& add_job(std::int64_t family, std::uint64_t communicator, int size) {
    Job& job = jobs_.emplace_back();
    job.family = family;
    job.communicator = communicator;
    job.ranks.resize(static_cast<std::size_t>(std::min(size, max_job_size)));
    for (int rank = 0; rank < count_of(job.ranks); ++rank)
      item(job.ranks, rank).member = {rank, -1};
    return job;
  }

  void on_greeting(Caller& caller, Decoder& in) {
    StatusGreeting greeting;
    if (!unpack(in, greeting)) return;
    Local* const local = find_in(locals_, [&](const Local& one) {
      return one.rank.marker.family == greeting.family &&
             one.rank.marker.job_rank == greeting.job_rank;
    });
    if (local == nullptr) return;
    local->has_answered = true;
    if (greeting.size <= 0) return;
    caller.job =
        find_in(jobs_, [&](const Job& job) { return job.communicator == greeting.communicator; });
    if (caller.job == nullptr) {
      caller.job = &add_job(greeting.family, greeting.communicator, greeting.size);
      caller.job->name = greeting.name;
      caller.surveys = true;
      caller.connection->send(pack(std::vector<int>{}));
    }
  }

  static Rank* find_rank(Job& job, int rank) {
    return rank >= 0 && rank < count_of(job.ranks) ? &item(job.ranks, rank) : nullptr;
  }

  static void on_member(Job& job, Decoder& in) {
    StatusMember member;
    Rank* const rank = unpack(in, member) ? find_rank(job, member.rank) : nullptr;
    if (rank == nullptr) return;
    member.is_gone = member.is_gone || rank->member.is_gone;
    rank->member = std::move(member);
  }

  static void on_report(Job& job, Decoder& in) {
    RankReport report;
    Rank* const rank = unpack(in, report) ? find_rank(job, report.rank) : nullptr;
    if (rank == nullptr) return;
    for (const int neighbour : report.gone) {
      if (Rank* const gone = find_rank(job, neighbour)) gone->member.is_gone = true;
    }
    rank->report = std::move(report);
    rank->reported_at = Clock::now();
  }

  static bool is_missing(const Rank& rank) {
    return !rank.report && !rank.member.is_gone && !rank.is_stopped;
  }

  void ask_the_missing() {
    for (Caller& caller : callers_) {
      if (!caller.surveys) continue;
      const std::vector<Rank>& ranks = caller.job->ranks;
      std::vector<int> missing =
          ranks_where(count_of(ranks), [&](int rank) { return is_missing(item(ranks, rank)); });
      missing.resize(std::min(missing.size(), max_asked_directly));
      if (!missing.empty()) caller.connection->send(pack(missing));
    }
  }

  /// Returns whether the local rank belongs to a job that has answered.
  bool mark_if_stopped(const LocalRank& local) {
    bool is_found = false;
    for (Job& job : jobs_) {
      const auto own =
          job.family == local.marker.family ? job.rank_of(local.marker.job_rank) : std::nullopt;
      if (!own) continue;
      is_found = true;
      const std::uint64_t process = item(job.ranks, *own).member.peer.process;
      for (Rank& rank : job.ranks) {
        if (rank.member.peer.process == process) rank.is_stopped = local.is_stopped;
      }
    }
    return is_found;
  }

  bool is_complete(bool gives_up_on_stopped) {
    for (const Local& local : locals_) {
      if (local.has_answered) continue;
      if (!local.rank.is_stopped || !gives_up_on_stopped) return false;
      mark_if_stopped(local.rank);
    }
    const auto is_open = [](const Rank& rank) {
      return rank.member.job_rank < 0 || is_missing(rank);
    };
    return std::ranges::none_of(
        jobs_, [&](const Job& job) { return std::ranges::any_of(job.ranks, is_open); });
  }

  /// If no rank of a job answers, their markers still tell something of it.
  void add_from_marker(const LocalRank& local) {
    const StatusMarker& marker = local.marker;
    Job* job = find_in(
        jobs_, [&](const Job& one) { return one.family == marker.family && one.name.empty(); });
    if (job == nullptr) job = &add_job(marker.family, 0, static_cast<int>(marker.size));
    Rank* const rank = find_rank(*job, static_cast<int>(marker.rank));
    if (rank == nullptr) return;
    rank->member.job_rank = static_cast<int>(marker.job_rank);
    rank->member.peer.pid = local.pid;
    rank->member.peer.host_name = own_host_name();
    rank->is_stopped = local.is_stopped;
  }

  std::vector<Job> finish() {
    for (const Local& local : locals_) {
      // A rank that has ended since it was rung has lost its pipe.
      if (!local.has_answered && !mark_if_stopped(local.rank) && ring(local.rank, number_))
        add_from_marker(local.rank);
    }
    for (Job& job : jobs_) job.add_up_waits();
    return {jobs_.begin(), jobs_.end()};
  }

  std::unique_ptr<EventLoop> loop_ = value_of(EventLoop::create());
  std::uint64_t number_ = value_of(random_key())[0];
  Listener listener_ = value_of(listen_on(status_tool_address(number_)));
  std::vector<Local> locals_;
  std::list<Job> jobs_;
  std::list<Caller> callers_;
};

}  // namespace status
