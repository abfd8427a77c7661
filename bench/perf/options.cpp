#include "options.hpp"

#include <fmt/format.h>

#include <cctype>
#include <numeric>
#include <string>

#include "devices.hpp"

namespace bench {
namespace {

auto store_size(std::size_t& field) {
  return [&field](std::string_view text) { field = parse_size(text); };
}

template <class Field>
auto store_int(Field& field, int least, int most = 1 << 30) {
  return [&field, least, most](std::string_view text) {
    field = static_cast<Field>(parse_int(text, least, most));
  };
}

auto store_text(std::string_view& field) {
  return [&field](std::string_view text) { field = text; };
}

/// So that nccl-tests' `alltoall_perf` and `AlltoAll` both name `all_to_all`.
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

std::optional<int> parse_root(std::string_view text) {
  if (text == "all" || text == "-1") return std::nullopt;
  return parse_int(text, 0);
}

void print_help(std::span<const Flag> flags) {
  fmt::print("usage: ccl-perf COLLECTIVE [FLAGS]\n\n{}\n\n{}\n", describe_collectives(),
             describe_flags(flags));
  fmt::print("With --device cpu:\n{}", describe_cpu_cases());
  fmt::print("With --device cuda:\n{}", describe_cuda_cases());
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
  bool help = false;
  int threads = 0;
  int gpus = 0;
  const std::vector<Flag> flags{
      {"-b", "--minbytes", "SIZE", "first size (32M)", store_size(options.min_bytes)},
      {"-e", "--maxbytes", "SIZE", "last size (32M)", store_size(options.max_bytes)},
      {"-i", "--stepbytes", "SIZE", "step between sizes (1M)", store_size(options.step_bytes)},
      {"-f", "--stepfactor", "N", "factor between sizes, in place of -i",
       store_int(options.step_factor, 1, 1 << 15)},
      {"-d", "--datatype", "TYPE|all", "element type (float)", store_text(options.type)},
      {"-o", "--op", "OP|all", "for collectives that reduce (sum)", store_text(options.op)},
      {"-r", "--root", "RANK|all", "for collectives that have one (0)",
       [&](std::string_view text) { options.root = parse_root(text); }},
      {"-n", "--iters", "N", "timed calls (20)", store_int(options.iterations, 1)},
      {"-w", "--warmup_iters", "N", "calls before those (1)",
       store_int(options.warmup_iterations, 0)},
      {"-c", "--check", "N", "further calls checked on fresh data (1); 0 checks nothing",
       store_int(options.checks, 0)},
      {"-N", "--run_cycles", "N", "times to run the sweep (1)", store_int(options.cycles, 1)},
      {"-a", "--average", "0|1|2|3", "report rank 0, the mean (default), the fastest, the slowest",
       store_int(options.average, 0, 3)},
      {"-G", "--cudagraph", "N", "capture the timed calls and replay them N times",
       store_int(options.graph_launches, 0)},
      {"-u", "--unalign", "N", "start the buffers N elements in", store_int(options.unalign, 0)},
      {"-T", "--timeout", "SECONDS", "longest wait without progress (CCL_TIMEOUT)",
       [&](std::string_view text) { options.timeout = std::chrono::seconds{parse_int(text, 0)}; }},
      {"", "--ranks", "N", "start N processes (cpu) or threads (cuda); else a launcher does",
       store_int(options.ranks, 1, 4096)},
      {"-t", "--nthreads", "N", "as --ranks, multiplied by -g", store_int(threads, 1, 64)},
      {"-g", "--ngpus", "N", "as --ranks with --device cuda", store_int(gpus, 1, 64)},
      {"", "--device", "cpu|cuda", "where the buffers are (cpu)",
       [&](std::string_view text) { options.cuda = parse_choice(text, {"cpu", "cuda"}) == 1; }},
      {"", "--json", "", "print JSON in place of the table",
       [&](std::string_view) { options.json = true; }},
      {"-h", "--help", "", "print this", [&](std::string_view) { help = true; }},
  };
  const std::vector<std::string_view> positional = parse_flags(arguments, flags);
  if (help) {
    print_help(flags);
    return std::nullopt;
  }
  if (positional.size() != 1) throw UsageError{"name one collective, such as all_reduce; see -h"};
  options.collective = find_collective(positional.front());
  if (options.collective.kind == Kind::barrier) options.min_bytes = options.max_bytes = 0;

  if (gpus > 0) options.cuda = true;
  // `-g 1` under a launcher means one rank for each of its processes.
  if (const int local = std::max(threads, 1) * std::max(gpus, 1); local > 1) {
    if (options.ranks) throw UsageError{"give either --ranks, or -t and -g"};
    options.ranks = local;
  }
  // Here a bad root is reported once, not by every rank.
  if (options.ranks) (void)options.roots(*options.ranks);
  if (options.min_bytes > options.max_bytes) throw UsageError{"-b is larger than -e"};
  if (options.step_factor == 1 && options.step_bytes == 0) throw UsageError{"-i must not be 0"};
  if (options.graph_launches > 0 && !options.cuda) throw UsageError{"-G needs --device cuda"};
  return options;
}

}  // namespace bench
