#pragma once

#include "norm_planner.hpp"
#include "planner.hpp"
#include "transfer_order.hpp"
#include "windows.hpp"

namespace ccl::inline v1::detail {

/// Turns device calls into kernel launches.
class KernelLauncher {
 public:
  KernelLauncher(Membership& membership, const DeviceConnectivity& fabric, const Windows& windows,
                 const CostModel& model, std::uint32_t first_call)
      : log_{membership.log},
        monitor_{membership.monitor},
        journals_{membership.diagnosis.journals()},
        transfers_{membership.transfers},
        fabric_{fabric},
        resources_{*fabric.resources},
        windows_{windows},
        planner_{model},
        order_{resources_.order},
        last_call_{first_call} {}

  [[nodiscard]] const CostModel& model() const { return planner_.model(); }
  [[nodiscard]] const NormPlanner& norms() const { return norms_; }
  [[nodiscard]] const std::shared_ptr<StreamOrder>& order() const { return order_; }
  [[nodiscard]] GraphKeepAlive& graphs() { return graphs_; }

  /// Returns the number of the latest collective. It is right only if none was ever captured.
  [[nodiscard]] std::uint32_t last_call() const { return last_call_; }

  /// The tasks are all collectives or all transfers. `alone` is false if their group has both.
  MaybeError launch(std::span<const DeviceCall> tasks, Stream stream, bool alone = true) {
    const Result<Capture> capture = Capture::of(stream);
    if (!capture) return capture.error();
    const bool transfers = tasks.front().call.is_transfer();
    if (transfers) transfer_order_.sort(tasks);
    queue_sets_ = transfers ? transfer_order_.queue_sets() : std::span{&collective_queue_set, 1};
    if (MaybeError error = graphs_.attach(*capture)) return error;
    for (const DeviceCall& task : tasks) record(task.call, capture->id != 0);
    capture_ = capture->id;
    const auto lock = order_->lock();
    if (MaybeError error = order_->before_launch(queue_sets_, stream, *capture)) return error;
    if (MaybeError error = transfers ? launch_transfers(tasks, stream, alone)
                                     : launch_collectives(tasks, stream)) {
      return error;
    }
    return order_->after_launch(queue_sets_, stream, *capture);
  }

 private:
  /// Fewer calls than this are faster launched one by one than as a long list.
  static constexpr std::size_t min_batched = 4;
  static constexpr int small_blocks_a_processor = 4;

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
  static const void* reduction_of(const DeviceCall& task) {
    static constexpr std::array<std::byte, 16> nothing{};
    return task.reduction.empty() ? nothing.data() : task.reduction.data();
  }

  LaunchPlan plan(const DeviceCall& task) {
    return planner_.plan(task, windows_.may_share() && fabric_.peers.size <= max_cached_ranks);
  }

  Work plan_transfer(const DeviceCall& task) {
    const Call& call = task.call;
    Work work = plan(task).work;
    work.captured = capture_ != 0;
    work.first_channel = static_cast<std::uint16_t>(resources_.layout.channels());
    if (!fabric_.proxy || !fabric_.proxy->serves(call.peer)) return work;
    const Choice choice =
        choose_proxied_transfer(fabric_.proxy->transfers_to(call.peer), call.signature.bytes());
    work.protocol = choice.ll ? Protocol::ll : Protocol::simple;
    work.slicing = slice_call(call, work.schedule.algorithm, fabric_.peers.size,
                              {choice.channels, task.kernels->granule, choice.chunk});
    return work;
  }

  /// Puts the queues in place that the prepared works are the first to use.
  MaybeError install_queues(Stream stream) {
    return fabric_.proxy ? fabric_.proxy->install(queue_sets_, stream, capture_) : MaybeError{};
  }

