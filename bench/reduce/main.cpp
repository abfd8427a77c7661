// Times the host's reduction loop for the short floats, on one thread and on data in the cache.

#include <fmt/core.h>

#include <algorithm>
#include <ccl/detail/reduce/host_reducer.hpp>
#include <cstddef>
#include <ctime>
#include <random>
#include <span>
#include <vector>

namespace {

constexpr std::size_t count = 16384;
constexpr int calls = 200;
constexpr int rounds = 15;

/// Returns the CPU time for one element of the result in the fastest round, in nanoseconds.
template <class T, class Op>
double time_of(Op op, int ranks) {
  const auto bound = ccl::detail::bind_reduction<T>(op, ranks);
  const ccl::detail::Reducer reducer = make_reducer(bound.reduction);
  std::mt19937 random{1};  // NOLINT(bugprone-random-generator-seed): every run has the same input.
  std::vector<T> values(count * static_cast<std::size_t>(ranks + 1));
  std::ranges::generate(values, [&] { return std::normal_distribution<float>{}(random); });
  const std::span bytes = std::as_writable_bytes(std::span{values});
  std::vector<ccl::detail::Operand> operands;
  for (std::size_t at = count; at < values.size(); at += count)
    operands.push_back({&bytes[at * sizeof(T)], bound.weight});

  std::clock_t fastest = CLOCKS_PER_SEC;
  for (int round = 0; round < rounds; ++round) {
    const std::clock_t start = std::clock();
    for (int call = 0; call < calls; ++call)
      reducer.run(reducer.reduction, {operands, bytes.data(), count * sizeof(T), true});
    fastest = std::min(fastest, std::clock() - start);
  }
  return 1e9 * static_cast<double>(fastest) / CLOCKS_PER_SEC / calls / count;
}

template <class Op>
void print_rows(const char* name, Op op) {
  for (const int ranks : {2, 4, 8}) {
    const double base = time_of<ccl::bfloat16>(op, ranks);
    fmt::print("| {} | {} | {:.3f} |", name, ranks, base);
    for (const double time :
         {time_of<ccl::float16>(op, ranks), time_of<ccl::float8_e4m3>(op, ranks),
          time_of<ccl::float8_e5m2>(op, ranks)}) {
      fmt::print(" {:.3f} ({:.2f}×) |", time, time / base);
    }
    fmt::print("\n");
  }
}

}  // namespace

int main() {
  fmt::print("| Op | Ranks | bfloat16, ns an element | float16 | float8_e4m3 | float8_e5m2 |\n");
  fmt::print("|---|---|---|---|---|---|\n");
  print_rows("avg", ccl::avg);
  print_rows("sum", ccl::sum);
}
