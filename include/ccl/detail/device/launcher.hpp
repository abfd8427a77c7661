#pragma once

#include "planner.hpp"
#include "windows.hpp"

namespace ccl::inline v1::detail {

/// Turns device calls into kernel launches.
class KernelLauncher {
 public:
  KernelLauncher(Membership& membership, const DeviceConnectivity& fabric, const Windows& windows,
                 const CostModel& model, std::uint32_t first_call)
      : log_{membership.log},
        journals_{membership.diagnosis.journals()},
        transfers_{membership.transfers},
        fabric_{fabric},
        resources_{*fabric.resources},
        windows_{windows},
        planner_{model},
        order_{resources_.order},
        last_call_{first_call} {}

  [[nodiscard]] const CostModel& model() const { return planner_.model(); }
  [[nodiscard]] const std::shared_ptr<StreamOrder>& order() const { return order_; }
  [[nodiscard]] GraphKeepAlive& graphs() { return graphs_; }

  /// Returns the number of the latest collective. It is right only if none was ever captured.
  [[nodiscard]] std::uint32_t last_call() const { return last_call_; }

  /// The jobs are all collectives or all transfers. `alone` is false if their group has both.
  MaybeError launch(std::span<const DeviceCall> jobs, Stream stream, bool alone = true) {
    const Result<Capture> capture = Capture::of(stream);
    if (!capture) return capture.error();
    const bool transfers = jobs.front().call.is_transfer();
    queue_sets_.clear();
    for (const DeviceCall& job : jobs) {
      if (index_of(queue_sets_, queue_set_of(job)) < 0) queue_sets_.push_back(queue_set_of(job));
    }
    if (MaybeError error = graphs_.attach(*capture)) return error;
    for (const DeviceCall& job : jobs) record(job.call, capture->id != 0);
    const auto lock = order_->lock();
    if (MaybeError error = order_->before_launch(queue_sets_, stream, *capture)) return error;
    if (MaybeError error = transfers ? launch_transfers(jobs, stream, alone, capture->id != 0)
                                     : launch_collectives(jobs, stream)) {
      return error;
    }
    return order_->after_launch(queue_sets_, stream, *capture);
  }

 private:
  /// Fewer calls than this are faster launched one by one than as a long list.
  static constexpr std::size_t min_batched = 4;

  static int queue_set_of(const DeviceCall& job) {
    return job.call.is_transfer() ? transfer_queue_set(job.call.peer, job.call.sends)
                                  : collective_queue_set;
  }

  void record(const Call& call, bool captured) {
    Signature signature = call.signature;
    if (!call.is_transfer() && !captured) signature.sequence = ++last_call_;
    if (call.is_transfer())
      transfers_.count(Activity::device, call.peer, call.sends, captured ? 0 : 1, call.where);
    (captured ? journals_.captured : journals_.device)
        .record(signature, !call.is_transfer() && !graphs_.was_captured(), call.peer, call.sends,
                call.where);
  }

  /// A reduction without state is still a kernel parameter, so it needs an address.
  static const void* reduction_of(const DeviceCall& job) {
    static constexpr std::array<std::byte, 16> nothing{};
    return job.reduction.empty() ? nothing.data() : job.reduction.data();
  }

  LaunchPlan plan(const DeviceCall& job) { return planner_.plan(job, windows_.may_share()); }

  /// Has the proxy make the links that the work needs, and traces it.
  void prepare(const DeviceCall& job, const Work& work) const {
    if (fabric_.proxy) fabric_.proxy->prepare(work.schedule, work.slicing.channels);
    if (!log_.enabled(LogLevel::trace)) return;
    const bool shared = work.access != BufferAccess::none;
    log_.trace("device {}, {}, {} blocks", describe(job.call, work.schedule.algorithm),
               work.protocol <= Protocol::ll_small ? "LL" : (shared ? "zero copy" : "Simple"),
               work.slicing.channels);
  }

  /// Finds out how the peers can reach the buffers of a zero-copy call.
  void expose_buffers(Work& work) const {
    const int rank = resources_.device_comm.rank;
    const Collective collective = work.signature.collective;
    // All ranks must expose their buffers in the same way, but only the root has an input.
    if (collective == Collective::broadcast && work.schedule.root != rank) work.input = work.output;
    // In place, the peers would overwrite what has yet to be sent.
    if (collective == Collective::all_to_all && work.input == work.output) return;
    const auto view = [&](std::uintptr_t buffer, bool only_own_part) {
      const Extent used = only_own_part ? work.slicing.part(rank) : Extent{0, work.slicing.total};
      return ByteView{reinterpret_cast<const std::byte*>(buffer + used.offset), used.bytes};
    };
    work.access = windows_.access(view(work.input, collective == Collective::all_gather),
                                  view(work.output, collective == Collective::reduce_scatter));
  }

