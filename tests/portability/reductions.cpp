// Prints a digest of the results of the host's reduction loops, for each of many types and ops. The
// digests must not depend on the processor, the compiler or the optimisation.

#include <ccl/detail/reduce/host_reducer.hpp>
#include <cinttypes>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <random>
#include <vector>

namespace {

using namespace ccl::detail;

/// The first two operands hold every 16-bit code and every pair of 8-bit codes, and then random
/// bytes. The size leaves a remainder after the last vector.
constexpr std::size_t listed_bytes = 1 << 17;
constexpr std::size_t bytes = listed_bytes + (1 << 15) + 24;
constexpr std::size_t max_ranks = 4;

/// Unoptimised, the program is the reference, and on x86-64 it then converts in software.
#if defined(__OPTIMIZE__)
constexpr bool is_reference = false;
#else
constexpr bool is_reference = true;
#endif

std::vector<std::byte> make_inputs() {
  std::mt19937 random{1};  // NOLINT(bugprone-random-generator-seed): every run has the same input.
  std::vector<std::byte> inputs(max_ranks * bytes);
  for (std::byte& input : inputs) input = static_cast<std::byte>(random());
  for (std::size_t i = 0; i < listed_bytes; ++i) {
    inputs[i] = static_cast<std::byte>(i % 2 == 0 ? i >> 1 : i >> 9);
    inputs[bytes + i] = static_cast<std::byte>(i % 2 == 0 ? i >> 9 : i >> 1);
  }
  return inputs;
}

/// It is not a template, so that only the library's loops are compiled for each type and op.
[[gnu::noinline]] std::uint64_t digest_of(const Reducer& reducer, Weight weight) {
  static const std::vector<std::byte> inputs = make_inputs();
  std::vector<std::byte> result(bytes);
  std::vector<Operand> operands{{inputs.data(), weight}};
  std::uint64_t digest = 0;
  while (operands.size() < max_ranks) {
    operands.push_back({&inputs[operands.size() * bytes], weight});
    reducer.run(reducer.reduction, {operands, result.data(), bytes, true});
    for (const std::byte next : result)
      digest = (digest ^ static_cast<std::uint64_t>(next)) * 0x100000001b3U;
  }
  return digest;
}

template <class T, class Op>
void print_digest(const char* type, const char* name, Op op) {
  const auto bound = bind_reduction<T>(op, 3);
  const VectorLevel level = is_reference ? VectorLevel::baseline : best_vector_level();
  const Reducer reducer = make_reducer(bound.reduction, level);
  std::printf("%s %s %" PRIx64 "\n", type, name, digest_of(reducer, bound.weight));
}

template <class T>
void print_digests(const char* type) {
  print_digest<T>(type, "sum", ccl::sum);
  print_digest<T>(type, "max", ccl::max);
  if constexpr (RealElement<T>) {
    print_digest<T>(type, "prod", ccl::prod);
    print_digest<T>(type, "avg", ccl::avg);
    print_digest<T>(type, "scaled_sum", ccl::scaled_sum(0.3F));
  }
}

}  // namespace

int main() {
  print_digests<std::uint8_t>("uint8");
  print_digests<std::int32_t>("int32");
  print_digests<std::int64_t>("int64");
  print_digests<float>("float32");
  print_digests<double>("float64");
  print_digests<ccl::bfloat16>("bfloat16");
  print_digests<ccl::float16>("float16");
  print_digests<ccl::float8_e4m3>("float8_e4m3");
  print_digests<ccl::float8_e5m2>("float8_e5m2");
}
