#pragma once

#include <cstdio>
#include <numeric>
#include <thread>

#include "check_report.hpp"
#include "host_pair.hpp"
#include "link_findings.hpp"
#include "rank_findings.hpp"

// `ccl-info --check`. The ranks meet at the job's root (meeting.hpp) and tell rank 0 about
// themselves (rank_facts.hpp). The first ranks of the hosts then test all pairs (host_pair.hpp),
// and test those again that rank 0 has doubts about (survey.hpp). Last, all ranks try a real job.

namespace info {

class Check {
 public:
  /// Returns the exit status, which is the same on all ranks. Rank 0 prints the report.
  static int run(bool json) {
    const ccl::Result<Settings> settings = load_settings({});
    if (!settings) withdraw_from_launched_job({}, settings.error());
    Check check{value_of(settings), json};
    try {
      return check.run_steps() ? 1 : 0;
    } catch (const ccl::Error& error) {
      check.report_lost_meeting(error);
      return 1;
    }
  }

 private:
  /// A doubtful link is tested up to this many times.
  static constexpr int passes = 3;

  Check(Settings settings, bool json)
      : settings_{std::move(settings)},
        joining_{with_timeout(settings_.config)},
        job_{launched_job(joining_)},
        json_{json} {}

  static ccl::Config with_timeout(ccl::Config config) {
    config.timeout = config.timeout.value_or(20s);
    return config;
  }

  static RootBootstrap launched_job(const ccl::Config& config) {
    const Variables environment = read_environment();
    return bootstrap_of(value_of(detect_launch({}, config, environment)), config, environment,
                        nullptr);
  }

  /// Returns whether there are problems.
  bool run_steps() {
    const Meeting& meeting = meeting_.emplace(job_, joining_);
    gather_facts(RankFacts::of(settings_, meeting.is_leader()));
    if (meeting.is_leader()) test_links();
    if (meeting.rank() == 0) {
      report_.findings = LinkFindings::of(report_.survey);
      for (Finding& finding : RankFindings::of(report_.survey))
        report_.findings.push_back(std::move(finding));
    }
    // With a known problem, the job might only fail for that again, after a timeout.
    if (!broadcast("links", report_.has_problems())) try_job();
    // A launcher may end all ranks when one exits with an error, so the report comes first.
    if (meeting.rank() == 0) print();
    return broadcast("end", report_.has_problems());
  }

  void gather_facts(const RankFacts& own) {
    const Meeting& meeting = *meeting_;
    if (meeting.rank() != 0) return void(meeting.swap(0, "facts", own));
    for (int rank = 0; rank < meeting.size(); ++rank) {
      report_.survey.add_rank(rank == 0 ? own : meeting.swap(rank, "facts", RankFacts{}),
                              meeting.host_of(rank));
    }
  }

  void test_links() {
    const Meeting& meeting = *meeting_;
    std::vector<int> peers(static_cast<std::size_t>(meeting.hosts()));
    std::iota(peers.begin(), peers.end(), 0);
    std::erase(peers, meeting.host_of(meeting.rank()));
    for (int pass = 0; pass < passes; ++pass)
      peers = share_results(test_pairs(meeting, peers, pass), pass);
  }

  /// Gives rank 0 the results of a pass, and returns the hosts to test in the next.
  std::vector<int> share_results(LinkResults own, int pass) {
    const Meeting& meeting = *meeting_;
    const std::string results = text("{} results", pass);
    const std::string next = text("{} next", pass);
    if (meeting.rank() != 0) {
      (void)meeting.swap(0, results, own);
      return meeting.swap(0, next, std::vector<int>{});
    }
    for (int host = 1; host < meeting.hosts(); ++host) {
      for (LinkResult& link : meeting.swap(meeting.leader_of(host), results, LinkResults{}).links)
        own.links.push_back(std::move(link));
    }
    report_.survey.add_links(own.links);
    const std::vector<std::vector<int>> peers = report_.survey.doubtful_pairs();
    for (int host = 1; host < meeting.hosts(); ++host)
      (void)meeting.swap(meeting.leader_of(host), next, item(peers, host));
    return peers.front();
  }

  /// Makes a communicator of all ranks with their own settings, and reduces over it.
  void try_job() {
    constexpr std::size_t count = 1 << 16;
    std::string failure;
    try {
      auto comm =
          ccl::Communicator<Stack>::from_environment({.timeout = 30s, .name = "check job"}, {});
      std::vector<int> ones(count, 1);
      comm.all_reduce(ones, ccl::sum);
      const bool is_right = std::ranges::count(ones, comm.size()) == count;
      if (comm.all_reduce(is_right ? 0 : 1, ccl::sum) != 0) failure = "A sum was wrong.";
    } catch (const ccl::Error& error) {
      failure = error.what();
    }
    if (!failure.empty())
      report_.findings.push_back({"job", {}, "a job of all ranks fails", failure});
  }

  [[nodiscard]] bool broadcast(std::string_view topic, bool value) const {
    return decode<bool>(meeting_->all_gather(topic, pack(value)).front());
  }

  /// Rank 0 may not hear of it, so each other rank says what it saw, and gives rank 0 time to
  /// print.
  void report_lost_meeting(const ccl::Error& error) {
    const std::string cause = meeting_cause(error);
    report_.findings.push_back({"meeting", {}, error.what(), cause});
    if (job_.rank() == 0) return print();
    fmt::print(stderr, "ccl-info: rank {} on {}: {}. {}\n", job_.rank(), own_host_name(),
               error.what(), cause);
    std::this_thread::sleep_for(2s);
  }

  [[nodiscard]] std::string meeting_cause(const ccl::Error& error) const {
    if (meeting_) return "A rank was killed or stopped, or its network failed.";
    if (error.code() != ccl::Errc::timeout) return {};
    return "A rank did not start, or a closed port or a missing route keeps it from rank 0. Open "
           "that port, and give all ranks the same CCL_COMM_ID.";
  }

  void print() const {
    json_ ? print_json(report_.to_json()) : report_.print();
    (void)std::fflush(stdout);
  }

  Settings settings_;
  ccl::Config joining_;
  RootBootstrap job_;
  bool json_;
  std::optional<Meeting> meeting_;
  CheckReport report_;
};

}  // namespace info
