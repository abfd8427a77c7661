// Times ccl and NCCL in turn, in the same threads and on the same streams and buffers.
//
// Ranks that share a GPU deadlock if one allocates, frees or loads a kernel while another's
// collective waits for it. So collectives run only inside `Rank::with_all`.

#include <algorithm>
#include <ccl/cuda.cuh>
#include <functional>
#include <list>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "../common/device_data.cuh"
#include "../common/thread_barrier.hpp"
#include "nccl.hpp"
#include "rounds.hpp"

namespace bench {
namespace {

using Communicator = ccl::Communicator<ccl::CudaStack>;

/// Small calls just ahead of the timed ones start the ranks together, and keep the GPU busy while
/// the host enqueues a graph.
constexpr std::size_t lead_in_count = 2;
constexpr int lead_in_graph_calls = 100;
constexpr int lead_in_plain_calls = 16;

/// Many calls in a replay make the cost of launching it negligible. Plain launches are fewer, so
/// that no rank fills its launch queue while the rank it waits for has yet to launch.
constexpr int most_graph_calls = 200;
constexpr int most_plain_calls = 64;

struct Options {
  Plan plan;
  int ranks = 2;
  std::optional<int> max_ctas;
  std::string nccl_path = "libnccl.so.2";
  /// Plain first, since NCCL may add work to every launch once a communicator has been captured.
  std::vector<std::string_view> modes{"plain", "graph"};
};

/// What the ranks' threads share.
struct Job {
  explicit Job(const Options& chosen)
      : options{chosen},
        watchdog{chosen.plan.timeout},
        barrier{chosen.ranks},
        seconds(static_cast<std::size_t>(chosen.ranks)) {}

  const Options& options;
  Watchdog watchdog;
  ThreadBarrier barrier;
  std::vector<double> seconds;
  std::optional<Nccl> nccl;
  Nccl::Id nccl_id{};
  ccl::Config config;
  /// For each forced algorithm.
  std::vector<std::vector<ccl::InProcessBootstrap>> bootstraps;
};

struct Library {
  std::string_view name;
  std::function<void(std::span<float> in, std::span<float> out)> all_reduce;
};

class Rank {
 public:
  Rank(Job& job, Communicator& comm) : job_{job}, comm_{comm} {
    // Streams get hardware queues in order of creation, so NCCL's come after all of ours.
    job_.barrier.arrive_and_wait();
    if (plan().with_ccl) add_library("ccl", comm_);
    for (const auto& bootstraps : job_.bootstraps) {
      const auto& [name, algorithm] = forced_algorithms.at(forced_.size());
      ccl::Config config = job_.config;
      config.algo = algorithm;
      add_library(name,
                  forced_.emplace_back(bootstraps[static_cast<std::size_t>(comm_.rank())], config));
    }
    if (job_.nccl) {
      job_.watchdog.enter("starting NCCL");
      nccl_comm_ = job_.nccl->join(job_.nccl_id, comm_.rank(), comm_.size());
      libraries_.push_back({"NCCL", [this](std::span<float> in, std::span<float> out) {
                              job_.nccl->sum(nccl_comm_, in, out, stream_.get());
                            }});
    }
    data_.fill(lead_in_buffer(0), {Pattern{}, 0});
  }

  void compare(const Cell& cell) {
    const bool graph = cell.mode == "graph";
    const int calls =
        calls_per_round(cell.bytes, 512 << 20, 4, graph ? most_graph_calls : most_plain_calls);
    const std::span in{in_.get(), cell.bytes / sizeof(float)};
    const std::span out{out_.get(), in.size()};

    std::vector<Turn> turns;
    for (const Library& library : libraries_) {
      job_.watchdog.enter("preparing " + std::string{library.name} + ", " + std::string{cell.mode} +
                          ", " + std::to_string(cell.bytes) + " bytes");
      const Batch lead_in = prepare(library, lead_in_buffer(0), lead_in_buffer(1),
                                    graph ? lead_in_graph_calls : lead_in_plain_calls, graph);
      const Batch timed = prepare(library, in, out, calls, graph);
      turns.push_back({library.name, [=, this, name = library.name](std::uint32_t seed) {
                         return time_round(name, lead_in, timed, in, out, seed) / calls;
                       }});
    }
    take_turns(plan(), cell, turns, job_.watchdog, comm_.rank() == 0);
  }

 private:
  /// Enqueues a number of calls.
  using Batch = std::function<void()>;

  void add_library(std::string_view name, Communicator& comm) {
    libraries_.push_back({name, [this, &comm](std::span<float> in, std::span<float> out) {
                            comm.all_reduce(in, out, ccl::sum, stream_.get());
                          }});
  }

  [[nodiscard]] const Plan& plan() const { return job_.options.plan; }

  [[nodiscard]] std::span<float> lead_in_buffer(std::size_t which) const {
    return {lead_in_.get() + which * lead_in_stride, lead_in_count};
  }

  /// Runs `work` between two moments at which no rank has anything on the GPU.
  template <class Work>
  void with_all(const Work& work) {
    job_.barrier.arrive_and_wait();
    work();
    synchronize(stream_.get());
    comm_.check();
    job_.barrier.arrive_and_wait();
  }

  Batch prepare(const Library& library, std::span<float> in, std::span<float> out, int calls,
                bool graph) {
    // NCCL connects and allocates at the first call of each size, which a capture must not hold.
    with_all([&] { library.all_reduce(in, out); });
    Batch plain = [&library, in, out, calls] {
      for (int call = 0; call < calls; ++call) library.all_reduce(in, out);
    };
    if (!graph) return plain;
    graphs_.push_back(capture(stream_.get(), plain));
    return [this, index = graphs_.size() - 1] { launch(graphs_[index], stream_.get()); };
  }

