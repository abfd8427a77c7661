#pragma once

#include "simple.cuh"

// Runs the steps of the Simple protocol as a pipeline of warps, so that the warps that move data
// never wait for a peer or for a fence while there is data to move.
//
//   control warps   describe each step as a task: one waits for free slots, and one for headers
//   worker warps    move the data of one task after the other, and do not wait for each other
//   release warp    sees that all workers have finished a task, and frees the slots that it read
//   post warp       fences, and completes the headers of the messages that it wrote
namespace ccl::inline v1::detail::kernels {

/// Benchmarks define it to hold back every header and credit, as the link between two GPUs would.
#if !defined(CCL_FLAG_DELAY_NS)
#define CCL_FLAG_DELAY_NS 0
#endif

/// Counts the tasks that have passed one stage. It is in shared memory, and one warp writes it.
class Progress {
 public:
  CCL_DEVICE void reset() { value_ = 0; }

  /// All threads of the warp call it. It releases what they have written to the rest of the block.
  CCL_DEVICE void advance(std::uint32_t tasks, bool is_final = false) {
    sync_warp();
    if (lane() == 0) store_release_shared(&value_, 2 * tasks + (is_final ? 1 : 0));
  }

  /// Waits until `task` has passed. Returns how many have from it on, or at most 0 if it never
  /// will.
  CCL_DEVICE int wait_for(std::uint32_t task) const {
    for (std::uint32_t seen = load_acquire_shared(&value_);;
         seen = wait_for_change(&value_, seen)) {
      const int passed = static_cast<int>(seen - 2 * task) >> 1;
      if (passed > 0 || seen % 2 != 0) return passed;
    }
  }

 private:
  std::uint32_t value_;
};

/// The part of a step that a connection thread attends to.
struct Directions {
  bool sends = true;
  bool receives = true;
};

/// A transfer has one direction and one peer, so it needs only one control warp and little memory.
template <bool IsTransfer>
class Pipeline {
 public:
  /// The control warps call `control` with the pipeline, and the other warps serve the tasks that
  /// they issue. All threads get their result, once those tasks are complete.
  template <class Reduction, class Control>
  CCL_DEVICE static bool run(const Reduction& reduction, const Control& control) {
    if (threadIdx.x == 0) {
      for (Progress& issued : shared().issued) issued.reset();
      shared().moved.reset();
      shared().posted.reset();
    }
    __syncthreads();
    bool ok = true;
    if (warp() < control_warps) {
      Pipeline pipeline;
      ok = control(pipeline);
      shared().issued[warp()].advance(pipeline.issued_, true);
    } else if (warp() == release_warp) {
      release_slots();
    } else if (warp() == post_warp) {
      post_headers();
    } else {
      move_data(reduction);
    }
    return !__syncthreads_or(!ok);
  }

  CCL_DEVICE static Directions directions() { return {warp() == 0, warp() == control_warps - 1}; }

  /// Waits for room for the next task, and returns its entries for the caller to fill in, or null
  /// if the other control warp has failed. Wide steps share `wide_entries`, and so run one at a
  /// time.
  CCL_DEVICE StepEntry* prepare(StepEntry* wide_entries) const {
    if (shared().posted.wait_for(issued_ - (wide_entries != nullptr ? 1 : depth)) <= 0)
      return nullptr;
    return wide_entries != nullptr ? wide_entries : task_of(issued_).entries;
  }

  CCL_DEVICE void issue(const Move& move, int credits, int headers) {
    if (threadIdx.x == 0) {
      Task& task = task_of(issued_);
      task.move = move;
      task.credits = credits;
      task.headers = headers;
    }
    shared().issued[warp()].advance(++issued_);
  }

  CCL_DEVICE std::uint32_t issued() const { return issued_; }

  /// Waits until all workers have finished the first `tasks`, or never will.
  CCL_DEVICE static void wait_until_moved(std::uint32_t tasks) {
    shared().moved.wait_for(tasks - 1);
  }

 private:
  static constexpr int control_warps = IsTransfer ? 1 : 2;
  static constexpr int release_warp = control_warps;
  static constexpr int post_warp = release_warp + 1;
  static constexpr int first_worker = post_warp + 1;

  /// The most tasks under way. Each has a barrier of its own, after the block's barrier 0.
  static constexpr std::uint32_t depth = 4;

  struct Task {
    Move move;
    int credits;
    int headers;
    StepEntry entries[IsTransfer ? 1 : max_cached_ranks];
  };

  struct Shared {
    Task tasks[depth];
    Progress issued[control_warps];
    Progress moved;
    Progress posted;
  };

  CCL_DEVICE static Shared& shared() { return shared_variable<Shared>(); }
  CCL_DEVICE static Task& task_of(std::uint32_t index) { return shared().tasks[index % depth]; }
  CCL_DEVICE static int workers() {
    return static_cast<int>(blockDim.x) / warp_size - first_worker;
  }

  CCL_DEVICE static bool wait_until_issued(std::uint32_t index) {
    return shared().issued[0].wait_for(index) > 0 &&
           (IsTransfer || shared().issued[control_warps - 1].wait_for(index) > 0);
  }

  /// The numbers are constants, since a kernel would otherwise reserve all 16 barriers.
  template <bool Waits, std::uint32_t Slot = 0>
  CCL_DEVICE static void meet_after(std::uint32_t index) {
    if constexpr (Slot + 1 < depth) {
      if (index % depth != Slot) return meet_after<Waits, Slot + 1>(index);
    }
    named_barrier<1 + Slot, Waits>((workers() + 1) * warp_size);
  }

  template <class Reduction>
  CCL_DEVICE static void move_data(const Reduction& reduction) {
    Tiles tiles{warp() - first_worker, workers()};
    for (std::uint32_t index = 0; wait_until_issued(index); ++index) {
      tiles = move_simple(reduction, task_of(index).move, tiles);
      meet_after<false>(index);
    }
  }

  CCL_DEVICE static void release_slots() {
    std::uint32_t index = 0;
    for (; wait_until_issued(index); shared().moved.advance(++index)) {
      const Task& task = task_of(index);
      meet_after<true>(index);
      if constexpr (CCL_FLAG_DELAY_NS != 0) {
        for (const std::uint64_t due = nanoseconds() + CCL_FLAG_DELAY_NS; nanoseconds() < due;) {
        }
      }
#pragma unroll 1
      for (int i = lane(); i < task.credits; i += warp_size) task.move.entries[i].credit.send();
    }
    shared().moved.advance(index, true);
  }

  /// One fence serves all the tasks that were moved before it, so a slow fence is a rarer one.
  CCL_DEVICE static void post_headers() {
    int fenced = 0;
    for (std::uint32_t index = 0;; shared().posted.advance(++index)) {
      const int moved = shared().moved.wait_for(index);
      if (moved == 0) return shared().posted.advance(index, true);
      const Task& task = task_of(index);
      if (lane() < task.headers && fenced == 0) {
        fence();
        fenced = moved;
      }
#pragma unroll 1
      for (int i = lane(); i < task.headers; i += warp_size) task.move.entries[i].header.post();
      fenced = max(fenced - 1, 0);
    }
  }

  std::uint32_t issued_ = 0;
};

}  // namespace ccl::inline v1::detail::kernels
