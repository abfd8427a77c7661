#pragma once

#include <cuda_bf16.h>

#include <algorithm>
#include <array>
#include <functional>
#include <list>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "../common/device_data.cuh"
#include "device_counts.cuh"
#include "device_floors.cuh"
#include "device_job.cuh"
#include "gemm.cuh"
#include "rms_norm.cuh"
#include "task.hpp"

namespace bench {

/// Times ccl and NCCL in turn, in the same threads or processes and on the same streams.
///
/// Ranks that share a GPU deadlock if one allocates, frees or loads a kernel while another's
/// collective waits for it. So collectives run only inside `with_all`.
class DeviceComparison final : public Comparison {
 public:
  DeviceComparison(DeviceJob& job, int rank) : job_{job}, place_{rank, job.options.ranks, 0} {
    job_.watchdog.enter("starting ccl");
    ccl_comms_.push_back(job_.join_ccl(place_));
    stream_ = make_stream();
    data_.emplace(stream_.get());
    if (std::ranges::any_of(plan().workloads, &Workload::gemm)) gemm_.emplace();
    if (std::ranges::any_of(plan().workloads, &Workload::row_length))
      norm_.emplace(plan().capacity(place_.ranks), *data_, stream_.get());
    // Streams get hardware queues in order of creation, so NCCL's come after all of ours.
    job_.barrier();
    add_libraries(std::nullopt);
    if (rank == 0) print_fact("ccl_" + std::to_string(place_.ranks), ccl_comms_[0]->describe());
  }

  std::vector<Turn> turns(const Workload& workload, const Message& message) override {
    const auto fits = [&](const Library& library) { return library.ctas == workload.ctas; };
    if (std::none_of(libraries_.begin(), libraries_.end(), fits)) add_libraries(workload.ctas);
    return workload.bfloat16 ? turns_of<__nv_bfloat16>(workload, message)
                             : turns_of<float>(workload, message);
  }

  /// The driver reports only the free memory of a whole GPU, so the drop in it is divided equally
  /// among the GPU's ranks.
  double memory_bytes() override {
    return job_.largest(place_.rank,
                        (free_before_ - free_memory()) / job_.ranks_on_gpu_of(place_.rank));
  }

 private:
  /// Small calls just ahead of the timed ones start the ranks together, and keep the GPU busy while
  /// the host enqueues a graph.
  static constexpr int lead_in_graph_calls = 100;
  static constexpr int lead_in_plain_calls = 16;

  /// Many calls in a replay make the cost of launching it negligible. Plain launches are fewer, so
  /// that no rank fills its launch queue while the rank it waits for has yet to launch.
  static constexpr int max_graph_calls = 200;
  static constexpr int max_plain_calls = 64;
  static constexpr int min_calls = 4;

  /// NCCL aligns its windows to this.
  static constexpr std::size_t page = 4096;

  struct Buffers {
    RawSpan in;
    RawSpan out;
    /// Each half is a buffer of the lead-in.
    RawSpan small;
  };

  /// The calls of a round. Those with a norm each add to its residual.
  struct Repeats {
    int calls;
    unsigned row_length;
  };

  /// Enqueues one call or several.
  using Batch = std::function<void()>;

  struct Library {
    std::string_view name;
    /// It serves the workloads that ask for these blocks.
    std::optional<int> ctas;
    Buffers buffers;
    std::function<void(const Call& call, const Workload& workload)> enqueue;
    /// There is one for plain launches and one for graphs. Each is made when it is first needed.
    std::array<Batch, 2> lead_ins{};
  };

  [[nodiscard]] const Plan& plan() const { return job_.options.plan; }

  template <class Allocate>
  [[nodiscard]] Buffers make_buffers(const Allocate& allocate) const {
    const std::size_t bytes = (plan().capacity(place_.ranks) + page - 1) / page * page;
    return {allocate(bytes), allocate(bytes), allocate(page)};
  }

  Buffers make_ordinary_buffers() {
    return make_buffers([this](std::size_t bytes) {
      return RawSpan{memory_.emplace_back(allocate_on_device<std::byte>(bytes)).get(), bytes};
    });
  }

  Buffers make_windows(const Nccl& nccl, const Nccl::Handle& comm) {
    return make_buffers([&](std::size_t bytes) {
      void* start = window_memory_.emplace_back(nccl.allocate(bytes)).get();
      const RawSpan memory{static_cast<std::byte*>(start), bytes};
      job_.barrier();
      windows_.push_back(nccl.open_window(comm, memory));
      job_.barrier();
      return memory;
    });
  }

