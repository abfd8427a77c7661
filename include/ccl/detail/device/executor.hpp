#pragma once

#include <array>
#include <chrono>
#include <memory>
#include <new>
#include <optional>
#include <string>
#include <thread>

#include "../topo/explain.hpp"
#include "../topo/nvml.hpp"
#include "group_chain.hpp"
#include "kernel_watch.hpp"
#include "launcher.hpp"

namespace ccl::inline v1::detail {

/// A communicator's device side: checks calls, and has them launched and watched.
class CudaExecutor final : public DeviceExecutor {
 public:
  CudaExecutor(const DeviceStart& start, DeviceFabric fabric)
      : membership_{start.membership},
        control_{membership_.control},
        first_call_{start.routing.plan.first_count},
        fabric_{std::move(fabric)},
        windows_{fabric_, start.context, zero_copy()} {
    if (!fabric_.resources) {
      membership_.log.warn("device calls will fail: {}", unjoined().what());
      return;
    }
    const Topology& topology = start.routing.topology;
    const ExecutorCosts costs =
        device_costs(topology, start.link_kinds, fabric_.resources->layout.sizes(),
                     fabric_.peers.access(start.routing.plan), zero_copy());
    launcher_.emplace(
        membership_, fabric_, windows_,
        CostModel{topology, takes_turns() ? in_turns(costs) : costs, membership_.config},
        first_call_);
    watch_.emplace(membership_, *fabric_.resources);
  }

  ~CudaExecutor() override {
    if (!launcher_) return;
    watch_.reset();
    fabric_.proxy.reset();
    const DeviceScope scope{fabric_.device};
    const RelaxedCapture relaxed;
    if (launcher_->order()->is_idle()) {
      launcher_->graphs().bequeath(std::move(fabric_.resources));
    } else {
      // A kernel is stuck behind the user's own work, and will need the memory when it runs.
      [[maybe_unused]] const auto* leaked =
          new (std::nothrow) std::shared_ptr{std::move(fabric_.resources)};
    }
    launcher_.reset();
    GraphHold::free_unclaimed();
  }

  [[nodiscard]] int device() const override { return fabric_.device; }

  [[nodiscard]] std::string describe() const override {
    if (!launcher_) return text("device calls: none, since {}\n", unjoined().what());
    const ArenaLayout& layout = fabric_.resources->layout;
    return text(
        "device all_reduce: {}\ndevice calls: up to {} blocks, {} MiB of queues, zero copy {}\n{}",
        launcher_->tuning().model().describe(), layout.channels(), layout.bytes >> 20,
        zero_copy_scope(), describe_proxy());
  }

  [[nodiscard]] bool is_device_memory(const void* buffer) const override {
    return PointerFacts::of(fabric_.driver, buffer).on_device();
  }

  [[nodiscard]] MaybeError check_buffer(const void* buffer) const override {
    const PointerFacts facts = PointerFacts::of(fabric_.driver, buffer);
    if (facts.managed != 0 || (facts.on_device() && facts.device == fabric_.device)) return {};
    if (!facts.on_device()) {
      if (facts.device_address == reinterpret_cast<CUdeviceptr>(buffer)) return {};
      return invalid_argument(
          "a call with a stream takes device, managed or pinned memory, but a buffer is on the "
          "host and not pinned");
    }
    return invalid_argument("a buffer is on device {}, but the communicator is bound to device {}",
                            facts.device, fabric_.device);
  }

  [[nodiscard]] MaybeError check_joined() const override {
    return launcher_ ? MaybeError{} : unjoined();
  }

  MaybeError launch(const DeviceJob& job) override {
    const DeviceScope scope{fabric_.device};
    MaybeError error = fatal(launcher_->launch({&job, 1}, job.stream));
    if (error) poison(job);
    return error;
  }

  void poison(const DeviceJob& job) override { poison(job.call, job.stream); }

  MaybeError fork(std::span<const DeviceJob> jobs, std::vector<Stream>& taken) override {
    for (const DeviceJob& job : jobs) chains_[job.call.is_transfer() ? 1 : 0].jobs.push_back(job);
    return each_chain([&](GroupChain& chain) { return chain.fork(taken); });
  }

  MaybeError launch_forked() override {
    const bool alone = chains_[0].jobs.empty() || chains_[1].jobs.empty();
    return each_chain([&](GroupChain& chain) {
      MaybeError error = control_.health().failed() ? control_.health().failure() : MaybeError{};
      if (!error && !chain.jobs.empty())
        error = launcher_->launch(chain.jobs, chain.stream(), alone);
      for (const DeviceJob& job : chain.jobs) {
        if (error) poison(job.call, chain.stream());
      }
      return error;
    });
  }

  MaybeError join() override {
    return each_chain([](GroupChain& chain) { return chain.join(); });
  }

  Result<std::shared_ptr<void>> register_buffer(ByteView buffer,
                                                const AllGather& all_gather) override {
    const DeviceScope scope{fabric_.device};
    const RelaxedCapture relaxed;
    return windows_.open(buffer, all_gather);
  }

  void collect_faults() override {
    if (watch_) watch_->collect_faults();
  }

  void release_streams() override {
    if (watch_) watch_->release_streams();
  }

  // Relaxed, in both: each word says all.
  [[nodiscard]] bool has_failed_call() const override {
    return launcher_ && std::atomic_ref{fabric_.resources->status_block().call_failed}.load(
                            std::memory_order_relaxed) != 0;
  }

  void count_replays() override {
    for (int peer = 0; launcher_ && peer < control_.size(); ++peer) {
      for (const bool sends : {false, true}) {
        const std::atomic_ref count{
            fabric_.resources->status_block().replayed[transfer_line(peer, sends)]};
        membership_.transfers.count(Activity::device, peer, sends,
                                    count.load(std::memory_order_relaxed));
      }
    }
  }

