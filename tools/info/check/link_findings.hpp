#pragma once

#include <functional>

#include "finding.hpp"
#include "survey.hpp"

namespace info {

/// Finds the links that fail or are slow, the hosts that they have in common, and the likely cause.
class LinkFindings {
 public:
  static std::vector<Finding> of(const Survey& survey) {
    LinkFindings finder{survey};
    finder.find_failures();
    finder.find_other_transports();
    finder.find_slow_links();
    finder.find_closed_hosts();
    return std::move(finder.findings_);
  }

 private:
  using Links = std::vector<const LinkResult*>;
  using Test = std::function<bool(const LinkResult&)>;

  /// Links with one symptom, and the host that is at fault for them, or -1.
  struct Group {
    int host;
    Links links;
  };

  explicit LinkFindings(const Survey& survey) : survey_{survey} {
    for (const LinkResult* link : survey.links()) {
      if (link->rail >= count_of(rails_)) rails_.resize(static_cast<std::size_t>(link->rail) + 1);
      item(rails_, link->rail).push_back(link);
    }
  }

  /// Returns the links that have a symptom. A host is at fault if most of its links on a rail have
  /// it, unless all links do. A link to a host that is at fault counts against no other host.
  [[nodiscard]] std::vector<Group> groups_of(const Test& has_symptom) const {
    std::vector<Group> groups;
    for (Links rest : rails_) {
      const auto is_bad = [&](const LinkResult* link) { return has_symptom(*link); };
      const bool all_bad = std::ranges::all_of(rest, is_bad);
      for (;;) {
        const int host = all_bad ? -1 : worst_host(rest, has_symptom);
        const auto belongs = [&](const LinkResult* link) {
          return host < 0 || link->touches(host);
        };
        Group group{host, {}};
        for (const LinkResult* link : rest) {
          if (belongs(link) && is_bad(link)) group.links.push_back(link);
        }
        if (!group.links.empty()) groups.push_back(std::move(group));
        if (host < 0) break;
        std::erase_if(rest, belongs);
      }
    }
    return groups;
  }

  /// Returns a host with at least two bad links that are over two thirds of its links, or -1.
  [[nodiscard]] int worst_host(const Links& links, const Test& has_symptom) const {
    std::vector<int> bad(survey_.hosts.size());
    std::vector<int> all(survey_.hosts.size());
    for (const LinkResult* link : links) {
      for (const LinkEnd& end : link->ends) {
        item(bad, end.host) += has_symptom(*link) ? 1 : 0;
        ++item(all, end.host);
      }
    }
    const auto host = static_cast<int>(std::ranges::max_element(bad) - bad.begin());
    return item(bad, host) >= 2 && 3 * item(bad, host) > 2 * item(all, host) ? host : -1;
  }

  void find_failures() {
    const auto fails_locally = [](const LinkResult& link) {
      return link.failed() && LinkResult::is_local(link.error());
    };
    for (const Group& group : groups_of(fails_locally))
      add("error", group, "cannot be made", example_error(group));
    for (const Group& group : groups_of([&](const LinkResult& link) {
           return link.failed() && !link.connected() && !fails_locally(link);
         })) {
      const bool by_rdma = !group.links.front()->ends[0].interface.empty() &&
                           group.links.front()->ends[0].transport != "Tcp";
      add("no_connection", group, "cannot connect",
          text("{} {}",
               by_rdma ? "The NICs do not reach each other. Check the cable, the switch and "
                         "CCL_IB_GID_INDEX."
                       : "A closed port, or no route. Open some ports in the firewall and name "
                         "them in CCL_PORT_RANGE, and check that CCL_SOCKET_IFNAME names a network "
                         "that the hosts share.",
               example_error(group)));
    }
    for (const Group& group : groups_of([&](const LinkResult& link) {
           return link.failed() && link.connected() && !fails_locally(link);
         })) {
      const std::array<LinkEnd, 2>& ends = group.links.front()->ends;
      const std::string mtus = ends[0].mtu == 0 ? ""
                                                : text(" It is {} on {} and {} on {}.", ends[0].mtu,
                                                       place(ends[0]), ends[1].mtu, place(ends[1]));
      add("lost_data", group, "passed short messages but lost long ones",
          text("A host or a switch on the path has a smaller MTU than the sender.{}", mtus));
    }
  }

  /// The transports are in the stack's order, so the first that any pair has is the one to expect.
  void find_other_transports() {
    for (const char* const best : {"NetPlugin", "Verbs"}) {
      const auto uses_it = [&](const LinkResult* link) { return link->ends[0].transport == best; };
      if (std::ranges::none_of(survey_.links(), uses_it)) continue;
      for (const Group& group :
           groups_of([&](const LinkResult& link) { return !link.failed() && !uses_it(&link); })) {
        const LinkEnd& end = group.links.front()->end_at(group.host);
        add("transport", group, text("took {}, where others have {}", end.transport, best),
            text("On {}: {}.", survey_.name_of(end.host), end.reason));
      }
      return;
    }
  }