  /// Reads the free memory at a moment when no rank allocates.
  double free_memory() {
    std::size_t free = 0;
    std::size_t total = 0;
    job_.barrier();
    check(cudaMemGetInfo(&free, &total), "cudaMemGetInfo");
    job_.barrier();
    return static_cast<double>(free);
  }

  void add_libraries(std::optional<int> ctas) {
    job_.watchdog.enter("starting ccl");
    if (ctas) ccl_comms_.push_back(job_.join_ccl(place_, ctas));
    add_last_ccl("ccl", ctas);
    if (plan().has("default")) add_last_ccl("default", ctas);
    for (const auto& [name, algorithm] : forced_algorithms) {
      if (!plan().has(name)) continue;
      ccl_comms_.push_back(job_.join_ccl(place_, ctas, algorithm));
      add_last_ccl(name, ctas);
    }
    if (!job_.nccl_name().empty()) add_nccl(ctas);
    for (const Library& library : libraries_)
      data_->fill(view_as<float>(library.buffers.small), {Pattern{}, 0});
  }

  void add_last_ccl(std::string_view name, std::optional<int> ctas) {
    const auto enqueue = [this, name, comm = ccl_comms_.back().get()](const Call& call,
                                                                      const Workload& workload) {
      if (call.kind == Kind::all_to_all_v)
        return comm->enqueue(call, counts_.sent(), counts_.received(), stream_.get());
      if (workload.order && name != "default")
        return comm->enqueue(call, *workload.order, stream_.get());
      if (workload.row_length != 0)
        return comm->enqueue_norm(call, norm_->buffers(workload.row_length), stream_.get());
      comm->enqueue(call, workload.bfloat16, stream_.get());
    };
    libraries_.push_back({name, ctas, buffers_, enqueue});
  }

  /// With windows, NCCL has buffers of its own and ccl keeps the ordinary ones.
  void add_nccl(std::optional<int> ctas) {
    job_.watchdog.enter("starting NCCL");
    const Nccl& nccl = job_.nccl_of(place_.rank);
    const Nccl::Handle& comm = nccl_comms_.emplace_back(job_.join_nccl(place_, ctas));
    const auto enqueue = [this, &nccl, &comm](const Call& call, const Workload& workload) {
      if (call.kind == Kind::all_to_all_v)
        return counts_.exchange_by_nccl(nccl, comm, call, stream_.get());
      nccl.enqueue(comm, call, workload.bfloat16, stream_.get());
      if (workload.row_length != 0) norm_->enqueue(call.out, workload.row_length);
    };
    for (const std::string_view name : {"nccl", "pinned"}) {
      if (plan().has(name)) libraries_.push_back({name, ctas, buffers_, enqueue});
    }
    if (plan().has("windows"))
      libraries_.push_back({"windows", ctas, make_windows(nccl, comm), enqueue});
  }

  /// Runs `work` between two moments at which no rank has anything on the GPU.
  template <class Work>
  void with_all(const Work& work) {
    job_.barrier();
    work();
    synchronize(stream_.get());
    for (const auto& comm : ccl_comms_) comm->check();
    job_.barrier();
  }

  Batch repeat(const Batch& call, int calls, bool graph) {
    // NCCL connects and allocates at the first call of each size, which a capture must not hold.
    with_all(call);
    Batch plain = [call, calls] {
      for (int i = 0; i < calls; ++i) call();
    };
    if (!graph) return plain;
    graphs_.push_back(capture(stream_.get(), plain));
    return [this, index = graphs_.size() - 1] { launch(graphs_[index], stream_.get()); };
  }

  const Batch& lead_in_of(Library& library, bool graph) {
    Batch& lead_in = library.lead_ins[graph ? 1 : 0];
    if (!lead_in) {
      const RawSpan small = library.buffers.small;
      const Call call{Kind::all_reduce, small.first(8), small.subspan(page / 2, 8), {}, place_};
      const Workload workload{"lead-in", collective_of(Kind::all_reduce)};
      lead_in = repeat([&library, call, workload] { library.enqueue(call, workload); },
                       graph ? lead_in_graph_calls : lead_in_plain_calls, graph);
    }
    return lead_in;
  }

