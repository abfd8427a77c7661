#include "report.hpp"

#include <fmt/format.h>

#include <nlohmann/json.hpp>
#include <utility>

namespace bench {
namespace {

constexpr std::string_view left_columns = "{:>12}  {:>12}  {:>8}  {:>6}  {:>6}";
constexpr std::string_view right_columns = "  {:>7}  {:>6}  {:>6}  {:>6}";

/// The unit is GB/s.
double algorithm_bandwidth(const Row& row, const Measurement& measured) {
  return row.bytes == 0 ? 0 : static_cast<double>(row.bytes) / measured.seconds / 1e9;
}

/// Formats a value with as many decimals, up to two, as fit the width.
std::string fit(double value, std::size_t width) {
  for (int decimals = 2;; --decimals) {
    std::string text = fmt::format("{:.{}f}", value, decimals);
    if (text.size() <= width || decimals == 0) return text;
  }
}

std::string table_cells(const Row& row, const std::optional<Measurement>& cell) {
  if (!cell) return fmt::format(right_columns, "N/A", "N/A", "N/A", "N/A");
  const Measurement& measured = *cell;
  const double bandwidth = algorithm_bandwidth(row, measured);
  return fmt::format(right_columns, fit(measured.seconds * 1e6, 7), fit(bandwidth, 6),
                     fit(bandwidth * row.bus_factor, 6),
                     measured.wrong ? std::to_string(*measured.wrong) : "N/A");
}

using Json = nlohmann::ordered_json;

Json json_cell(const Row& row, const std::optional<Measurement>& cell) {
  if (!cell) return nullptr;
  const double bandwidth = algorithm_bandwidth(row, *cell);
  return {{"time_us", cell->seconds * 1e6},
          {"algbw", bandwidth},
          {"busbw", bandwidth * row.bus_factor},
          {"wrong", cell->wrong ? Json(*cell->wrong) : Json{}}};
}

void print_heading(const std::string& left, const std::string& right) {
  fmt::print("#{}{}{}\n", left.substr(1), right, right);
}

}  // namespace

Report::Report(const Options& options, int ranks, std::string device)
    : options_{options}, ranks_{ranks}, device_{std::move(device)} {
  if (options_.json) return;
  fmt::print("# ccl-perf {}: {} ranks on {}\n", options_.collective.name, ranks_, device_);
  fmt::print("# warmup iters: {} iters: {} validation: {} graph: {} unalign: {}\n#\n",
             options_.warmup_iterations, options_.iterations, options_.checks,
             options_.graph_launches, options_.unalign);
  fmt::print("#{:51}{:^33}{:^33}\n", "", "out-of-place", "in-place");
  print_heading(fmt::format(left_columns, "size", "count", "type", "redop", "root"),
                fmt::format(right_columns, "time", "algbw", "busbw", "#wrong"));
  print_heading(fmt::format(left_columns, "(B)", "(elements)", "", "", ""),
                fmt::format(right_columns, "(us)", "(GB/s)", "(GB/s)", ""));
}

void Report::add(const Row& row) {
  rows_.push_back(row);
  if (options_.json) return;
  fmt::print("{}{}{}\n",
             fmt::format(left_columns, row.bytes, row.count, row.type, row.op, row.root),
             table_cells(row, row.out_of_place), table_cells(row, row.in_place));
  (void)std::fflush(stdout);
}

void Report::finish() const {
  std::uint64_t wrong = 0;
  double bus_bandwidth = 0;
  int measurements = 0;
  for (const Row& row : rows_) {
    for (const auto& measured : {std::optional{row.out_of_place}, row.in_place}) {
      if (!measured) continue;
      wrong += measured->wrong.value_or(0);
      bus_bandwidth += algorithm_bandwidth(row, *measured) * row.bus_factor;
      ++measurements;
    }
  }
  bus_bandwidth /= measurements;
  const bool checked = options_.checks > 0;

  if (!options_.json) {
    fmt::print("# Out of bounds values : {}\n# Avg bus bandwidth    : {:g}\n",
               checked ? fmt::format("{} {}", wrong, wrong == 0 ? "OK" : "FAILED") : "N/A",
               bus_bandwidth);
    return;
  }
  Json results = Json::array();
  for (const Row& row : rows_) {
    results.push_back({{"size", row.bytes},
                       {"count", row.count},
                       {"type", row.type},
                       {"redop", row.op},
                       {"root", row.root},
                       {"out_of_place", json_cell(row, row.out_of_place)},
                       {"in_place", json_cell(row, row.in_place)}});
  }
  const Json report{{"collective", options_.collective.name},
                    {"ranks", ranks_},
                    {"device", device_},
                    {"wrong", checked ? Json(wrong) : Json{}},
                    {"avg_busbw", bus_bandwidth},
                    {"results", results}};
  fmt::print("{}\n", report.dump(2));
}

}  // namespace bench
