#pragma once

#include "../json_report.hpp"
#include "finding.hpp"
#include "survey.hpp"

namespace info {

/// The output of --check. docs/troubleshooting.md lists the fields of its JSON.
struct CheckReport {
  Survey survey;
  std::vector<Finding> findings;

  [[nodiscard]] bool has_problems() const {
    return std::ranges::any_of(findings, &Finding::is_problem);
  }

  void print() const {
    const std::vector<const LinkResult*> links = survey.links();
    if (!survey.hosts.empty()) {
      fmt::print("Checked {} {} on {} {}\n\n", survey.ranks.size(),
                 survey.ranks.size() == 1 ? "rank" : "ranks", survey.hosts.size(),
                 survey.hosts.size() == 1 ? "host" : "hosts");
    }
    std::size_t width = 4;
    for (const Survey::Host& host : survey.hosts) width = std::max(width, host.name.size());
    const auto print_row = [width](const auto& first, const auto& second, const auto&... rest) {
      fmt::print("  {:{}}  {:{}}", first, width, second, width);
      fmt::print("  {:10} {:22} {:>9} {:>11} {:>11}\n", rest...);
    };
    if (!links.empty())
      print_row("from", "to", "transport", "interfaces", "latency", "there", "back");
    for (const LinkResult* link : links) {
      const auto& [first, second] = link->ends;
      const bool failed = link->failed();
      print_row(survey.name_of(first.host), survey.name_of(second.host),
                first.transport.empty() ? "-" : first.transport,
                first.interface.empty() ? "-" : text("{} - {}", first.interface, second.interface),
                failed ? "failed" : latency_text(link->message().best),
                failed ? "-" : rate_text(first.byte.best),
                failed ? "-" : rate_text(second.byte.best));
    }
    if (!links.empty()) fmt::print("\n");
    for (const Finding& finding : findings) {
      fmt::print("{}: {}\n", finding.is_problem ? "problem" : "note", finding.text);
      if (!finding.cause.empty()) fmt::print("  Likely cause: {}\n", finding.cause);
    }
    if (!has_problems()) fmt::print("No problem was found.\n");
  }

  [[nodiscard]] Json to_json() const {
    Json report{{"ok", !has_problems()},
                {"hosts", Json::array()},
                {"links", Json::array()},
                {"problems", Json::array()},
                {"notes", Json::array()}};
    for (const Survey::Host& host : survey.hosts)
      report["hosts"].push_back({{"name", host.name}, {"ranks", host.ranks}});
    for (const LinkResult* link : survey.links()) report["links"].push_back(link_json(*link));
    for (const Finding& finding : findings) {
      Json hosts = Json::array();
      for (const int host : finding.hosts) hosts.push_back(survey.name_of(host));
      report[finding.is_problem ? "problems" : "notes"].push_back({{"kind", finding.kind},
                                                                   {"hosts", hosts},
                                                                   {"text", finding.text},
                                                                   {"cause", finding.cause}});
    }
    return report;
  }

 private:
  [[nodiscard]] Json link_json(const LinkResult& link) const {
    const auto& [first, second] = link.ends;
    Json entry{{"hosts", Json::array({survey.name_of(first.host), survey.name_of(second.host)})},
               {"transport", first.transport},
               {"interfaces", Json::array({first.interface, second.interface})}};
    if (link.failed()) {
      entry["error"] = link.error().what();
    } else {
      entry["latency_us"] = link.message().best * 1e6;
      entry["bandwidth"] = {megabytes_per_second(first.byte.best) / 1000,
                            megabytes_per_second(second.byte.best) / 1000};
    }
    return entry;
  }
};

}  // namespace info
