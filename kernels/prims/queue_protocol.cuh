#pragma once

#include "ordered.cuh"
#include "pipeline.cuh"
#include "primitives.cuh"
#include "step_connection.cuh"

// The LL and Simple protocols, which run any step by sending one message through each queue that
// it names. They differ in how the payload is written (ll.cuh, simple.cuh), and in whether the
// header is complete before or after it.
namespace ccl::inline v1::detail::kernels {

/// Runs the steps of one call on one channel, with all threads of the block in each step.
template <class Reduction>
class LL {
 public:
  /// `channel_in_call` counts from the call's first channel, and picks the slice of each round.
  /// `pass` is one pass or `all_passes`.
  CCL_DEVICE LL(const Channel& channel, const Work& call, const Reduction& reduction,
                int channel_in_call, int pass)
      : work{call},
        channel_{channel},
        reduction_{reduction},
        channel_in_call_{channel_in_call},
        passes_{call.slicing.rounds, pass} {}

  /// Runs a step of any shape, if it is due in this pass. Returns false, on all threads, if a wait
  /// was aborted.
  CCL_DEVICE bool run(const Step& step) const {
    if (!passes_.is_due(step)) return true;
    const auto all_connections = [&](const auto& visit) {
      return !Channel::is_connection_thread() || channel_.all_peers(step, [&](int peer) {
        const Role role = Role::of(work, step, channel_.comm.rank, peer, false);
        return visit(StepConnection<true, growth_of<Reduction>>{
            channel_, work, role, peer, channel_in_call_, passes_.round(step)});
      });
    };
    StepEntry* const wide = channel_.wide_entries(step);
    StepEntry* const entries = wide != nullptr ? wide : workspace().entries;
    if (__syncthreads_or(!all_connections([&](const auto& each) { return each.wait(entries); })) ||
        __syncthreads_or(!move_ll(reduction_, Move::of(step, entries), workspace().context)))
      return false;
    all_connections([](const auto& each) { return each.release(), true; });
    return true;
  }

  CCL_DEVICE bool next_pass(int last_lag) { return passes_.next(last_lag); }
  CCL_DEVICE Position position() const { return channel_.position(); }

  const Work& work;

 private:
  const Channel& channel_;
  const Reduction& reduction_;
  int channel_in_call_;
  Passes passes_;
};

/// The properties of an algorithm that the Simple protocol needs. See `AlgorithmDefaults`.
struct SimpleTraits {
  int rounds_per_pass;
  bool overwrites_sent_input;
  bool ends_in_all_gather;
  /// Only its first step sends, and only what it receives can overwrite that.
  bool has_one_hop;

  template <class Row>
  CCL_DEVICE static SimpleTraits of() {
    return {Row::rounds_per_pass, Row::overwrites_sent_input, Row::ends_in_all_gather,
            Row::kernel == KernelFamily::direct && Row::hops == 1};
  }
};

/// What the Simple protocol works out for a step. It is the same in every round.
struct StepPlan {
  Step step;
  Task task;
  /// The result goes to a slot from which all peers read.
  bool shares;
  /// It may overwrite what an earlier step sends.
  bool overwrites;
};

/// Turns the steps of one call on one channel into tasks. Only the control warp runs it.
template <class Pipeline, std::uint32_t Growth = 1>
class Simple {
 public:
  CCL_DEVICE Simple(const Channel& channel, const Work& call, Pipeline& pipeline,
                    int channel_in_call, int pass, SimpleTraits traits)
      : work{call},
        channel_{channel},
        pipeline_{pipeline},
        channel_in_call_{channel_in_call},
        passes_{call.slicing.rounds, pass, traits.rounds_per_pass},
        traits_{traits} {}

  CCL_DEVICE StepPlan plan_of(const Step& step) const {
    const Slicing& slicing = work.slicing;
    const std::uint64_t bits = work.input | work.output | slicing.part_bytes | slicing.slice_bytes;
    Move move = Move::of(step, nullptr, bits % sizeof(uint4) == 0 && slicing.table == nullptr);
    const bool shares = traits_.ends_in_all_gather && step.action == Action::reduce &&
                        step.to.everyone() && Channel::has_shared_slots();
    if (shares) move.destinations = 2;
    return {step,
            {move, step.from.count(), step.to.count()},
            shares,
            traits_.overwrites_sent_input && (step.from.count() > 0 || !traits_.has_one_hop)};
  }

  CCL_DEVICE Role role_of(const StepPlan& plan, int peer) const {
    return Role::of(work, plan.step, channel_.comm.rank, peer, plan.shares);
  }

  /// Issues a step of any shape, for each round in which it is due in this pass. `role` returns the
  /// role of a rank. Returns false, on all threads of the warp, if a wait was aborted.
  template <class RoleOf>
  CCL_DEVICE bool run(const StepPlan& plan, const RoleOf& role) {
    do {
      if (passes_.is_due(plan.step) && !issue(plan, role)) return false;
    } while (passes_.next_round());
    return true;
  }

  CCL_DEVICE bool run(const Step& step) {
    const StepPlan plan = plan_of(step);
    return run(plan, [&](int peer) { return role_of(plan, peer); });
  }

  CCL_DEVICE bool next_pass(int last_lag) {
    pass_start_ = pipeline_.issued();
    return passes_.next(last_lag);
  }

  CCL_DEVICE Position position() const { return channel_.position(); }

  const Work& work;

 private:
  template <class RoleOf>
  CCL_DEVICE bool issue(const StepPlan& plan, const RoleOf& role_of_peer) {
    StepEntry* const entries = pipeline_.prepare(channel_.wide_entries(plan.step));
    std::byte* const shared =
        plan.shares ? channel_.take_shared_slot(shared_slots_taken_) : nullptr;
    const std::int64_t round = passes_.round(plan.step);
    const bool ok = channel_.all_peers(plan.step, [&](int peer) {
      const Role role = role_of_peer(peer);
      return StepConnection<false, Growth>{channel_, work, role, peer, channel_in_call_, round}
          .wait(entries, shared);
    });
    if (warp_any(!ok)) return false;
    // Workers do not wait for each other, so one could overwrite what another has yet to send.
    if (plan.overwrites) {
      const bool lags = traits_.has_one_hop && plan.step.lag > 0 && work.slicing.rounds > 1;
      Pipeline::wait_until_moved(lags ? pass_start_ : pipeline_.issued());
    }
    pipeline_.issue(plan.task, entries);
    return true;
  }

  const Channel& channel_;
  Pipeline& pipeline_;
  int channel_in_call_;
  Passes passes_;
  SimpleTraits traits_;
  std::uint32_t shared_slots_taken_ = 0;
  /// The number of tasks before this pass.
  std::uint32_t pass_start_ = 0;
};

}  // namespace ccl::inline v1::detail::kernels
