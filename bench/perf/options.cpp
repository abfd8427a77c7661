#include "options.hpp"

#include <fmt/format.h>

#include <cctype>
#include <numeric>
#include <string>

#include "../common/flags.hpp"
#include "devices.hpp"

namespace bench {
namespace {

/// Normalizes a name, so that nccl-tests' `alltoall_perf` and `AlltoAll` both mean `all_to_all`.
std::string bare_name(std::string_view name) {
  if (name.ends_with("_perf")) name.remove_suffix(5);
  std::string bare;
  for (const char signed_letter : name) {
    const auto letter = static_cast<unsigned char>(signed_letter);
    if (letter != '_' && letter != '-') bare += static_cast<char>(std::tolower(letter));
  }
  return bare;
}

std::string describe_collectives() {
  std::string names = "collectives:";
  for (const Collective& collective : collectives) names += fmt::format(" {}", collective.name);
  return names;
}

Collective find_collective(std::string_view name) {
  for (const Collective& collective : collectives) {
    if (bare_name(collective.name) == bare_name(name)) return collective;
  }
  throw UsageError{fmt::format("'{}' is not one of the {}", name, describe_collectives())};
}

}  // namespace

std::vector<std::size_t> Options::sizes() const {
  std::vector<std::size_t> all{min_bytes};
  while (true) {
    const std::size_t last = all.back();
    const std::size_t next =
        step_factor > 1 ? std::max<std::size_t>(last * step_factor, 1) : last + step_bytes;
    if (next > max_bytes) return all;
    all.push_back(next);
  }
}

std::vector<int> Options::roots(int size) const {
  if (!collective.rooted) return {-1};
  if (root && *root >= size) throw UsageError{"-r is not one of the ranks"};
  if (root) return {*root};
  std::vector<int> all(static_cast<std::size_t>(size));
  std::iota(all.begin(), all.end(), 0);
  return all;
}

std::optional<Options> parse_options(Arguments arguments) {
  Options options;
  std::string collective;
  std::string root = "0";
  std::string device = "cpu";
  std::optional<int> timeout;
  int threads = 1;
  int gpus = 0;

  CLI::App app{"Times a collective over a range of sizes, and checks its results.", "ccl-perf"};
  app.option_defaults()->take_last();
  const auto add = [&](const char* names, const char* value, auto& field, const char* help) {
    return app.add_option(names, field, help)->option_text(value);
  };
  app.add_option("collective", collective, "such as all_reduce")->required();
  add("-b,--minbytes", "SIZE", options.min_bytes, "first size (32M)")->transform(size_in_bytes());
  add("-e,--maxbytes", "SIZE", options.max_bytes, "last size (32M)")->transform(size_in_bytes());
  add("-i,--stepbytes", "SIZE", options.step_bytes, "step between sizes (1M)")
      ->transform(size_in_bytes());
  add("-f,--stepfactor", "N", options.step_factor, "factor between sizes, in place of -i")
      ->check(CLI::Range{1, 1 << 15});
  add("-d,--datatype", "TYPE|all", options.type, "element type (float)");
  add("-o,--op", "OP|all", options.op, "for collectives that reduce (sum)");
  add("-r,--root", "RANK|all", root, "for collectives that have one (0)")
      ->check(at_least(-1) | CLI::IsMember{{"all"}});
  add("-n,--iters", "N", options.iterations, "timed calls (20)")->check(at_least(1));
  add("-w,--warmup_iters", "N", options.warmup_iterations, "calls before those (1)")
      ->check(at_least(0));
  add("-c,--check", "N", options.checks,
      "further calls checked on fresh data (1); 0 checks nothing")
      ->check(at_least(0));
  add("-N,--run_cycles", "N", options.cycles, "times to run the sweep (1)")->check(at_least(1));
  add("-a,--average", "0|1|2|3", options.average,
      "report rank 0, the mean (default), the fastest, the slowest")
      ->check(CLI::Range{0, 3});
  add("-G,--cudagraph", "N", options.graph_launches,
      "capture the timed calls and replay them N times")
      ->check(at_least(0));
  add("-u,--unalign", "N", options.unalign, "start the buffers N elements in")->check(at_least(0));
  add("-T,--timeout", "SECONDS", timeout, "longest wait without progress (CCL_TIMEOUT)")
      ->check(at_least(0));
  add("--ranks", "N", options.ranks,
      "start N processes (cpu) or threads (cuda); else a launcher does")
      ->check(CLI::Range{1, 4096});
  add("-t,--nthreads", "N", threads, "as --ranks, multiplied by -g")->check(CLI::Range{1, 64});
  add("-g,--ngpus", "N", gpus, "as --ranks with --device cuda")->check(CLI::Range{1, 64});
  add("--device", "cpu|cuda", device, "where the buffers are (cpu)")
      ->check(CLI::IsMember{{"cpu", "cuda"}});
  app.add_flag("--json", options.json, "print JSON in place of the table");
  if (!parse_flags(app, arguments)) {
    fmt::print("{}\n\nWith --device cpu:\n{}With --device cuda:\n{}", describe_collectives(),
               describe_cpu_cases(), describe_cuda_cases());
    return std::nullopt;
  }

  options.collective = find_collective(collective);
  if (root != "all" && std::stoi(root) >= 0) options.root = std::stoi(root);
  if (timeout) options.timeout = std::chrono::seconds{*timeout};
  options.cuda = device == "cuda" || gpus > 0;
  if (options.collective.kind == Kind::barrier) options.min_bytes = options.max_bytes = 0;

  // `-g 1` under a launcher means one rank for each of its processes.
  if (const int local = threads * std::max(gpus, 1); local > 1) {
    if (options.ranks) throw UsageError{"give either --ranks, or -t and -g"};
    options.ranks = local;
  }
  // Check the root here, so that a bad one is reported once and not by every rank.
  if (options.ranks) (void)options.roots(*options.ranks);
  if (options.min_bytes > options.max_bytes) throw UsageError{"-b is larger than -e"};
  if (options.step_factor == 1 && options.step_bytes == 0) throw UsageError{"-i must not be 0"};
  if (options.graph_launches > 0 && !options.cuda) throw UsageError{"-G needs --device cuda"};
  return options;
}

}  // namespace bench
