#pragma once

#include <chrono>
#include <span>
#include <string_view>

#include "../common/device_data.cuh"
#include "device_job.cuh"
#include "task.hpp"

namespace bench {

/// Times one library from making the ID until every rank has its communicator. Both meet over
/// sockets. What NCCL leaves until the first call is not counted.
class DeviceStartUp {
 public:
  DeviceStartUp(DeviceJob& job, int rank) : job_{job}, place_{rank, job.options.ranks, 0} {}

  void measure() {
    const Task<float> task =
        make_task(collective_of(Kind::all_reduce), {count * sizeof(float)}, place_,
                  std::span{in_.get(), count}, std::span{out_.get(), count});
    const Pattern pattern{.ranks = place_.ranks};
    // This also leaves the CUDA context ready.
    task.reset(data_, pattern);

    job_.watchdog.enter("starting " + std::string{library()});
    job_.barrier();
    const auto start = std::chrono::steady_clock::now();
    if (is_nccl()) {
      nccl_comm_ = job_.join_nccl(place_);
    } else {
      comm_ = job_.join_ccl(place_);
    }
    const std::chrono::duration<double, std::micro> elapsed =
        std::chrono::steady_clock::now() - start;

    job_.watchdog.enter("the first call of " + std::string{library()});
    all_reduce(task);
    job_.barrier();
    require_correct(task.count_wrong(data_, pattern), library(), place_.rank, task.in.size_bytes());
    const double slowest = job_.largest(place_.rank, elapsed.count());
    if (place_.rank == 0) print_samples(library(), {}, {slowest});
  }

 private:
  static constexpr std::size_t count = 256;

  [[nodiscard]] bool is_nccl() const { return job_.options.plan.has("nccl"); }
  [[nodiscard]] std::string_view library() const { return is_nccl() ? "nccl" : "ccl"; }

  void all_reduce(const Task<float>& task) {
    const Call call{
        task.kind, std::as_writable_bytes(task.in), std::as_writable_bytes(task.out), {}, place_};
    if (is_nccl()) {
      job_.nccl_of(place_.rank).enqueue(nccl_comm_, call, false, stream_.get());
    } else {
      comm_->enqueue(call, false, stream_.get());
    }
    synchronize(stream_.get());
    if (comm_) comm_->check();
  }

  DeviceJob& job_;
  Position place_;
  Stream stream_ = make_stream();
  DeviceData data_{stream_.get()};
  DeviceMemory<float> in_ = allocate_on_device<float>(count);
  DeviceMemory<float> out_ = allocate_on_device<float>(count);
  std::unique_ptr<DeviceCcl> comm_;
  Nccl::Handle nccl_comm_;
};

}  // namespace bench
