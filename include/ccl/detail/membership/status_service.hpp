#pragma once

#include "../status/server.hpp"
#include "membership.hpp"

namespace ccl::inline v1::detail {

/// Lists a communicator with its family's StatusServer for as long as it lives.
class StatusService {
 public:
  /// Call this after the bootstrap's exchange, and before the control plane starts.
  [[gnu::cold]] static void start(Membership& membership) {
    membership.status_service = std::make_shared<StatusService>(membership);
  }

  [[gnu::cold]] explicit StatusService(Membership& membership)
      : family_{*membership.family},
        survey_{
            membership.control, [this] { return family_.status->reporter.report(*source_); },
            [this](std::uint64_t id, ByteView report) { family_.status->on_report(id, report); }} {
    membership.control.loop().run_now([&] {
      if (!family_.status) open_server(membership);
      std::list<Reporter::Source>& sources = family_.status->reporter.sources;
      source_ = sources.insert(sources.end(),
                               {membership.control, membership.related_comms,
                                membership.diagnosis.journals(), membership.monitor, survey_});
    });
  }
  StatusService(const StatusService&) = delete;
  StatusService& operator=(const StatusService&) = delete;
  [[gnu::cold]] ~StatusService() {
    family_.thread.loop().run_now([this] { family_.status->reporter.sources.erase(source_); });
  }

 private:
  /// The first rank of a process is enough only until it leaves, so the others may answer too.
  void open_server(const Membership& membership) const {
    family_.wait_totals.start(membership.control);
    family_.status = std::make_shared<StatusServer>(family_.thread.loop(), family_.wait_totals);
    int first = 0;
    while (membership.peer_info(first).peer.process != membership.self.process) ++first;
    if (!family_.status->open(membership.control, first != membership.control.rank()))
      membership.log.info("{}", system_error(errno, "ccl-status will not find this rank").what());
  }

  Family& family_;
  Survey survey_;
  std::list<Reporter::Source>::iterator source_;
};

}  // namespace ccl::inline v1::detail