  /// Has the proxy make the links that the work needs, and traces it.
  void prepare(const DeviceCall& task, const Work& work) const {
    if (fabric_.proxy) fabric_.proxy->prepare(work.schedule, work.slicing.channels);
    if (!log_.enabled(LogLevel::trace) && monitor_.timeline() == nullptr) return;
    const bool shared = work.access != BufferAccess::none;
    const char* const protocol =
        work.protocol <= Protocol::ll_small ? "LL" : (shared ? "zero copy" : "Simple");
    log_.trace("device {}, {}, {} blocks", describe(task.call, work.schedule.algorithm), protocol,
               work.slicing.channels);
    if (has_status && monitor_.timeline() != nullptr) {
      monitor_.timeline()->launched(task.call, algorithm_name(work.schedule.algorithm), protocol,
                                    work.slicing.channels);
    }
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

  MaybeError launch_collectives(std::span<const DeviceCall> tasks, Stream stream) {
    while (!tasks.empty()) {
      const std::size_t batchable =
          tasks.size() < min_batched || resources_.process_barrier ? 0 : count_batchable(tasks);
      const std::size_t count = batchable < min_batched ? 1 : batchable;
      const MaybeError error =
          count == 1 ? launch_one(tasks.front(), stream) : launch_batch(tasks.first(count), stream);
      if (error) return error;
      tasks = tasks.subspan(count);
    }
    return {};
  }

  MaybeError launch_one(const DeviceCall& task, Stream stream) {
    if (!NormPlanner::is_norm(task)) return launch_as(task.call.signature, task, stream);
    if (!norms_.is_fused()) {
      if (MaybeError error =
              launch_as(task.call.signature, NormPlanner::all_reduce_of(task), stream))
        return error;
    }
    const NormLaunch planned = norms_.plan(task);
    if (log_.enabled(LogLevel::trace))
      log_.trace("device {}, {} blocks", describe(task.call.signature), planned.blocks);
    return launch_call(planned.kernel, planned.blocks, planned.threads, stream, &planned.work,
                       &norms_.inboxes());
  }

  /// The ranks compare `signature`, which is that of the call that the user has made.
  MaybeError launch_as(const Signature& signature, const DeviceCall& task, Stream stream) {
    LaunchPlan planned = plan(task);
    Work& work = planned.work;
    work.signature = signature;
    if (work.protocol == Protocol::zero_copy) expose_buffers(work);
    prepare(task, work);
    if (MaybeError error = install_queues(stream)) return error;
    if (!task.call.parts.empty() || work.slicing.per_peer_counts()) {
      std::byte* const table = resources_.own(resources_.layout.parts);
      work.slicing.table = reinterpret_cast<const Extent*>(table);
      if (MaybeError error = upload_parts(table, task.call.parts, stream)) return error;
    }
    const auto launch_work = [&] {
      return launch_call(planned.kernel, work.slicing.channels, planned.threads, stream, &work,
                         reduction_of(task));
    };
    // With counts for each pair, the ranks do not agree on the number of passes.
    if (!resources_.process_barrier || work.slicing.per_peer_counts() ||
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

  /// Returns how many of the first tasks can share a kernel. Its blocks do not wait for each other
  /// between calls, so no call may depend on an earlier one.
  [[nodiscard]] std::size_t count_batchable(std::span<const DeviceCall> tasks) {
    const DeviceCall& first = tasks.front();
    if (first.kernels->ll_batch == nullptr) return 0;
    std::size_t count = 0;
    for (const DeviceCall& task :
         tasks.first(std::min<std::size_t>(tasks.size(), LongWorkList::capacity))) {
      const auto conflicts = [&](const DeviceCall& other) {
        return task.call.conflicts_with(other.call);
      };
      if (NormPlanner::is_norm(task) || plan(task).batch_kernel != first.kernels->ll_batch ||
          !std::ranges::equal(task.reduction, first.reduction) ||
          std::ranges::any_of(tasks.first(count), conflicts))
        break;
      ++count;
    }
    return count;
  }

  MaybeError launch_batch(std::span<const DeviceCall> tasks, Stream stream) {
    LongWorkList& list = empty_list();
    int blocks = 1;
    int threads = 0;
    for (const DeviceCall& task : tasks) {
      const Work& work = list.works[list.count++] = plan(task).work;
      prepare(task, work);
      blocks = std::max(blocks, work.slicing.channels);
      threads = std::max(threads, planner_.ll_threads(work));
    }
    if (MaybeError error = install_queues(stream)) return error;
    return launch_call(tasks.front().kernels->ll_batch, blocks, threads, stream, &list,
                       reduction_of(tasks.front()));
  }

  MaybeError launch_transfers(std::span<const DeviceCall> tasks, Stream stream, bool alone) {
    // A second launch would wait in a hardware queue, ahead of another rank's first.
    if (fabric_.shares_hardware_queues && tasks.size() > LongWorkList::capacity) {
      return Error{Errc::system, text("a group has {} transfers, but it can have only {} if more "
                                      "than 32 threads share a GPU",
                                      tasks.size(), LongWorkList::capacity)};
    }
    const auto sends = [](const DeviceCall& task) { return task.call.sends; };
    const bool exchanges = std::ranges::any_of(tasks, sends) && !std::ranges::all_of(tasks, sends);
    // Other ranks' kernels must fit on a shared GPU beside transfers that may wait for long.
    const int channels = resources_.layout.channels();
    const TransferOrder::Blocks limits{
        channels,
        fabric_.shares_gpu && !(alone && exchanges)
            ? QueueSizes::guaranteed_transfer_channels(channels, fabric_.peers.size)
            : channels,
        small_blocks_a_processor * fabric_.processors};
    for (std::span rest = transfer_order_.transfers(); !rest.empty();) {
      const std::span launched = rest.first(TransferOrder::count_for_launch(rest));
      rest = rest.subspan(launched.size());
      LongWorkList& list = empty_list();
      for (const TransferOrder::Transfer& transfer : launched)
        prepare(*transfer.task, list.works[list.count++] = plan_transfer(*transfer.task));
      if (MaybeError error = install_queues(stream)) return error;
      const int blocks = transfer_order_.assign_blocks(launched, list.works, limits);
      // More blocks than this rank's share of the GPU fit only if they are smaller.
      const int threads = block_threads / (blocks > channels ? small_blocks_a_processor : 1);
      // A short list has the same layout as the start of a long one.
      const KernelSet& kernels = *tasks.front().kernels;
      const bool few = list.count <= ShortWorkList::capacity;
      if (MaybeError error = launch_call(few ? kernels.few_transfers : kernels.many_transfers,
                                         blocks, threads, stream, &list))
        return error;
    }
    return {};
  }

  template <class... Parameters>
  MaybeError launch_call(const void* kernel, int blocks, int threads, Stream stream,
                         const Parameters*... parameters) {
    // A graph keeps ordinary edges, since the user may edit it. In a shared hardware queue, an
    // early start may wait for another rank's kernel instead of the stream's previous one.
    const bool early =
        capture_ == 0 && !fabric_.shares_hardware_queues && early_starts_.allows(kernel);
    return launch_kernel({kernel, blocks, threads, stream, early}, &resources_.device_comm,
                         parameters...);
  }

  LongWorkList& empty_list() {
    if (!list_) list_ = std::make_unique<LongWorkList>();
    list_->count = 0;
    return *list_;
  }

  const Log& log_;
  const Monitor& monitor_;
  Journals& journals_;
  TransferCounts& transfers_;
  const DeviceConnectivity& fabric_;
  const DeviceResources& resources_;
  const Windows& windows_;
  LaunchPlanner planner_;
  NormPlanner norms_{fabric_};
  std::shared_ptr<StreamOrder> order_;
  GraphKeepAlive graphs_;
  EarlyStarts early_starts_;
  std::uint32_t last_call_;
  TransferOrder transfer_order_{fabric_.peers.rank, fabric_.peers.size};
  /// The queue sets of the calls that are being launched, and the ID of their capture or 0.
  std::span<const int> queue_sets_;
  unsigned long long capture_ = 0;
  std::unique_ptr<LongWorkList> list_;
};

}  // namespace ccl::inline v1::detail
