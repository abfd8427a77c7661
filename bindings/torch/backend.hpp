#pragma once

#include <atomic>
#include <limits>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "compound.hpp"
#include "work.hpp"

namespace ccl_torch {

/// Makes a back end for ranks that meet through `store`. module.cpp defines it.
c10::intrusive_ptr<c10d::Backend> join(const c10::intrusive_ptr<c10d::Store>& store, int rank,
                                       int size, const c10d::Backend::Options& options);

/// PyTorch's interface to one communicator. Each call checks its arguments and submits its steps.
class Backend final : public c10d::Backend {
  using Tensors = std::vector<at::Tensor>;
  using TensorLists = std::vector<Tensors>;
  using WorkPtr = c10::intrusive_ptr<c10d::Work>;
  using Type = c10d::OpType;

 public:
  Backend(int rank, int size, std::shared_ptr<Group> group, c10::intrusive_ptr<Options> options)
      : c10d::Backend{rank, size}, group_{std::move(group)}, options_{std::move(options)} {
    init();
  }
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  ~Backend() override {
    try {
      group_->close();
    } catch (const pybind11::error_already_set&) {
      // Ctrl-C has aborted the group, so this cannot wait long.
      group_->close();
    }
  }

  // NOLINTNEXTLINE(readability-const-return-type): the base class has it so.
  const std::string getBackendName() const override { return "ccl"; }
  c10::intrusive_ptr<Options> getBackendOptions() override { return options_; }
  void setSequenceNumberForGroup() override {}
  std::uint64_t getSequenceNumberForGroup() override { return collectives_; }
  void enableCollectivesTiming() override {}
  void shutdown() override { group_->close(); }

  void abort() override {
    group_->scheduler().abort();
    group_->close();
  }

  void setTimeout(std::chrono::milliseconds timeout) override {
    group_->scheduler().set_timeout(timeout);
    options_->timeout = timeout;
  }

  c10d::ErrorType getError() override {
    const std::optional<ccl::Errc> code = group_->scheduler().status();
    if (!code) return c10d::ErrorType::SUCCESS;
    return code == ccl::Errc::timeout ? c10d::ErrorType::TIMEOUT : c10d::ErrorType::COMM_ERROR;
  }

  bool supportsSplitting() const override { return true; }

  c10::intrusive_ptr<c10d::Backend> split(const c10::intrusive_ptr<c10d::Store>& store,
                                          const std::vector<int>& ranks,
                                          const c10::intrusive_ptr<Options>& options) override {
    const auto own = std::ranges::find(ranks, rank_);
    if (own == ranks.end()) return nullptr;
    Options child{"ccl", options->timeout};
    for (const int rank : ranks)
      child.global_ranks_in_group.push_back(global_rank(static_cast<std::size_t>(rank)));
    return join(store, static_cast<int>(own - ranks.begin()), static_cast<int>(ranks.size()),
                child);
  }

