// Times ccl and NCCL in turn, in the same threads and on the same streams and buffers.
//
// Ranks that share a GPU deadlock if one allocates, frees or loads a kernel while another's
// collective waits for it. So collectives run only inside `Rank::with_all`.

#include <algorithm>
#include <ccl/cuda.cuh>
#include <deque>
#include <functional>
#include <list>
#include <optional>
#include <span>
#include <string>
#include <thread>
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
  int nodes = 1;
  std::optional<int> max_ctas;
  std::string nccl_path = "libnccl.so.2";
  /// Plain first, since NCCL may add work to every launch once a communicator has been captured.
  std::vector<std::string_view> modes{"plain", "graph"};

  [[nodiscard]] int node_of(int rank) const { return rank * nodes / ranks; }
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
  /// One for each node.
  std::deque<Nccl> nccl;
  Nccl::Id nccl_id{};
  std::optional<int> max_ctas;
  /// For ccl, and then for each forced algorithm.
  std::vector<std::vector<ccl::InProcessBootstrap>> bootstraps;
};

struct Library {
  std::string_view name;
  std::function<void(std::span<float> in, std::span<float> out)> all_reduce;
};

class Rank {
 public:
  Rank(Job& job, int rank) : job_{job}, comm_{join(job, rank, 0, {})} {
    // Streams get hardware queues in order of creation, so NCCL's come after all of ours.
    job_.barrier.arrive_and_wait();
    if (plan().with_ccl) add_library("ccl", comm_);
    for (const auto& [name, algorithm] : forced_algorithms) {
      if (plan().with_algorithms)
        add_library(name, forced_.emplace_back(join(job, rank, forced_.size() + 1, algorithm)));
    }
    if (!job_.nccl.empty()) {
      job_.watchdog.enter("starting NCCL");
      const Nccl& nccl = job_.nccl.at(static_cast<std::size_t>(job.options.node_of(rank)));
      nccl_comm_ = nccl.join(job_.nccl_id, rank, comm_.size());
      libraries_.push_back({"NCCL", [this, &nccl](std::span<float> in, std::span<float> out) {
                              nccl.sum(nccl_comm_, in, out, stream_.get());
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

  static Communicator join(Job& job, int rank, std::size_t which,
                           std::optional<ccl::Algorithm> algorithm) {
    ccl::Config config{.max_ctas = job.max_ctas, .algo = algorithm};
    if (job.options.nodes > 1) config.hostid = "node" + std::to_string(job.options.node_of(rank));
    Communicator comm{job.bootstraps.at(which).at(static_cast<std::size_t>(rank)), config};
    job.barrier.arrive_and_wait();
    return comm;
  }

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
  Communicator comm_;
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

void run_rank(Job& job, int number, int device) {
  // Outside the `try`, so that a failure is reported before anything waits to free its memory.
  std::optional<Rank> rank;
  try {
    check(cudaSetDevice(device), "cudaSetDevice");
    rank.emplace(job, number);
    for (const std::string_view mode : job.options.modes) {
      for (const std::size_t bytes : job.options.plan.sizes) rank->compare({mode, bytes});
    }
  } catch (const std::exception& error) {
    fail_now("rank " + std::to_string(number) + ": " + error.what());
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
                  {"", "--nodes", "N", "hosts that the ranks pretend to be on",
                   [&](std::string_view text) { options.nodes = parse_int(text, 1, 128); }},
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
  // Through host memory, each library does best with its own few.
  const bool by_proxy = options.nodes > 1 || std::getenv("NCCL_P2P_DISABLE") != nullptr;
  if (!max_ctas && ranks_per_gpu > 1 && !by_proxy) max_ctas = std::min(32, 128 / ranks_per_gpu);
  print_fact("gpu", device_name(0));
  print_fact("ranks_per_gpu", std::to_string(ranks_per_gpu));
  print_fact("max_ctas", max_ctas ? std::to_string(*max_ctas) : "default");

  if (options.plan.with_peer) {
    configure_nccl(ranks_per_gpu > 1, max_ctas);
    for (int node = 0; node < options.nodes; ++node) {
      job.nccl.push_back(options.nodes == 1
                             ? Nccl{options.nccl_path}
                             : Nccl::as_host(options.nccl_path, "node" + std::to_string(node)));
    }
    print_fact("peer", "NCCL " + job.nccl.front().version());
    job.nccl_id = job.nccl.front().make_id();
  }
  job.max_ctas = max_ctas;
  while (job.bootstraps.size() <= forced_algorithms.size())
    job.bootstraps.push_back(ccl::InProcessBootstrap::create(options.ranks));
  std::vector<std::jthread> threads;
  threads.reserve(static_cast<std::size_t>(options.ranks));
  for (int rank = 0; rank < options.ranks; ++rank)
    threads.emplace_back(run_rank, std::ref(job), rank, rank % devices);
  return 0;
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) { return bench::run_main(argc, argv, bench::run); }