  [[nodiscard]] bool is_idle() const override {
    const DeviceScope scope{fabric_.device};
    const RelaxedCapture relaxed;
    return !launcher_ || launcher_->order()->is_idle();
  }

  void synchronize() override {
    if (!launcher_) return;
    const DeviceScope scope{fabric_.device};
    const RelaxedCapture relaxed;
    await_idle(Clock::time_point::max());
  }

  std::uint32_t drain() override {
    if (!launcher_) return first_call_;
    release_streams();
    const DeviceScope scope{fabric_.device};
    const RelaxedCapture relaxed;
    // Longer than the timeout, so that a kernel that waits in vain is diagnosed first.
    const auto timeout = timeout_of(membership_.config);
    const auto slack = std::chrono::seconds{timeout.count() == 0 ? 0 : 2};
    await_idle(deadline_after(timeout, Clock::now() + slack));
    collect_faults();
    std::uint32_t calls = launcher_->last_call();
    // Only the device knows how often a graph was replayed.
    if (launcher_->graphs().was_captured() && !control_.health().failed()) {
      (void)copy_on(fabric_.side_streams[0].get(), &calls,
                    &fabric_.resources->device_comm.channels->calls, sizeof calls);
    }
    return calls;
  }

  void stop_sending() override {
    if (fabric_.proxy) fabric_.proxy->stop();
  }

 private:
  /// The failure is reported in any case, so an error here adds nothing.
  void poison(const Call& call, Stream stream) const {
    if (call.written.bytes == 0) return;
    const DeviceScope scope{fabric_.device};
    void* const output = reinterpret_cast<void*>(call.written.offset);
    (void)cuda_failure(cudaMemsetAsync(output, poison_byte, call.written.bytes, stream), "");
  }

  /// Kernels end by themselves on a failure or a timeout, unless they are stuck behind other work.
  void await_idle(Clock::time_point deadline) const {
    std::optional<Clock::time_point> after_failure;
    for (RunningClock clock; !launcher_->order()->is_idle();) {
      // Relaxed: the word says all. The kernel bounds that wait itself.
      const bool withdraws =
          !has_failed_call() && std::atomic_ref{fabric_.resources->status_block().withdrawing}.load(
                                    std::memory_order_relaxed) != 0;
      if (withdraws || (!after_failure && control_.health().failed()))
        after_failure = clock.now() + std::chrono::seconds{1};
      if (clock.now() >= after_failure.value_or(deadline)) return;
      std::this_thread::sleep_for(std::chrono::microseconds{100});
    }
  }

  [[nodiscard]] Error unjoined() const {
    return invalid_argument("device calls take at most {} ranks, and there are {}",
                            max_device_ranks, control_.size());
  }

  [[nodiscard]] bool takes_turns() const {
    return fabric_.resources && fabric_.resources->process_barrier;
  }

  [[nodiscard]] bool zero_copy() const {
    return membership_.config.zero_copy.value_or(true) && !takes_turns();
  }

  [[nodiscard]] std::string describe_proxy() const {
    if (!fabric_.proxy) return {};
    const ProxyResources& proxy = fabric_.resources->proxy;
    return text("device proxy: for ranks{}; payloads {}; flags {}\n",
                abridge(fabric_.peers.apart_from(control_.rank())), proxy.payloads, proxy.flags);
  }

  [[nodiscard]] const char* zero_copy_scope() const {
    if (takes_turns()) return "off, because the processes take turns on one GPU";
    if (!zero_copy()) return "off, because CCL_ZERO_COPY is 0";
    if (!fabric_.all_mapped) return "off, because not all GPUs reach each other";
    return fabric_.shared_addresses ? "between the user's buffers" : "between registered buffers";
  }

  /// The peers' kernels would wait for one that could not be launched.
  MaybeError fatal(const MaybeError& error) {
    if (!error) return {};
    return control_.fail(own_failure(control_.rank(), *error));
  }

  template <class Visit>
  MaybeError each_chain(const Visit& visit) {
    const DeviceScope scope{fabric_.device};
    const MaybeError first = fatal(visit(chains_[0]));
    const MaybeError second = fatal(visit(chains_[1]));
    return first ? first : second;
  }

  Membership& membership_;
  ControlPlane& control_;
  std::uint32_t first_call_;
  DeviceFabric fabric_;
  Windows windows_;
  std::optional<KernelLauncher> launcher_;
  std::optional<KernelWatch> watch_;
  std::array<GroupChain, 2> chains_{GroupChain{fabric_.side_streams[0].get()},
                                    GroupChain{fabric_.side_streams[1].get()}};
};

template <>
struct DeviceSupport<CudaP2p> {
  static constexpr auto read_gpus = &NvmlReader::read_installed;

  static Result<int> count() {
    int devices = 0;
    if (MaybeError error = cuda_failure(cudaGetDeviceCount(&devices), "count the GPUs"))
      return *error;
    return devices;
  }

  static MaybeError select(int device) {
    const cudaError_t status = cudaSetDevice(device);
    const MaybeError error = cuda_failure(status, text("use device {}", device));
    return status == cudaErrorInvalidDevice ? invalid_argument("{}", error->what()) : error;
  }

  static DeviceScope borrow(const DeviceExecutor* executor) {
    return DeviceScope{executor->device()};
  }

  static Result<std::unique_ptr<DeviceExecutor>> start(const DeviceStart& start) {
    Result<DeviceFabric> fabric = DeviceSetup::run(start);
    if (!fabric) return fabric.error();
    return std::unique_ptr<DeviceExecutor>{
        std::make_unique<CudaExecutor>(start, std::move(*fabric))};
  }
};

}  // namespace ccl::inline v1::detail