  template <class T>
  std::vector<Turn> turns_of(const Workload& workload, const Message& message) {
    const int max_calls =
        std::min(plan().max_calls, workload.graph ? max_graph_calls : max_plain_calls);
    const int calls = calls_per_round(message.bytes, plan().round_bytes, min_calls,
                                      workload.gemm ? min_calls : max_calls);
    std::vector<Turn> found;
    const auto add = [&](std::string_view name, Library& leader, const Task<T>& task,
                         const Batch& call) {
      const Batch lead_in = lead_in_of(leader, workload.graph);
      const Batch with_gemm = [this, call] { gemm_->beside(stream_.get(), call); };
      const Batch timed = repeat(workload.gemm ? with_gemm : call, calls, workload.graph);
      const bool is_floor = name == "gemm" || name == "latency" || name == "copy";
      const Repeats repeats{calls, is_floor ? 0 : workload.row_length};
      found.push_back({name, message, [=, this](std::uint32_t seed) {
                         return time_round(name, message, task, lead_in, timed, repeats, seed);
                       }});
    };
    const auto task_in = [&](const Buffers& buffers) {
      return make_task(workload.collective, message, place_, view_as<T>(buffers.in),
                       view_as<T>(buffers.out));
    };

    for (Library& library : libraries_) {
      if (!plan().has(library.name) || library.ctas != workload.ctas) continue;
      const Task<T> task = task_in(library.buffers);
      if (task.kind == Kind::all_to_all_v) counts_.set(task.counts, stream_.get());
      const Call call = call_of(task);
      add(library.name, library, task,
          [&library, call, &workload] { library.enqueue(call, workload); });
    }
    // A baseline kernel does not synchronize the ranks, so it uses ccl's lead-in.
    const std::span<T> in = view_as<T>(buffers_.in);
    const std::span<T> out = view_as<T>(buffers_.out);
    if (plan().has("gemm") && workload.gemm)
      add("gemm", libraries_.front(), empty_task(place_, in, out), [] {});
    if (plan().has("latency") && has_latency_floor(message)) {
      add("latency", libraries_.front(), empty_task(place_, in, out),
          [this] { enqueue_nothing(stream_.get()); });
    }
    if (plan().has("copy") && has_copy_floor(message)) {
      const Task<T> task = copy_like(task_in(buffers_), in, out);
      const Call call = call_of(task);
      add("copy", libraries_.front(), task,
          [this, call] { enqueue_copy(call.in, call.out, stream_.get()); });
    }
    return found;
  }

  template <class T>
  static Call call_of(const Task<T>& task) {
    return {task.kind,
            std::as_writable_bytes(task.in),
            std::as_writable_bytes(task.out),
            {},
            task.place};
  }

  template <class T>
  double time_round(std::string_view library, const Message& message, const Task<T>& task,
                    const Batch& lead_in, const Batch& timed, Repeats repeats, std::uint32_t seed) {
    const int digits = std::is_same_v<T, float> ? 24 : 8;
    const Pattern pattern{.ranks = place_.ranks, .seed = seed, .digits = digits};
    task.reset(*data_, pattern);
    // The turn before may have had another size.
    if (task.kind == Kind::all_to_all_v) counts_.set(task.counts, stream_.get());
    const RawSpan out = std::as_writable_bytes(task.out);
    if (repeats.row_length != 0) norm_->reset(out);
    double seconds = 0;
    with_all([&] {
      lead_in();
      seconds = timer_.seconds(stream_.get(), timed);
    });
    const std::uint64_t wrong =
        repeats.row_length != 0
            ? norm_->count_wrong(out, repeats.row_length, pattern, repeats.calls)
            : task.count_wrong(*data_, pattern);
    require_correct(wrong, library, place_.rank, message.bytes);
    return job_.largest(place_.rank, seconds) / repeats.calls;
  }

  DeviceJob& job_;
  Position place_;
  std::vector<DeviceMemory<std::byte>> memory_;
  Buffers buffers_ = make_ordinary_buffers();
  DeviceCounts counts_{place_.ranks};
  double free_before_ = free_memory();
  std::vector<std::unique_ptr<DeviceCcl>> ccl_comms_;
  Stream stream_;
  StreamTimer timer_;
  std::optional<DeviceData> data_;
  std::optional<Gemm> gemm_;
  std::optional<RmsNorm> norm_;
  std::list<Nccl::Handle> nccl_comms_;
  std::vector<Nccl::Handle> window_memory_;
  std::vector<Nccl::Handle> windows_;
  /// ccl comes first, whether or not it is timed.
  std::list<Library> libraries_;
  // The graphs are kept to the end, since NCCL frees what a destroyed graph held during a later
  // collective. They are declared after the communicators, whose destruction waits for them.
  std::vector<Graph> graphs_;
};

}  // namespace bench