  MaybeError launch_collectives(std::span<const DeviceCall> jobs, Stream stream) {
    while (!jobs.empty()) {
      const std::size_t batchable =
          jobs.size() < min_batched || resources_.process_barrier ? 0 : count_batchable(jobs);
      const std::size_t count = batchable < min_batched ? 1 : batchable;
      const MaybeError error =
          count == 1 ? launch_one(jobs.front(), stream) : launch_batch(jobs.first(count), stream);
      if (error) return error;
      jobs = jobs.subspan(count);
    }
    return {};
  }

  MaybeError launch_one(const DeviceCall& job, Stream stream) {
    LaunchPlan planned = plan(job);
    Work& work = planned.work;
    if (work.protocol == Protocol::zero_copy) expose_buffers(work);
    prepare(job, work);
    if (!job.call.parts.empty()) {
      std::byte* const table = resources_.own(resources_.layout.parts);
      work.slicing.table = reinterpret_cast<const Extent*>(table);
      if (MaybeError error = upload_parts(table, job.call.parts, stream)) return error;
    }
    const auto launch_work = [&] {
      return launch_kernel(planned.kernel, work.slicing.channels, planned.threads, stream,
                           &resources_.device_comm, &work, reduction_of(job));
    };
    // With counts for each pair, the ranks do not agree on the number of passes.
    if (!resources_.process_barrier || work.slicing.pairwise() ||
        info_of(work.schedule.algorithm).kernel != KernelFamily::direct)
      return launch_work();
    // Processes that take turns launch each pass after a barrier, so that no kernel has to wait.
    MaybeError error;
    const std::int64_t passes = separate_passes(work.schedule.algorithm, work.slicing.rounds);
    for (work.pass = 0; !error && work.pass < passes; ++work.pass) {
      if (work.pass > 0)
        error = resources_.process_barrier->enqueue(fabric_.driver, work.signature, stream);
      if (!error) error = launch_work();
    }
    return error;
  }

  /// Returns how many of the first jobs can share a kernel. Its blocks do not wait for each other
  /// between calls, so no call may depend on an earlier one.
  [[nodiscard]] std::size_t count_batchable(std::span<const DeviceCall> jobs) {
    const DeviceCall& first = jobs.front();
    std::size_t count = 0;
    for (const DeviceCall& job :
         jobs.first(std::min<std::size_t>(jobs.size(), LongWorkList::capacity))) {
      const auto conflicts = [&](const DeviceCall& other) {
        return job.call.conflicts_with(other.call);
      };
      if (plan(job).batch_kernel != first.kernels->ll_batch ||
          !std::ranges::equal(job.reduction, first.reduction) ||
          std::ranges::any_of(jobs.first(count), conflicts))
        break;
      ++count;
    }
    return count;
  }

  MaybeError launch_batch(std::span<const DeviceCall> jobs, Stream stream) {
    LongWorkList& list = empty_list();
    int blocks = 1;
    int threads = 0;
    for (const DeviceCall& job : jobs) {
      const Work& work = list.works[list.count++] = plan(job).work;
      prepare(job, work);
      blocks = std::max(blocks, work.slicing.channels);
      threads = std::max(threads, planner_.ll_threads(work));
    }
    return launch_kernel(jobs.front().kernels->ll_batch, blocks, threads, stream,
                         &resources_.device_comm, &list, reduction_of(jobs.front()));
  }

