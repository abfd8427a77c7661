#pragma once

#include <dlfcn.h>

#include <condition_variable>
#include <mutex>

#include "../../os/thread.hpp"

namespace ccl::inline v1::detail {

/// The thread on which one communicator opens and closes a plugin's comms, like NCCL's proxy
/// service thread. Plugins rely on that: aws-ofi-nccl gives each thread an endpoint, and ends the
/// whole endpoint when one of its comms is aborted.
class SetupThread {
 public:
  /// `bind` makes the communicator's GPU current, and is empty if there is none.
  explicit SetupThread(Function<void()> bind) : bind_{std::move(bind)} {}
  SetupThread(const SetupThread&) = delete;
  SetupThread& operator=(const SetupThread&) = delete;
  ~SetupThread() {
    const std::lock_guard lock{mutex_};
    stopping_ = true;
    changed_.notify_all();
  }

  /// Returns when `task` has run, unless the thread cannot start. Any thread may call it.
  [[gnu::cold]] MaybeError run(const Function<MaybeError()>& task) {
    const std::lock_guard turn{callers_};
    if (!thread_) {
      Result<Thread> started = Thread::start("ccl-plugin", [this] { serve(); });
      if (!started) return started.error();
      thread_ = std::move(*started);
    }
    std::unique_lock lock{mutex_};
    task_ = &task;
    changed_.notify_all();
    changed_.wait(lock, [this] { return task_ == nullptr; });
    return std::exchange(result_, {});
  }

  /// Returns a `bind` that gives a thread the CUDA context of this one, for a program that uses
  /// CUDA beside a communicator for host memory.
  [[gnu::cold]] static Function<void()> inherit_cuda_context() {
    void* const driver = ::dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    if (driver == nullptr) return {};
    const auto get = reinterpret_cast<int (*)(void**)>(::dlsym(driver, "cuCtxGetCurrent"));
    const auto set = reinterpret_cast<int (*)(void*)>(::dlsym(driver, "cuCtxSetCurrent"));
    void* context = nullptr;
    if (get == nullptr || set == nullptr || get(&context) != 0) return {};
    return [set, context] { (void)set(context); };
  }

 private:
  void serve() {
    if (bind_) bind_();
    std::unique_lock lock{mutex_};
    while (true) {
      changed_.wait(lock, [this] { return stopping_ || task_ != nullptr; });
      if (task_ == nullptr) return;
      result_ = (*task_)();
      task_ = nullptr;
      changed_.notify_all();
    }
  }

  Function<void()> bind_;
  std::mutex callers_;
  std::mutex mutex_;
  std::condition_variable changed_;
  const Function<MaybeError()>* task_ = nullptr;
  MaybeError result_;
  bool stopping_ = false;
  Thread thread_;
};

}  // namespace ccl::inline v1::detail
