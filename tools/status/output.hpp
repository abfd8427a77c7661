#pragma once

#include <fmt/core.h>

#include <array>
#include <ccl/detail/control/attribution.hpp>
#include <ccl/detail/status/escape.hpp>
#include <nlohmann/json.hpp>
#include <tuple>

#include "verdict.hpp"

namespace status {

using Json = nlohmann::ordered_json;

template <class T>
Json or_null(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}

inline Json to_json(const Job& job, const Rank& rank) {
  const ccl::Peer& peer = rank.member.peer;
  const CallRecord* const call = rank.call();
  const std::optional<Seconds> waiting = rank.waiting_time();
  const auto if_known = [](bool is_known, const Json& value) { return is_known ? value : Json(); };
  Json out;
  out["rank"] = rank.member.rank;
  out["job_rank"] = if_known(rank.member.job_rank >= 0, rank.member.job_rank);
  out["host"] = if_known(peer.pid != 0, peer.host_name);
  out["pid"] = if_known(peer.pid != 0, peer.pid);
  out["gpu"] = if_known(!peer.pci_bus_id.empty(), peer.pci_bus_id);
  out["state"] = std::string{rank.state()};
  out["call"] = call != nullptr ? Json(call->to_string()) : Json();
  out["place"] = call != nullptr && !call->place.empty() ? Json(call->place) : Json();
  out["communicator"] = if_known(call != nullptr, rank.communicator_of_call());
  out["waits_for"] = or_null(job.waits_for(rank));
  out["waiting_s"] = waiting ? Json(waiting->count()) : Json();
  out["waited_s"] = if_known(rank.report.has_value(), rank.waited.count());
  out["waited_for_s"] = rank.waited_for.count();
  out["error"] = rank.report && rank.report->failure ? Json(rank.report->failure->what()) : Json();
  return out;
}

/// Gives the jobs an order that holds from one report to the next. The last sentence is then about
/// the largest job that is held up, which under PyTorch is the group of all ranks.
inline void sort_by_concern(std::vector<Job>& jobs) {
  std::ranges::sort(jobs, {}, [](const Job& job) {
    const Verdict verdict{job};
    return std::tuple{verdict.culprit.has_value(), verdict.straggler.has_value(), job.ranks.size(),
                      job.family, job.communicator};
  });
}

/// Prints one line of ASCII, in which bytes that are not UTF-8 are replaced.
inline void print_json(const std::vector<Job>& jobs) {
  Json out;
  out["jobs"] = Json::array();
  for (const Job& job : jobs) {
    const Verdict verdict{job};
    Json& entry = out["jobs"].emplace_back();
    entry["id"] = text("{:016x}", job.family);
    entry["size"] = job.ranks.size();
    entry["culprit"] = or_null(verdict.culprit);
    entry["straggler"] = or_null(verdict.straggler);
    entry["summary"] = verdict.sentence;
    for (const Rank& rank : job.ranks) entry["ranks"].push_back(to_json(job, rank));
  }
  fmt::print("{}\n", out.dump(-1, ' ', true, Json::error_handler_t::replace));
}

using Row = std::array<std::string, 9>;

inline Row row_of(const Job& job, const Rank& rank) {
  const ccl::Peer& peer = rank.member.peer;
  const std::optional<Seconds> waiting = rank.waiting_time();
  const std::optional<int> awaited = job.waits_for(rank);
  const CallRecord* const call = rank.call();
  std::string description = call != nullptr ? call->to_string() : "-";
  if (const std::string name = rank.communicator_of_call();
      call != nullptr && name != job.name && name != Origin::first_name)
    description += ", in " + name;
  const char* const other = call != nullptr && call->takes_any_source() ? "any" : "another job";
  return {text("{}", rank.member.rank),
          peer.pid != 0 ? peer.host_name : "-",
          peer.pid != 0 ? text("{}", peer.pid) : "-",
          std::string{rank.state()},
          waiting ? seconds_text(*waiting) : "-",
          awaited ? text("{}", *awaited) : (waiting ? other : "-"),
          rank.report ? seconds_text(rank.waited) : "-",
          seconds_text(rank.waited_for),
          description};
}

inline void print_text(const Job& job) {
  std::vector<Row> rows{
      {"rank", "host", "process", "state", "for", "waits for", "waited", "waited for", "call"}};
  for (const Rank& rank : job.ranks) rows.push_back(row_of(job, rank));
  std::array<std::size_t, std::tuple_size_v<Row>> widths{};
  for (Row& row : rows) {
    for (std::size_t column = 0; column < row.size(); ++column) {
      row[column] = escaped(row[column]);
      widths[column] = std::max(widths[column], row[column].size());
    }
  }
  const bool is_derived = !job.name.empty() && job.name != Origin::first_name;
  fmt::print("Job {:016x}, {} rank{}{}\n\n", job.family, job.ranks.size(),
             job.ranks.size() == 1 ? "" : "s", is_derived ? ", in " + escaped(job.name) : "");
  for (const Row& row : rows) {
    for (std::size_t column = 0; column + 1 < row.size(); ++column)
      fmt::print("  {:<{}}", row[column], widths[column]);
    fmt::print("  {}\n", row.back());
  }
  fmt::print("\n{}\n", escaped(Verdict{job}.sentence));
}

inline void print_text(const std::vector<Job>& jobs) {
  if (jobs.empty()) fmt::print("No job of this user is running on this host.\n");
  for (const Job& job : jobs) {
    if (&job != &jobs.front()) fmt::print("\n");
    print_text(job);
  }
}

}  // namespace status