  c10::intrusive_ptr<c10d::Backend> merge(const c10::intrusive_ptr<c10d::Store>& store,
                                          const c10::intrusive_ptr<Options>& options,
                                          const int& rank, const int& size) override {
    return join(store, rank, size, Options{"ccl", options->timeout});
  }

  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    Arguments arguments{"broadcast"};
    arguments.expect_replicas(tensors);
    const auto kept = static_cast<std::size_t>(options.rootTensor);
    arguments.expect(kept < tensors.size(), "the list has no tensor ", options.rootTensor);
    const at::TensorList own = tensors[kept];
    const at::TensorList none;
    Collective call = is_root(arguments, options)
                          ? arguments.collective(Kind::broadcast, own, none)
                          : arguments.collective(Kind::broadcast, none, own);
    call.signature.root = static_cast<int>(options.rootRank);
    CallInfo info{Type::BROADCAST, "ccl:broadcast", tensors, {tensors}};
    if (tensors.size() == 1) return run(arguments, std::move(info), options, std::move(call));
    return run(arguments, std::move(info), options, then_copy(std::move(call), tensors, kept));
  }

  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    Arguments arguments{"all_reduce"};
    arguments.expect_replicas(tensors);
    CallInfo info{Type::ALLREDUCE, "ccl:all_reduce", tensors, {tensors}};
    if (tensors[0].layout() == at::kSparse) {
      arguments.expect(options.reduceOp.op_ == c10d::ReduceOp::SUM,
                       "sparse tensors can only use ReduceOp.SUM");
      info.title = "ccl:sparse_all_reduce";
      return run(arguments, std::move(info), options, all_reduce_sparse(tensors, size_));
    }
    Collective call =
        arguments.reduction(Kind::all_reduce, tensors[0], tensors[0], options.reduceOp);
    if (tensors.size() == 1) return run(arguments, std::move(info), options, std::move(call));
    return run(arguments, std::move(info), options, all_reduce_replicas(std::move(call), tensors));
  }

  WorkPtr allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return allreduce(tensors, options);
  }

  WorkPtr allreduce_coalesced(Tensors& tensors,
                              const c10d::AllreduceCoalescedOptions& options) override {
    Arguments arguments{"all_reduce_coalesced"};
    std::vector<Collective> calls;
    for (const at::Tensor& tensor : tensors)
      calls.push_back(arguments.reduction(Kind::all_reduce, tensor, tensor, options.reduceOp));
    return run_each(arguments, {Type::ALLREDUCE_COALESCED, "ccl:all_reduce", tensors, {tensors}},
                    options, std::move(calls));
  }

  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& options) override {
    Arguments arguments{"reduce"};
    arguments.expect_length(tensors.size(), 1, "tensors");
    arguments.expect(options.rootTensor == 0, "the list has no tensor ", options.rootTensor);
    const at::TensorList outputs = is_root(arguments, options) ? tensors : at::TensorList{};
    Collective call = arguments.reduction(Kind::reduce, tensors, outputs, options.reduceOp);
    call.signature.root = static_cast<int>(options.rootRank);
    return run(arguments, {Type::REDUCE, "ccl:reduce", tensors, {tensors}}, options,
               std::move(call));
  }

  /// Each list of outputs gets all inputs of rank 0, then all of rank 1, and so on.
  WorkPtr allgather(TensorLists& outputs, Tensors& inputs,
                    const c10d::AllgatherOptions& options) override {
    Arguments arguments{"all_gather"};
    arguments.expect_length(outputs.size(), inputs.size(), "output lists");
    std::vector<Collective> calls;
    for (const Tensors& list : outputs) {
      arguments.expect_length(list.size(), inputs.size() * ranks(), "outputs");
      for (std::size_t i = 0; i < inputs.size(); ++i) {
        Tensors parts;
        for (std::size_t rank = 0; rank < ranks(); ++rank)
          parts.push_back(list[rank * inputs.size() + i]);
        calls.push_back(arguments.collective(Kind::all_gather, inputs[i], parts));
      }
    }
    return run_each(arguments, {Type::ALLGATHER, "ccl:all_gather", inputs, outputs}, options,
                    std::move(calls));
  }

  /// There is a list of outputs for each rank.
  WorkPtr allgather_coalesced(TensorLists& outputs, Tensors& inputs,
                              const c10d::AllgatherOptions& options) override {
    Arguments arguments{"all_gather_coalesced"};
    arguments.expect_length(outputs.size(), ranks(), "output lists");
    for (const Tensors& list : outputs)
      arguments.expect_length(list.size(), inputs.size(), "outputs");
    std::vector<Collective> calls;
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      Tensors parts;
      for (const Tensors& list : outputs) parts.push_back(list[i]);
      calls.push_back(arguments.collective(Kind::all_gather, inputs[i], parts));
    }
    return run_each(arguments, {Type::ALLGATHER_COALESCED, "ccl:all_gather", inputs, outputs},
                    options, std::move(calls));
  }

  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input,
                          const c10d::AllgatherOptions& options) override {
    return all_gather_into(Type::_ALLGATHER_BASE, output, input, options);
  }

  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions& options) override {
    return all_gather_into(Type::COALESCED, outputs, inputs, options);
  }

  WorkPtr gather(TensorLists& outputs, Tensors& inputs,
                 const c10d::GatherOptions& options) override {
    Arguments arguments{"gather"};
    arguments.expect_length(inputs.size(), 1, "inputs");
    Collective call =
        arguments.collective(Kind::gather, inputs, list_of_root(arguments, outputs, options));
    call.signature.root = static_cast<int>(options.rootRank);
    return run_each(arguments, {Type::GATHER, "ccl:gather", inputs, outputs}, options, {call});
  }

  /// It has no `override`, since older versions of PyTorch lack it.
  // NOLINTNEXTLINE(modernize-use-override)
  WorkPtr gather_single(at::Tensor& output, at::Tensor& input, const c10d::GatherOptions& options) {
    Arguments arguments{"gather_single"};
    const at::TensorList outputs = is_root(arguments, options) ? output : at::TensorList{};
    Collective call = arguments.collective(Kind::gather, input, outputs);
    if (!outputs.empty()) arguments.split(call.out, output, size_);
    call.signature.root = static_cast<int>(options.rootRank);
    return run_each(arguments, {Type::GATHER, "ccl:gather", input, {outputs.vec()}}, options,
                    {call});
  }

  WorkPtr scatter(Tensors& outputs, TensorLists& inputs,
                  const c10d::ScatterOptions& options) override {
    Arguments arguments{"scatter"};
    arguments.expect_length(outputs.size(), 1, "outputs");
    const at::TensorList parts = list_of_root(arguments, inputs, options);
    Collective call = arguments.collective(Kind::scatter, parts, outputs);
    call.signature.root = static_cast<int>(options.rootRank);
    return run_each(arguments, {Type::SCATTER, "ccl:scatter", parts, {outputs}}, options, {call});
  }

  WorkPtr reduce_scatter(Tensors& outputs, TensorLists& inputs,
                         const c10d::ReduceScatterOptions& options) override {
    Arguments arguments{"reduce_scatter"};
    arguments.expect_length(outputs.size(), 1, "outputs");
    arguments.expect_length(inputs.size(), 1, "input lists");
    arguments.expect_length(inputs[0].size(), ranks(), "inputs");
    return run_each(
        arguments, {Type::REDUCE_SCATTER, "ccl:reduce_scatter", inputs[0], {outputs}}, options,
        {arguments.reduction(Kind::reduce_scatter, inputs[0], outputs, options.reduceOp)});
  }

  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& options) override {
    return reduce_scatter_from(Type::_REDUCE_SCATTER_BASE, output, input, options);
  }

  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::ReduceScatterOptions& options) override {
    return reduce_scatter_from(Type::COALESCED, outputs, inputs, options);
  }

  WorkPtr alltoall_base(at::Tensor& output, at::Tensor& input,
                        std::vector<std::int64_t>& output_rows,
                        std::vector<std::int64_t>& input_rows,
                        const c10d::AllToAllOptions& options) override {
    Arguments arguments{"all_to_all_single"};
    Collective call = arguments.collective(Kind::all_to_all, input, output);
    arguments.split(call.in, input, size_, input_rows);
    arguments.split(call.out, output, size_, output_rows);
    return run_each(arguments, {Type::ALLTOALL_BASE, "ccl:all_to_all", input, {{output}}}, options,
                    {call});
  }

  WorkPtr alltoall(Tensors& outputs, Tensors& inputs,
                   const c10d::AllToAllOptions& options) override {
    Arguments arguments{"all_to_all"};
    arguments.expect_length(inputs.size(), ranks(), "inputs");
    arguments.expect_length(outputs.size(), ranks(), "outputs");
    return run_each(arguments, {Type::ALLTOALL, "ccl:all_to_all", inputs, {outputs}}, options,
                    {arguments.collective(Kind::all_to_all, inputs, outputs)});
  }

  WorkPtr barrier(const c10d::BarrierOptions& options) override {
    Arguments arguments{"barrier"};
    return run(arguments, {Type::BARRIER, "ccl:barrier", {}, {}}, options, Collective{});
  }

  /// A barrier names only one late rank, so each rank also tells rank 0 that it has arrived.
  void monitoredBarrier(const c10d::BarrierOptions& options, bool /*wait_all_ranks*/) override {
    Tensors nothing{at::empty({0}, at::TensorOptions{at::kByte})};
    std::vector<WorkPtr> arrivals;
    if (rank_ != 0) arrivals.push_back(send(nothing, 0, arrival_tag));
    for (int peer = 1; rank_ == 0 && peer < size_; ++peer)
      arrivals.push_back(recv(nothing, peer, arrival_tag));
    c10d::BarrierOptions blocking = options;
    blocking.asyncOp = false;
    Arguments arguments{"monitored_barrier"};
    try {
      run(arguments, {Type::BARRIER, "ccl:barrier", {}, {}}, blocking, Collective{});
    } catch (const c10::DistBackendError& error) {
      if (rank_ != 0) throw;
      C10_THROW_ERROR(DistBackendError, error.msg() + describe_missing(arrivals));
    }
    for (const WorkPtr& arrival : arrivals) arrival->wait();
  }

  WorkPtr send(Tensors& tensors, int peer, int tag) override {
    return transfer(Type::SEND, "ccl:send", tensors, {true, peer, tag});
  }

  WorkPtr recv(Tensors& tensors, int peer, int tag) override {
    return transfer(Type::RECV, "ccl:recv", tensors, {false, peer, tag});
  }

  WorkPtr recvAnysource(Tensors& tensors, int tag) override {
    return transfer(Type::RECVANYSOURCE, "ccl:recvAnySource", tensors,
                    {false, ccl::any_source, tag});
  }

 private:
  static constexpr int arrival_tag = std::numeric_limits<int>::max();

  [[nodiscard]] std::uint64_t global_rank(std::size_t rank) const {
    const std::vector<std::uint64_t>& global = options_->global_ranks_in_group;
    return global.empty() ? rank : global.at(rank);
  }

  /// `arrivals` are rank 0's receives from the other ranks. The group has failed, so they all end.
  [[nodiscard]] std::string describe_missing(const std::vector<WorkPtr>& arrivals) const {
    std::vector<std::uint64_t> missing;
    for (std::size_t rank = 1; rank < ranks(); ++rank) {
      try {
        arrivals[rank - 1]->wait();
      } catch (const c10::DistBackendError&) {
        missing.push_back(global_rank(rank));
      }
    }
    if (missing.empty()) return {};
    return c10::str("; global ranks that have not arrived: ", c10::Join(", ", missing));
  }

  [[nodiscard]] std::size_t ranks() const { return static_cast<std::size_t>(size_); }

  [[nodiscard]] bool is_root(const Arguments& arguments, const auto& options) const {
    arguments.expect_rank(options.rootRank, size_, "root");
    return options.rootRank == rank_;
  }

  /// Returns the root's tensor for each rank. The other ranks have none.
  at::TensorList list_of_root(const Arguments& arguments, const TensorLists& lists,
                              const auto& options) const {
    const bool has_list = is_root(arguments, options);
    arguments.expect_length(lists.size(), has_list ? 1 : 0, "tensor lists on this rank");
    if (!has_list) return {};
    arguments.expect_length(lists[0].size(), ranks(), "tensors in the root's list");
    return lists[0];
  }

  WorkPtr all_gather_into(Type type, at::TensorList outputs, at::TensorList inputs,
                          const c10d::AllgatherOptions& options) {
    Arguments arguments{"all_gather_into_tensor"};
    arguments.expect_length(outputs.size(), inputs.size(), "outputs");
    std::vector<Collective> calls;
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      calls.push_back(arguments.collective(Kind::all_gather, inputs[i], outputs[i]));
      arguments.split(calls.back().out, outputs[i], size_);
    }
    return run_each(arguments, {type, "ccl:all_gather", inputs, {outputs.vec()}}, options,
                    std::move(calls));
  }

  WorkPtr reduce_scatter_from(Type type, at::TensorList outputs, at::TensorList inputs,
                              const c10d::ReduceScatterOptions& options) {
    Arguments arguments{"reduce_scatter_tensor"};
    arguments.expect_length(outputs.size(), inputs.size(), "outputs");
    std::vector<Collective> calls;
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      calls.push_back(
          arguments.reduction(Kind::reduce_scatter, inputs[i], outputs[i], options.reduceOp));
      arguments.split(calls.back().in, inputs[i], size_);
    }
    return run_each(arguments, {type, "ccl:reduce_scatter", inputs, {outputs.vec()}}, options,
                    std::move(calls));
  }

  WorkPtr transfer(Type type, const char* title, const Tensors& tensors, Endpoint endpoint) {
    Arguments arguments{endpoint.sends ? "send" : "recv"};
    arguments.expect_length(tensors.size(), 1, "tensors");
    if (type != Type::RECVANYSOURCE) arguments.expect_rank(endpoint.peer, size_, "peer");
    arguments.expect(endpoint.tag >= 0, "the tag is ", endpoint.tag, ", but must not be negative");
    const at::ScalarType dtype = tensors[0].scalar_type();
    View message = arguments.view(tensors[0], dtype, !endpoint.sends);
    return run(arguments, {type, title, tensors, {tensors}}, c10d::BarrierOptions{}, endpoint,
               Arguments::moved_as(dtype), std::move(message));
  }

  WorkPtr run_each(Arguments& arguments, CallInfo info, const auto& options,
                   std::vector<Collective> calls) {
    arguments.expect(!calls.empty(), "the list of tensors is empty");
    for (const Collective& call : calls) arguments.expect_own_part(call, rank_);
    if (calls.size() == 1) return run(arguments, std::move(info), options, std::move(calls[0]));
    return run(arguments, std::move(info), options, in_turn(std::move(calls)));
  }

  /// Returns null after a blocking call, which saves Python a second call to wait for it.
  template <class... Call>
  WorkPtr run(Arguments& arguments, CallInfo info, const auto& options, Call&&... call) {
    Scheduler::Options how{arguments.take_memory(), {}, !options.asyncOp};
    // To ccl, a timeout of 0 is none.
    if (options.timeout != c10d::kUnsetTimeout)
      how.timeout = std::max(options.timeout, std::chrono::milliseconds{1});
    const std::uint64_t number = c10d::isP2POp(info.type) ? collectives_.load() : ++collectives_;
    auto work = c10::make_intrusive<Work>(group_, arguments.name(), std::move(info), number);
    work->start(std::move(how), std::forward<Call>(call)...);
    if (options.asyncOp) return work;
    work->wait(kNoTimeout);
    return nullptr;
  }

  std::shared_ptr<Group> group_;
  c10::intrusive_ptr<Options> options_;
  /// PyTorch expects the same number on all ranks, so sends and receives do not count. It orders
  /// nothing, but a weaker order would not be measurably faster.
  std::atomic<std::uint64_t> collectives_{0};
};

}  // namespace ccl_torch