  void find_slow_links() {
    const Test is_narrow = [&](const LinkResult& link) {
      return link.attempts > 1 && survey_.has_low_bandwidth(link);
    };
    const Test is_distant = [&](const LinkResult& link) {
      return link.attempts > 1 && survey_.has_high_latency(link);
    };
    for (const Group& group : groups_of(is_narrow)) {
      add("bandwidth", group,
          text("carried {}, where {} is usual", rate_text(median(group, &LinkResult::byte)),
               rate_text(survey_.usual(*group.links.front()).byte)),
          group.host < 0 ? "A slow link in the network between them. Check the switches' uplinks."
                         : slow_host_cause(group));
    }
    for (const Group& group : groups_of(is_distant)) {
      add("latency", group,
          text("took {} for a short message, where {} is usual",
               latency_text(median(group, &LinkResult::message)),
               latency_text(survey_.usual(*group.links.front()).message)),
          "A longer or congested path, as to another rack or zone.");
    }
    Group unclear{-1, {}};
    for (const LinkResult* link : survey_.links()) {
      if (survey_.seems_slow(*link) && !is_narrow(*link) && !is_distant(*link))
        unclear.links.push_back(link);
    }
    if (!unclear.links.empty())
      add("busy", unclear, "seemed slow, but the CPUs were too busy to tell", "", false);
  }

  [[nodiscard]] std::string slow_host_cause(const Group& group) const {
    int sending = 0;
    int receiving = 0;
    for (const LinkResult* link : group.links) {
      for (const LinkEnd& end : link->ends) {
        if (2 * end.byte.best > link->byte().best) ++(end.host == group.host ? sending : receiving);
      }
    }
    const char* const way = receiving <= sending / 2   ? "when it sends"
                            : sending <= receiving / 2 ? "when it receives"
                                                       : "both ways";
    return text(
        "A slow link at {}, {}. Check its cable, its port's speed and any rate limit, and whether "
        "that is the right interface.",
        place(group.links.front()->end_at(group.host)), way);
  }

  void find_closed_hosts() {
    std::vector<int> refused(survey_.hosts.size());
    std::vector<int> accepted(survey_.hosts.size());
    for (const LinkResult* link : survey_.links()) {
      if (link->failed()) continue;
      for (const std::size_t from : {0U, 1U})
        ++item(link->ends[from].can_dial ? accepted : refused, link->ends[1 - from].host);
    }
    for (int host = 0; host < count_of(refused); ++host) {
      if (item(refused, host) == 0 || item(accepted, host) > 0) continue;
      findings_.push_back(
          {"one_way",
           {host},
           text("{} can dial out, but cannot be dialled", survey_.name_of(host)),
           "A closed port, or NAT. Jobs work as long as only one host is like that. "
           "Open some ports in its firewall, and name them in CCL_PORT_RANGE."});
    }
  }

  template <class Of>
  static double median(const Group& group, Of timings) {
    std::vector<double> times;
    for (const LinkResult* link : group.links) times.push_back((link->*timings)().best);
    return quantile(times, 0.5);
  }

  [[nodiscard]] std::string example_error(const Group& group) const {
    const LinkResult& link = *group.links.front();
    return text("With {} as rank 0 and {} as rank 1, the error is: {}",
                survey_.name_of(link.ends[0].host), survey_.name_of(link.ends[1].host),
                link.error().what());
  }

  [[nodiscard]] std::string place(const LinkEnd& end) const {
    const std::string& host = survey_.name_of(end.host);
    return end.interface.empty() ? host : text("{} ({})", host, end.interface);
  }

  void add(const char* kind, const Group& group, const std::string& symptom, std::string cause,
           bool is_problem = true) {
    std::vector<std::string> names;
    std::vector<int> hosts;
    for (const LinkResult* link : group.links) {
      const auto& [first, second] = link->ends;
      if (group.host >= 0) {
        names.push_back(survey_.name_of(first.host + second.host - group.host));
        continue;
      }
      names.push_back(text("{} and {}", place(first), place(second)));
      for (const int host : {first.host, second.host}) {
        if (index_of(hosts, host) < 0) hosts.push_back(host);
      }
    }
    if (group.host >= 0) hosts.push_back(group.host);
    const std::string subject = group.host >= 0
                                    ? text("{} is the odd one out: its links to",
                                           place(group.links.front()->end_at(group.host)))
                                    : text("the link{} between", names.size() > 1 ? "s" : "");
    findings_.push_back({kind, hosts, text("{} {} {}", subject, short_list(names), symptom),
                         std::move(cause), is_problem});
  }

  const Survey& survey_;
  /// The links of each rail.
  std::vector<Links> rails_;
  std::vector<Finding> findings_;
};

}  // namespace info
