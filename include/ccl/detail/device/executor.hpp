#pragma once

#include "../topo/explain.hpp"
#include "group_chain.hpp"
#include "kernel_watch.hpp"
#include "launcher.hpp"
#include "suspension.hpp"

namespace ccl::inline v1::detail {

/// The device side of a communicator. It checks buffers, and owns the launcher and the kernel
/// watch.
class CudaExecutor final : public DeviceExecutor {
 public:
  CudaExecutor(const DeviceStart& start, DeviceConnectivity fabric)
      : membership_{start.membership},
        control_{membership_.control},
        context_{start.context},
        fabric_{std::move(fabric)},
        windows_{fabric_, start.context, zero_copy()} {
    const Topology& topology = start.routing.topology;
    const ExecutorCosts costs =
        device_costs(topology, start.link_kinds, fabric_.resources->layout.sizes(), fabric_.access,
                     zero_copy() && fabric_.shared_addresses);
    launcher_.emplace(
        membership_, fabric_, windows_,
        CostModel{topology, takes_turns() ? time_sliced(costs) : costs, membership_.config},
        start.routing.plan.first_count);
    watch_.emplace(membership_, *fabric_.resources);
  }

  ~CudaExecutor() override {
    watch_.reset();
    fabric_.proxy.reset();
    const DeviceScope scope{fabric_.device};
    const RelaxedCapture relaxed;
    if (launcher_->order()->is_idle()) {
      launcher_->graphs().hand_to_graphs(std::move(fabric_.resources));
    } else {
      // A kernel is stuck behind the user's own work, and will need the memory when it runs.
      [[maybe_unused]] const auto* leaked =
          new (std::nothrow) std::shared_ptr{std::move(fabric_.resources)};
    }
    launcher_.reset();
    free_unused_memory(fabric_.driver);
  }

  [[nodiscard]] int device() const override { return fabric_.device; }

  [[nodiscard]] std::string describe() const override {
    const ArenaLayout& layout = fabric_.resources->layout;
    return text(
        "device all_reduce: {}\ndevice calls: up to {} blocks, {} MiB of queues, zero copy {}\n{}",
        launcher_->model().describe(), layout.channels(), layout.bytes >> 20, zero_copy_scope(),
        launcher_->norms().describe() + describe_host_queues() + describe_proxy());
  }

  [[nodiscard]] bool is_device_memory(const void* buffer) const override {
    return PointerAttributes::of(fabric_.driver, buffer).on_device();
  }

  [[nodiscard]] MaybeError check_buffer(const void* buffer) const override {
    const PointerAttributes pointer = PointerAttributes::of(fabric_.driver, buffer);
    if (pointer.managed != 0 || (pointer.on_device() && pointer.device == fabric_.device))
      return {};
    if (!pointer.on_device()) {
      if (pointer.device_address == reinterpret_cast<CUdeviceptr>(buffer)) return {};
      return invalid_argument(
          "a call with a stream takes device, managed or pinned memory, but a buffer is on the "
          "host and not pinned");
    }
    return invalid_argument("a buffer is on device {}, but the communicator is bound to device {}",
                            pointer.device, fabric_.device);
  }

  MaybeError launch(const DeviceCall& task) override {
    const DeviceScope scope{fabric_.device};
    MaybeError error = fail_on(launcher_->launch({&task, 1}, task.stream));
    if (error) poison(task);
    return error;
  }

  void poison(const DeviceCall& task) override { poison(task, task.stream); }

  MaybeError fork(std::span<const DeviceCall> tasks, std::vector<Stream>& taken) override {
    for (const DeviceCall& task : tasks)
      chains_[task.call.is_transfer() ? 1 : 0].tasks.push_back(task);
    return each_chain([&](GroupChain& chain) { return chain.fork(taken); });
  }

