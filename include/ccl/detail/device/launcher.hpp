#pragma once

#include <algorithm>
#include <array>
#include <memory>
#include <span>
#include <vector>

#include "quick_work.hpp"
#include "tuning.hpp"
#include "windows.hpp"

namespace ccl::inline v1::detail {

/// Turns device calls into kernel launches.
class KernelLauncher {
 public:
  KernelLauncher(Membership& membership, const DeviceFabric& fabric, const Windows& windows,
                 const CostModel& model, std::uint32_t first_call)
      : log_{membership.log},
        journals_{membership.diagnosis.journals()},
        transfers_{membership.transfers},
        fabric_{fabric},
        resources_{*fabric.resources},
        windows_{windows},
        tuning_{model},
        order_{resources_.order},
        last_call_{first_call} {}

  [[nodiscard]] const DeviceTuning& tuning() const { return tuning_; }
  [[nodiscard]] const std::shared_ptr<StreamOrder>& order() const { return order_; }
  [[nodiscard]] GraphHold& graphs() { return graphs_; }

  /// The number of the latest collective, if none was ever captured.
  [[nodiscard]] std::uint32_t last_call() const { return last_call_; }

  /// The jobs are all collectives or all transfers. `alone` is false if their group has both.
  MaybeError launch(std::span<const DeviceJob> jobs, Stream stream, bool alone = true) {
    const Result<Capture> capture = Capture::of(stream);
    if (!capture) return capture.error();
    const bool transfers = jobs.front().call.is_transfer();
    lines_.clear();
    for (const DeviceJob& job : jobs) {
      if (std::find(lines_.begin(), lines_.end(), line_of(job)) == lines_.end()) {
        lines_.push_back(line_of(job));
      }
    }
    if (MaybeError error = graphs_.attach(*capture)) return error;
    for (const DeviceJob& job : jobs) record(job.call, capture->id != 0);
    if (MaybeError error = order_->enter(lines_, stream, *capture)) return error;
    if (MaybeError error = transfers ? launch_transfers(jobs, stream, alone, capture->id != 0)
                                     : launch_collectives(jobs, stream)) {
      return error;
    }
    return order_->leave(lines_, stream, *capture);
  }

 private:
  /// Fewer calls are quicker launched one by one than as a long list.
  static constexpr std::size_t min_batched = 4;