  double time_round(std::string_view library, const Batch& lead_in, const Batch& timed,
                    std::span<float> in, std::span<float> out, std::uint32_t seed) {
    const Pattern pattern{.ranks = comm_.size(), .seed = seed};
    data_.fill(in, {pattern, comm_.rank()});
    data_.poison(std::as_writable_bytes(out));
    with_all([&] {
      lead_in();
      job_.seconds[static_cast<std::size_t>(comm_.rank())] = timer_.seconds(stream_.get(), timed);
    });
    require_correct(data_.count_wrong(out, Pattern::Reduced{pattern}), library, comm_.rank(),
                    out.size_bytes());
    return std::ranges::max(job_.seconds);
  }

  /// Both lead-in buffers are aligned as an allocation is.
  static constexpr std::size_t lead_in_stride = 256 / sizeof(float);

  Job& job_;
  Communicator& comm_;
  std::size_t capacity_ = std::ranges::max(plan().sizes) / sizeof(float);
  Stream stream_ = make_stream();
  StreamTimer timer_;
  DeviceData data_{stream_.get()};
  DeviceMemory<float> in_ = allocate_on_device<float>(capacity_);
  DeviceMemory<float> out_ = allocate_on_device<float>(capacity_);
  DeviceMemory<float> lead_in_ = allocate_on_device<float>(2 * lead_in_stride);
  std::list<Communicator> forced_;
  Nccl::Comm nccl_comm_;
  std::vector<Library> libraries_;
  // Kept to the end: NCCL frees what a destroyed graph held during a later collective. Declared
  // after the communicator, whose destruction waits for them.
  std::vector<Graph> graphs_;
};

void run_rank(Job& job, Communicator& comm) {
  // Outside the `try`, so that a failure is reported before anything waits to free its memory.
  std::optional<Rank> rank;
  try {
    job.barrier.arrive_and_wait();
    rank.emplace(job, comm);
    for (const std::string_view mode : job.options.modes) {
      for (const std::size_t bytes : job.options.plan.sizes) rank->compare({mode, bytes});
    }
  } catch (const std::exception& error) {
    fail_now("rank " + std::to_string(comm.rank()) + ": " + error.what());
  }
  job.barrier.arrive_and_wait();
  job.watchdog.enter("shutting down");
}

Options parse_options(Arguments arguments) {
  Options options;
  const auto set_modes = [&](std::string_view list) {
    options.modes = split_list(list);
    for (const std::string_view mode : options.modes) parse_choice(mode, {"graph", "plain"});
    std::ranges::partition(options.modes, [](std::string_view mode) { return mode == "plain"; });
  };
  options.plan = parse_plan(
      arguments, {{"", "--ranks", "N", "threads, spread over the GPUs",
                   [&](std::string_view text) { options.ranks = parse_int(text, 1, 128); }},
                  {"", "--max-ctas", "N", "blocks a rank, for both libraries",
                   [&](std::string_view text) { options.max_ctas = parse_int(text, 1); }},
                  {"", "--nccl", "FILE", "the libnccl.so.2 to load",
                   [&](std::string_view text) { options.nccl_path = text; }},
                  {"", "--modes", "LIST", "graph, plain or both", set_modes}});
  return options;
}

/// A variable that the user has set stays as it is.
void configure_nccl(bool shared_gpu, std::optional<int> max_ctas) {
  ::setenv("NCCL_SOCKET_IFNAME", "lo", 0);
  ::setenv("NCCL_IB_DISABLE", "1", 0);
  ::setenv("NCCL_RAS_ENABLE", "0", 0);
  if (shared_gpu) {
    ::setenv("NCCL_MULTI_RANK_GPU_ENABLE", "1", 0);
    ::setenv("NCCL_NVLS_ENABLE", "0", 0);
  }
  if (max_ctas) {
    ::setenv("NCCL_MIN_CTAS", std::to_string(*max_ctas).c_str(), 0);
    ::setenv("NCCL_MAX_CTAS", std::to_string(*max_ctas).c_str(), 0);
  }
}

int run(Arguments arguments) {
  const Options options = parse_options(arguments);
  Job job{options};
  const int devices = start_cuda();

  // The blocks of all ranks on a GPU must be resident at once.
  const int ranks_per_gpu = (options.ranks + devices - 1) / devices;
  std::optional<int> max_ctas = options.max_ctas;
  if (!max_ctas && ranks_per_gpu > 1) max_ctas = std::min(32, 128 / ranks_per_gpu);
  print_fact("gpu", device_name(0));
  print_fact("ranks_per_gpu", std::to_string(ranks_per_gpu));
  print_fact("max_ctas", max_ctas ? std::to_string(*max_ctas) : "default");

  if (options.plan.with_peer) {
    configure_nccl(ranks_per_gpu > 1, max_ctas);
    job.nccl.emplace(options.nccl_path);
    print_fact("peer", "NCCL " + job.nccl->version());
    job.nccl_id = job.nccl->make_id();
  }
  job.config.max_ctas = max_ctas;
  while (options.plan.with_algorithms && job.bootstraps.size() < forced_algorithms.size()) {
    job.bootstraps.push_back(ccl::InProcessBootstrap::create(options.ranks));
  }
  ccl::run_local<ccl::CudaStack>(
      options.ranks, [&job](Communicator& comm) { run_rank(job, comm); }, job.config);
  return 0;
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) { return bench::run_main(argc, argv, bench::run); }