  MaybeError launch_forked() override {
    const bool alone = chains_[0].tasks.empty() || chains_[1].tasks.empty();
    return each_chain([&](GroupChain& chain) {
      MaybeError error = control_.health().failed() ? control_.health().failure() : MaybeError{};
      if (!error && !chain.tasks.empty())
        error = launcher_->launch(chain.tasks, chain.stream(), alone);
      for (const DeviceCall& task : chain.tasks) {
        if (error) poison(task, chain.stream());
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

  Result<std::shared_ptr<void>> register_window(const WindowRequest& request,
                                                const AllGather& all_gather,
                                                WindowHandle& handle) override {
    const DeviceScope scope{fabric_.device};
    const RelaxedCapture relaxed;
    auto held = PeerWindow::open(fabric_, membership_, request, all_gather, handle);
    if (held) handle.number = watch_->add_window(request.where);
    return held;
  }

  void collect_faults() override { watch_->collect_faults(); }

  void release_streams() override { watch_->release_streams(); }

  // Relaxed, here and below: these words guard no other data.
  [[nodiscard]] bool has_failed_call() const override {
    return std::atomic_ref{fabric_.resources->status_block().call_failed}.load(
               std::memory_order_relaxed) != 0;
  }

  void count_replays() override {
    for (int peer = 0; peer < control_.size(); ++peer) {
      for (const bool sends : {false, true}) {
        const std::atomic_ref count{
            fabric_.resources->status_block().replayed[transfer_queue_set(peer, sends)]};
        membership_.transfers.count(Activity::device, peer, sends,
                                    count.load(std::memory_order_relaxed));
      }
    }
  }

  [[nodiscard]] bool is_idle() const override {
    const DeviceScope scope{fabric_.device};
    const RelaxedCapture relaxed;
    return launcher_->order()->is_idle();
  }

  void synchronize() override {
    const DeviceScope scope{fabric_.device};
    const RelaxedCapture relaxed;
    await_idle(Clock::time_point::max());
  }

  std::uint32_t drain() override {
    release_streams();
    const DeviceScope scope{fabric_.device};
    const RelaxedCapture relaxed;
    // Waits longer than the timeout, so that a stalled kernel is diagnosed first.
    const auto timeout = timeout_of(membership_.config);
    const auto slack = std::chrono::seconds{timeout.count() == 0 ? 0 : 2};
    await_idle(deadline_after(timeout, Clock::now() + slack));
    collect_faults();
    std::uint32_t calls = launcher_->last_call();
    // Only the device knows how often a graph was replayed.
    if (launcher_->graphs().was_captured() && !control_.health().failed()) {
      const void* const counter =
          suspension_.locate(*fabric_.resources, &fabric_.resources->device_comm.channels->calls);
      Stream stream = fabric_.side_streams[0].get();
      (void)cuda_failure(cudaMemcpyAsync(&calls, counter, sizeof calls, cudaMemcpyDefault, stream),
                         "");
      (void)cuda_failure(cudaStreamSynchronize(stream), "");
    }
    return calls;
  }

  void stop_sending() override {
    if (fabric_.proxy) fabric_.proxy->stop();
  }

  // The remaining functions serve the drop-in's ncclCommSuspend. They are not virtual, so other
  // programs do not contain them.

  /// Like `synchronize`, but also waits for the replays of graphs that record no event.
  void await_kernels() {
    synchronize();
    if (membership_.config.graph_mixing_support.value_or(true) || control_.health().failed() ||
        !launcher_->graphs().was_captured())
      return;
    const DeviceScope scope{fabric_.device};
    (void)fail_on(cuda_failure(cudaDeviceSynchronize(), "wait for the GPU"));
  }

  /// Gives the arena back. Every rank must have been through `await_kernels`, and nothing may be
  /// launched until `resume`, which is collective. An error of either fails the communicator.
  MaybeError suspend() {
    const DeviceScope scope{fabric_.device};
    const RelaxedCapture relaxed;
    return fail_on(suspension_.suspend(fabric_, context_));
  }
  MaybeError resume() {
    const DeviceScope scope{fabric_.device};
    const RelaxedCapture relaxed;
    return fail_on(suspension_.resume(fabric_, context_));
  }
  [[nodiscard]] bool is_suspended() const { return suspension_.is_active(); }

  /// Returns the bytes of device memory that `suspend` gives back, and those that it keeps.
  [[nodiscard]] std::array<std::size_t, 2> memory_use() const {
    const ShareableMemory& arena = *item(fabric_.resources->memory.blocks, control_.rank());
    const std::size_t releasable = arena.virtual_memory() != nullptr ? arena.size() : 0;
    return {releasable, arena.size() - releasable + fabric_.resources->proxy.device_bytes()};
  }

 private:
  /// The caller reports the failure in any case, so an error here is ignored.
  void poison(const DeviceCall& task, Stream stream) const {
    const Call& call = task.call;
    if (call.written.bytes == 0) return;
    const DeviceScope scope{fabric_.device};
    void* const output = reinterpret_cast<void*>(call.written.offset);
    (void)cuda_failure(cudaMemsetAsync(output, poison_byte, call.written.bytes, stream), "");
    if (!NormPlanner::is_norm(task)) return;
    void* const residual = NormPlanner::operands_of(task).residual;
    (void)cuda_failure(cudaMemsetAsync(residual, poison_byte, call.written.bytes, stream), "");
  }

  /// Kernels end by themselves on a failure or a timeout, unless they are stuck behind other work.
  void await_idle(Clock::time_point deadline) const {
    std::optional<Clock::time_point> after_failure;
    for (RunningClock clock; !launcher_->order()->is_idle();) {
      // Relaxed: the word guards no other data. The kernel bounds that wait itself.
      const bool awaits_peers =
          !has_failed_call() &&
          std::atomic_ref{fabric_.resources->status_block().awaiting_peers}.load(
              std::memory_order_relaxed) != 0;
      if (awaits_peers || (!after_failure && control_.health().failed()))
        after_failure = clock.now() + std::chrono::seconds{1};
      if (clock.now() >= after_failure.value_or(deadline)) return;
      std::this_thread::sleep_for(std::chrono::microseconds{100});
    }
  }

  [[nodiscard]] bool takes_turns() const { return fabric_.resources->process_barrier.has_value(); }

  [[nodiscard]] bool zero_copy() const {
    return membership_.config.zero_copy.value_or(true) && !takes_turns() &&
           fabric_.peers.size <= max_cached_ranks;
  }

  [[nodiscard]] std::string describe_host_queues() const {
    if (fabric_.peers.by_host.empty()) return {};
    return text("device queues in host memory: for ranks{}; {} MiB pinned\n",
                rank_list_text(fabric_.peers.by_host),
                divide_up<std::size_t>(fabric_.resources->host_queues.pinned_bytes(), 1 << 20));
  }

  [[nodiscard]] std::string describe_proxy() const {
    if (!fabric_.proxy) return {};
    return text("device proxy: for ranks{}; {}\n", rank_list_text(fabric_.peers.proxied_peers()),
                fabric_.resources->proxy.describe());
  }

  [[nodiscard]] const char* zero_copy_scope() const {
    if (takes_turns()) return "off, because the processes take turns on one GPU";
    if (control_.size() > max_cached_ranks) return "off, because there are more than 32 ranks";
    if (!zero_copy()) return "off, because CCL_ZERO_COPY is 0";
    if (!fabric_.all_mapped) return "off, because not all GPUs reach each other";
    return fabric_.shared_addresses ? "between the user's buffers" : "between registered buffers";
  }

  /// Fails the communicator, since the peers' kernels would wait for the one that was not launched.
  MaybeError fail_on(const MaybeError& error) {
    if (!error) return {};
    return control_.fail(own_failure(control_.rank(), *error));
  }

  template <class Visit>
  MaybeError each_chain(const Visit& visit) {
    const DeviceScope scope{fabric_.device};
    const MaybeError first = fail_on(visit(chains_[0]));
    const MaybeError second = fail_on(visit(chains_[1]));
    return first ? first : second;
  }

  Membership& membership_;
  ControlPlane& control_;
  TransportContext& context_;
  DeviceConnectivity fabric_;
  Windows windows_;
  Suspension suspension_;
  /// These two are empty only in the destructor, which ends them in another order.
  std::optional<KernelLauncher> launcher_;
  std::optional<KernelWatch> watch_;
  std::array<GroupChain, 2> chains_{GroupChain{fabric_.side_streams[0].get()},
                                    GroupChain{fabric_.side_streams[1].get()}};
};

inline Result<std::unique_ptr<DeviceExecutor>> start_cuda_executor(const DeviceStart& start) {
  Result<DeviceConnectivity> fabric = DeviceSetup::run(start);
  if (!fabric) return fabric.error();
  return std::unique_ptr<DeviceExecutor>{std::make_unique<CudaExecutor>(start, std::move(*fabric))};
}

}  // namespace ccl::inline v1::detail