  static int line_of(const DeviceJob& job) {
    return job.call.is_transfer() ? transfer_line(job.call.peer, job.call.sends) : collective_line;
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

  /// A fold without state is still a parameter.
  static const void* reduction_of(const DeviceJob& job) {
    static constexpr std::array<std::byte, 16> nothing{};
    return job.reduction.empty() ? nothing.data() : job.reduction.data();
  }

  PlannedWork plan(const DeviceJob& job) {
    PlannedWork planned = tuning_.plan(job, windows_.may_share());
    Work& work = planned.work;
    if (work.protocol != Protocol::zero_copy) return planned;
    // Ranks must show their buffers in the same way, and off the root there is no input.
    if (work.schedule.pattern == Pattern::two_shot_broadcast &&
        work.schedule.root != resources_.device_comm.rank)
      work.input = work.output;
    work.exposure = exposure(work);
    return planned;
  }

  void announce(const DeviceJob& job, const Work& work) const {
    if (fabric_.proxy) fabric_.proxy->prepare(work.schedule, work.slicing.channels);
    if (!log_.enabled(LogLevel::trace)) return;
    const bool shared = work.exposure != BufferAccess::hidden;
    log_.trace("device {}, {}, {} blocks", describe(job.call, work.schedule.pattern),
               work.protocol <= Protocol::packed ? "eager" : (shared ? "zero copy" : "staged"),
               work.slicing.channels);
  }

  [[nodiscard]] std::uint16_t exposure(const Work& work) const {
    const Extent own = work.slicing.part(resources_.device_comm.rank);
    const Extent whole{0, work.slicing.total};
    const auto view = [](std::uintptr_t buffer, Extent extent) {
      return ByteView{reinterpret_cast<const std::byte*>(buffer + extent.offset), extent.bytes};
    };
    const Pattern pattern = work.schedule.pattern;
    // The peers would overwrite what has yet to be sent.
    if (pattern == Pattern::direct_all_to_all && work.input == work.output)
      return BufferAccess::hidden;
    return windows_.exposure(
        view(work.input, pattern == Pattern::direct_all_gather ? own : whole),
        view(work.output, pattern == Pattern::direct_reduce_scatter ? own : whole));
  }

  MaybeError launch_collectives(std::span<const DeviceJob> jobs, Stream stream) {
    while (!jobs.empty()) {
      const std::size_t alike =
          jobs.size() < min_batched || resources_.process_barrier ? 0 : count_batchable(jobs);
      const std::size_t count = alike < min_batched ? 1 : alike;
      const MaybeError error =
          count == 1 ? launch_one(jobs.front(), stream) : launch_batch(jobs.first(count), stream);
      if (error) return error;
      jobs = jobs.subspan(count);
    }
    return {};
  }

  MaybeError launch_one(const DeviceJob& job, Stream stream) {
    auto [work, threads, quick_kernel] = plan(job);
    announce(job, work);
    if (!job.call.parts.empty()) {
      std::byte* const table = resources_.own(resources_.layout.parts);
      work.slicing.table = reinterpret_cast<const Extent*>(table);
      if (MaybeError error = upload_parts(KernelRegistry::upload, table, job.call.parts, stream)) {
        return error;
      }
    }
    const void* kernel = work.protocol == Protocol::ll ? job.kernels->ll : job.kernels->simple;
    // With counts for each pair, the ranks do not agree on the number of rounds.
    if (resources_.process_barrier && algorithm_of(work.schedule.pattern) == Algorithm::direct &&
        !work.slicing.pairwise())
      return launch_passes(kernel, work, threads, job, stream);
    if (quick_kernel != nullptr) return launch_quick(quick_kernel, work, job, stream);
    return launch_kernel(kernel, work.slicing.channels, threads, stream, &resources_.device_comm,
                         &work, reduction_of(job));
  }

  MaybeError launch_quick(const void* kernel, const Work& work, const DeviceJob& job,
                          Stream stream) const {
    const DeviceComm& device_comm = resources_.device_comm;
    const QuickWork quick = QuickWork::of(work, device_comm.rank, device_comm.size);
    return launch_kernel(kernel, work.slicing.channels, DeviceTuning::quick_threads(work), stream,
                         &device_comm, &quick, reduction_of(job));
  }

  /// Each pass finds its messages there, so no kernel waits.
  MaybeError launch_passes(const void* kernel, Work work, int threads, const DeviceJob& job,
                           Stream stream) {
    MaybeError error;
    const std::int64_t passes = separate_passes(work.schedule.pattern, work.slicing.rounds);
    for (work.pass = 0; !error && work.pass < passes; ++work.pass) {
      if (work.pass > 0)
        error = resources_.process_barrier->pass(fabric_.driver, work.signature, stream);
      if (!error) {
        error = launch_kernel(kernel, work.slicing.channels, threads, stream,
                              &resources_.device_comm, &work, reduction_of(job));
      }
    }
    return error;
  }

  /// The blocks of a kernel do not wait for each other between its calls.
  static bool depends_on(const DeviceJob& job, std::span<const DeviceJob> earlier) {
    return std::ranges::any_of(
        earlier, [&](const DeviceJob& other) { return job.call.conflicts_with(other.call); });
  }

  [[nodiscard]] std::size_t count_batchable(std::span<const DeviceJob> jobs) {
    const DeviceJob& first = jobs.front();
    std::size_t count = 0;
    for (const DeviceJob& job : jobs) {
      if (count == LongWorkList::capacity || job.kernels != first.kernels ||
          !std::equal(job.reduction.begin(), job.reduction.end(), first.reduction.begin()) ||
          !job.call.parts.empty() || plan(job).work.protocol != Protocol::ll ||
          depends_on(job, jobs.first(count))) {
        break;
      }
      ++count;
    }
    return count;
  }

  MaybeError launch_batch(std::span<const DeviceJob> jobs, Stream stream) {
    LongWorkList& list = empty_list();
    int blocks = 1;
    int threads = 0;
    for (const DeviceJob& job : jobs) {
      const PlannedWork planned = plan(job);
      announce(job, planned.work);
      list.works[list.count++] = planned.work;
      blocks = std::max(blocks, planned.work.slicing.channels);
      threads = std::clamp(planned.threads, threads, simple_threads);
    }
    return launch_kernel(jobs.front().kernels->batch, blocks, threads, stream,
                         &resources_.device_comm, &list, reduction_of(jobs.front()));
  }

  /// Takes the first transfer of every line, then the second, and so on. So a group that needs
  /// several launches never has a receive wait behind the sends that it would make room for.
  MaybeError launch_transfers(std::span<const DeviceJob> jobs, Stream stream, bool alone,
                              bool captured) {
    std::array<int, max_lines> seen{};
    turns_.clear();
    for (const DeviceJob& job : jobs) {
      turns_.emplace_back(seen[static_cast<std::size_t>(line_of(job))]++, &job);
    }
    std::sort(turns_.begin(), turns_.end());
    const auto sends = [](const DeviceJob& job) { return job.call.sends; };
    const bool exchanges = std::ranges::any_of(jobs, sends) && !std::ranges::all_of(jobs, sends);
    // Other ranks' kernels must fit on a shared GPU beside transfers that may wait for long.
    const int channels = resources_.layout.channels();
    const int widest =
        fabric_.shares_gpu && !(alone && exchanges)
            ? QueueSizes::sure_transfer_channels(channels, resources_.device_comm.size)
            : channels;
    for (std::span rest{turns_}; !rest.empty();) {
      std::size_t count = std::min<std::size_t>(rest.size(), LongWorkList::capacity);
      while (count < rest.size() && rest[count].first == rest[count - 1].first) --count;
      if (MaybeError error = launch_turns(rest.first(count), widest, stream, captured))
        return error;
      rest = rest.subspan(count);
    }
    return {};
  }

  using Turn = std::pair<int, const DeviceJob*>;

  MaybeError launch_turns(std::span<const Turn> turns, int widest, Stream stream, bool captured) {
    LongWorkList& list = empty_list();
    std::array<int, max_lines> blocks_of_line{};
    for (const auto& [turn, job] : turns) {
      Work& work = list.works[list.count++] = plan(*job).work;
      work.captured = captured;
      announce(*job, work);
      int& most = item(blocks_of_line, line_of(*job));
      most = std::max(most, work.slicing.channels);
    }
    // Receives from one peer into one buffer keep their order only within one block.
    for (std::size_t later = 0; later < turns.size(); ++later) {
      const DeviceJob& job = *turns[later].second;
      if (turns[later].first == 0 || job.call.sends) continue;
      for (const auto& [turn, earlier] : turns.first(later)) {
        if (line_of(*earlier) == line_of(job) && job.call.conflicts_with(earlier->call))
          item(blocks_of_line, line_of(job)) = 1;
      }
    }
    const int max_blocks = std::min(max_blocks_a_line(blocks_of_line), widest);
    std::array<int, max_lines> first_blocks{};
    int blocks = 0;
    for (std::size_t line = 0; line < first_blocks.size(); ++line) {
      blocks_of_line[line] = std::min(blocks_of_line[line], max_blocks);
      first_blocks[line] = std::exchange(blocks, blocks + blocks_of_line[line]);
    }
    for (std::size_t i = 0; i < turns.size(); ++i) {
      const auto line = static_cast<std::size_t>(line_of(*turns[i].second));
      list.works[i].first_block = static_cast<std::uint16_t>(first_blocks[line]);
      list.works[i].blocks = static_cast<std::uint16_t>(blocks_of_line[line]);
      list.works[i].first_channel = static_cast<std::uint16_t>(resources_.layout.channels());
    }
    // A short list is the start of a long one.
    const DeviceJob& any = *turns.front().second;
    const bool few = list.count <= ShortWorkList::capacity;
    // More blocks than this rank's share of the GPU fit only if they are smaller.
    const int threads = blocks > resources_.layout.channels() ? simple_threads / 4 : simple_threads;
    return launch_kernel(few ? any.kernels->few_transfers : any.kernels->many_transfers, blocks,
                         threads, stream, &resources_.device_comm, &list, reduction_of(any));
  }

  /// The lines share this rank's part of the GPU, but each needs a block.
  [[nodiscard]] int max_blocks_a_line(std::span<const int> wanted) const {
    const auto lines =
        std::count_if(wanted.begin(), wanted.end(), [](int blocks) { return blocks > 0; });
    return std::max(resources_.layout.channels() / static_cast<int>(lines), 1);
  }

  LongWorkList& empty_list() {
    if (!list_) list_ = std::make_unique<LongWorkList>();
    list_->count = 0;
    return *list_;
  }

  const Log& log_;
  Journals& journals_;
  TransferCounts& transfers_;
  const DeviceFabric& fabric_;
  const DeviceResources& resources_;
  const Windows& windows_;
  DeviceTuning tuning_;
  std::shared_ptr<StreamOrder> order_;
  GraphHold graphs_;
  std::uint32_t last_call_;
  std::vector<int> lines_;
  std::vector<Turn> turns_;
  std::unique_ptr<LongWorkList> list_;
};

}  // namespace ccl::inline v1::detail
