#pragma once

#include <mutex>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include "group.hpp"

namespace ccl_torch {

/// A call, as PyTorch's profiler and the program see it.
struct CallInfo {
  c10d::OpType type;
  /// A literal for the profiler: "ccl:" and the name in torch.distributed.
  const char* title;
  at::TensorList inputs;
  /// The value of the call's future.
  std::vector<std::vector<at::Tensor>> outputs;
};

/// PyTorch's handle to a call. The call goes on if the handle is dropped.
class Work final : public c10d::Work {
 public:
  Work(std::shared_ptr<Group> group, const char* name, CallInfo call, std::uint64_t number)
      : c10d::Work{-1, call.type, call.title, call.inputs.vec()},
        group_{std::move(group)},
        name_{name},
        outputs_{std::move(call.outputs)},
        number_{number} {
    const at::TensorList shown =
        call.inputs.empty() && !outputs_.empty() ? outputs_[0] : call.inputs;
    if (shown.empty()) return;
    count_ = shown[0].numel();
    type_ = shown[0].scalar_type();
  }
  Work(const Work&) = delete;
  Work& operator=(const Work&) = delete;
  ~Work() override {
    if (operation_ && !completed_ && !group_->is_inherited())
      group_->scheduler().detach(operation_);
  }

  /// Call this once, before anything else. It takes the arguments of `steps_of`.
  template <class... Call>
  void start(Scheduler::Options options, Call&&... call) {
    try {
      operation_ = group_->scheduler().submit(std::move(options), std::forward<Call>(call)...);
    } catch (const ccl::Error&) {
      TORCH_CHECK(false, group_->explain(describe(), std::current_exception()));
    }
  }

  bool isCompleted() override {
    const std::optional<Outcome> outcome = group_->scheduler().wait_for(operation_, {}, true);
    if (outcome) record(*outcome);
    return outcome.has_value();
  }

  /// After `timeout` this throws, but the call goes on and may be waited for again.
  bool wait(std::chrono::milliseconds timeout) override {
    const WithoutGil released;
    const std::optional<Outcome> outcome =
        group_->wait(operation_, timeout.count() > 0 ? timeout : std::chrono::milliseconds::max());
    if (!outcome) {
      const ccl::MaybeError cause = group_->scheduler().diagnose();
      C10_THROW_ERROR(DistBackendError, c10::str("ccl: the wait for ", describe(),
                                                 " timed out after ", timeout.count(), " ms",
                                                 cause ? ": " + group_->describe(*cause) : ""));
    }
    record(*outcome);
    // Another thread may have ended the call, and not yet have completed its future.
    if (const auto future = existing_future()) future->wait();
    return c10d::Work::wait();
  }

  void abort() override { group_->scheduler().abort(); }

  int sourceRank() const override {
    const std::lock_guard lock{mutex_};
    return source_;
  }

  std::vector<at::Tensor> result() override {
    TORCH_CHECK(isCompleted(), "ccl: wait() for the work before asking for its result()");
    TORCH_CHECK(outputs_.size() <= 1, "ccl: the result is a list of lists; use get_future()");
    return outputs_.empty() ? std::vector<at::Tensor>{} : outputs_[0];
  }

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    Scheduler& scheduler = group_->scheduler();
    {
      const std::lock_guard lock{mutex_};
      if (future_) return future_;
      const c10::TypePtr list = c10::ListType::ofTensors();
      future_ = c10::make_intrusive<c10::ivalue::Future>(
          outputs_.size() > 1 ? c10::ListType::create(list) : list);
    }
    auto self = c10::intrusive_ptr<Work>::reclaim_copy(this);
    scheduler.detach(operation_, [self](const Outcome& end) { self->fulfil(end); });
    // A callback may go on to wait for this future, as PowerSGD's do, on the very thread that would
    // complete it.
    if (Scheduler::in_callback() && !c10d::isP2POp(opType_)) group_->wait(operation_);
    return future_;
  }

  std::uint64_t getSequencenumber() const override { return number_; }

 private:
  [[nodiscard]] std::string describe() const {
    if (!type_) return name_;
    return c10::str(name_, " of ", count_, " x ", c10::getDtypeNames(*type_).first);
  }

  [[nodiscard]] c10::intrusive_ptr<c10::ivalue::Future> existing_future() const {
    const std::lock_guard lock{mutex_};
    return future_;
  }

  /// Hands the outcome to the base class, which ends the profiler's range.
  void record(const Outcome& outcome) {
    {
      const std::lock_guard lock{mutex_};
      if (std::exchange(is_recorded_, true)) return;
      source_ = outcome.source;
    }
    finish(translate(outcome.error));
  }

  void fulfil(const Outcome& outcome) {
    record(outcome);
    if (outcome.error) return future_->setError(translate(outcome.error));
    if (outputs_.size() > 1) return future_->markCompleted(outputs_);
    future_->markCompleted(outputs_.empty() ? std::vector<at::Tensor>{} : outputs_[0]);
  }

  [[nodiscard]] std::exception_ptr translate(const std::exception_ptr& error) const {
    if (!error) return nullptr;
    return std::make_exception_ptr(
        c10::DistBackendError{group_->explain(describe(), error), nullptr});
  }

  std::shared_ptr<Group> group_;
  OperationPtr operation_;
  const char* name_;
  /// The size and the dtype of the first tensor, if there is one.
  std::int64_t count_ = 0;
  std::optional<at::ScalarType> type_;
  std::vector<std::vector<at::Tensor>> outputs_;
  std::uint64_t number_;

  // The base class's mutex guards these.
  bool is_recorded_ = false;
  int source_ = -1;
  c10::intrusive_ptr<c10::ivalue::Future> future_;
};

}  // namespace ccl_torch