  /// Launches the first transfer of every queue set, then the second, and so on. So in a group that
  /// needs several launches, a receive never waits behind the sends that it would make room for.
  MaybeError launch_transfers(std::span<const DeviceCall> jobs, Stream stream, bool alone,
                              bool captured) {
    std::array<int, max_queue_sets> seen{};
    ordered_.clear();
    for (const DeviceCall& job : jobs) {
      ordered_.emplace_back(seen[static_cast<std::size_t>(queue_set_of(job))]++, &job);
    }
    std::sort(ordered_.begin(), ordered_.end());
    const auto sends = [](const DeviceCall& job) { return job.call.sends; };
    const bool exchanges = std::ranges::any_of(jobs, sends) && !std::ranges::all_of(jobs, sends);
    // Other ranks' kernels must fit on a shared GPU beside transfers that may wait for long.
    const int channels = resources_.layout.channels();
    const int block_limit =
        fabric_.shares_gpu && !(alone && exchanges)
            ? QueueSizes::guaranteed_transfer_channels(channels, resources_.device_comm.size)
            : channels;
    for (std::span rest{ordered_}; !rest.empty();) {
      std::size_t count = std::min<std::size_t>(rest.size(), LongWorkList::capacity);
      while (count < rest.size() && rest[count].first == rest[count - 1].first) --count;
      if (MaybeError error = launch_transfer_list(rest.first(count), block_limit, stream, captured))
        return error;
      rest = rest.subspan(count);
    }
    return {};
  }

  /// A transfer, and how many of its queue set come before it in the group.
  using OrderedJob = std::pair<int, const DeviceCall*>;

  MaybeError launch_transfer_list(std::span<const OrderedJob> jobs, int block_limit, Stream stream,
                                  bool captured) {
    LongWorkList& list = empty_list();
    std::array<int, max_queue_sets> blocks_of_set{};
    for (const auto& [order, job] : jobs) {
      Work& work = list.works[list.count++] = plan(*job).work;
      work.captured = captured;
      prepare(*job, work);
      int& wanted = item(blocks_of_set, queue_set_of(*job));
      wanted = std::max(wanted, work.slicing.channels);
    }
    // Receives from one peer into one buffer keep their order only within one block.
    for (std::size_t later = 0; later < jobs.size(); ++later) {
      const DeviceCall& job = *jobs[later].second;
      if (jobs[later].first == 0 || job.call.sends) continue;
      for (const auto& [order, earlier] : jobs.first(later)) {
        if (queue_set_of(*earlier) == queue_set_of(job) && job.call.conflicts_with(earlier->call))
          item(blocks_of_set, queue_set_of(job)) = 1;
      }
    }
    // The queue sets share this rank's part of the GPU, but each needs a block.
    const int sets = max_queue_sets - static_cast<int>(std::ranges::count(blocks_of_set, 0));
    const int max_blocks = std::clamp(resources_.layout.channels() / sets, 1, block_limit);
    std::array<int, max_queue_sets> first_blocks{};
    int blocks = 0;
    for (std::size_t set = 0; set < first_blocks.size(); ++set) {
      blocks_of_set[set] = std::min(blocks_of_set[set], max_blocks);
      first_blocks[set] = std::exchange(blocks, blocks + blocks_of_set[set]);
    }
    for (std::size_t i = 0; i < jobs.size(); ++i) {
      const auto set = static_cast<std::size_t>(queue_set_of(*jobs[i].second));
      list.works[i].first_block = static_cast<std::uint16_t>(first_blocks[set]);
      list.works[i].blocks = static_cast<std::uint16_t>(blocks_of_set[set]);
      list.works[i].first_channel = static_cast<std::uint16_t>(resources_.layout.channels());
    }
    // A short list has the same layout as the start of a long one.
    const DeviceCall& any = *jobs.front().second;
    const bool few = list.count <= ShortWorkList::capacity;
    // More blocks than this rank's share of the GPU fit only if they are smaller.
    const int threads = blocks > resources_.layout.channels() ? block_threads / 4 : block_threads;
    return launch_kernel(few ? any.kernels->few_transfers : any.kernels->many_transfers, blocks,
                         threads, stream, &resources_.device_comm, &list);
  }

  LongWorkList& empty_list() {
    if (!list_) list_ = std::make_unique<LongWorkList>();
    list_->count = 0;
    return *list_;
  }

  const Log& log_;
  Journals& journals_;
  TransferCounts& transfers_;
  const DeviceConnectivity& fabric_;
  const DeviceResources& resources_;
  const Windows& windows_;
  LaunchPlanner planner_;
  std::shared_ptr<StreamOrder> order_;
  GraphKeepAlive graphs_;
  std::uint32_t last_call_;
  std::vector<int> queue_sets_;
  std::vector<OrderedJob> ordered_;
  std::unique_ptr<LongWorkList> list_;
};

}  // namespace ccl::inline v1::detail
