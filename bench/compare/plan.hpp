#pragma once

#include <algorithm>
#include <array>
#include <ccl/config.hpp>
#include <chrono>
#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "../common/run_main.hpp"
#include "../perf/collectives.hpp"

// What ccl-compare asks one of its programs to measure.
namespace bench {

/// A message size, spelled `BYTES` or `BYTES@OFFSET`.
struct Message {
  /// The size of the larger buffer.
  std::size_t bytes = 0;
  /// The input starts this many elements into its allocation, and the output three times as many.
  std::size_t offset = 0;
};

inline constexpr unsigned max_row_length = 8192;

/// A collective and the way it is called, spelled as in `all_reduce+graph+bf16`.
struct Workload {
  std::string name;
  Collective collective;
  std::vector<Message> messages{};
  bool graph = false;
  bool bfloat16 = false;
  /// On the host, the send and the receive are started apart, and then waited for.
  bool async = false;
  /// Each call runs beside a matrix product, and is done when both are.
  bool gemm = false;
  /// The blocks of a rank, spelled as in `+4blocks`. The libraries make communicators for them.
  std::optional<int> ctas{};
  /// If it is not 0, a residual and RMSNorm follow, on rows of this length: `+bf16+4096norm`.
  unsigned row_length = 0;
  /// ccl's call is reproducible, spelled `+rank` or `+pairwise`.
  std::optional<ccl::Order> order{};
};

struct Plan {
  std::vector<Workload> workloads;
  /// The lower bounds, `latency`, `copy` and `gemm`, count as libraries. So does `default`, which
  /// is ccl without the workload's order, and `pinned`, which is NCCL with one channel.
  std::vector<std::string> libraries;
  int rounds = 7;
  int max_calls = 4000;
  /// On a GPU, a round has enough calls to move about this much.
  std::size_t round_bytes = 512 << 20;
  /// All messages take turns, so that a drift of the machine's speed reaches them alike.
  bool together = false;
  /// Reports MiB a rank after each message, instead of its times.
  bool memory = false;
  std::chrono::seconds timeout{30};

  [[nodiscard]] bool has(std::string_view library) const {
    // nvcc 13.0 rejects std::ranges::find here.
    return std::find(libraries.begin(), libraries.end(), library) != libraries.end();
  }

  /// Returns the bytes that a buffer needs to hold any of the messages.
  [[nodiscard]] std::size_t capacity(int ranks) const;
};

inline constexpr std::array<std::pair<std::string_view, ccl::Algorithm>, 3> forced_algorithms{
    {{"direct", ccl::Algorithm::direct},
     {"ring", ccl::Algorithm::ring},
     {"tree", ccl::Algorithm::tree}}};

/// The command line of ccl-compare-cuda.
struct DeviceOptions {
  static constexpr int max_ranks = 128;

  Plan plan;
  int ranks = 2;
  /// Each rank is a process, and not a thread.
  bool processes = false;
  int nodes = 1;
  std::optional<int> max_ctas;
  std::string nccl_path = "libnccl.so.2";
  bool describe = false;
  bool start_up = false;
};

/// These return nothing if the arguments asked for the help, which they have then printed.
std::optional<Plan> parse_host_plan(Arguments arguments);
std::optional<DeviceOptions> parse_device_options(Arguments arguments);

}  // namespace bench
