#pragma once

#include "simple.cuh"

// Runs the steps of the Simple protocol as a pipeline of warps, so that the warps that move data
// never wait for a peer or for a fence while there is data to move.
//
//   control warp    waits for headers and free slots, and describes each step as a task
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

  /// Waits until `task` has passed the stage. Returns how many tasks have passed, counted from that
  /// one, or 0 if the stage has ended without it.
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

/// One round of one step. Its first `credits` and `headers` entries have those to send.
struct Task {
  Move move;
  int credits;
  int headers;
};

/// `Entries` is the most that a step has in shared memory.
template <int Entries>
class Pipeline {
 public:
  /// The control warp calls `control` with the pipeline, and the other warps serve the tasks that
  /// it issues. All threads get its result, once those tasks are complete.
  template <class Reduction, class Control>
  CCL_DEVICE static bool run(const Reduction& reduction, const Control& control) {
    if (threadIdx.x == 0) {
      shared().issued.reset();
      shared().moved.reset();
      shared().posted.reset();
    }
    __syncthreads();
    bool ok = true;
    if (warp() == control_warp) {
      Pipeline pipeline;
      ok = control(pipeline);
      shared().issued.advance(pipeline.issued_, true);
    } else if (warp() == release_warp) {
      release_slots();
    } else if (warp() == post_warp) {
      post_headers();
    } else {
      move_data(reduction);
    }
    return !__syncthreads_or(!ok);
  }

  /// Waits for room for the next task, and returns its entries for the caller to fill in. All wide
  /// steps share `wide_entries`, and so run one at a time.
  CCL_DEVICE StepEntry* prepare(StepEntry* wide_entries) const {
    shared().posted.wait_for(issued_ - (wide_entries != nullptr ? 1 : depth));
    return wide_entries != nullptr ? wide_entries : slot_of(issued_).entries;
  }

  CCL_DEVICE void issue(const Task& task, const StepEntry* entries) {
    if (lane() == 0) {
      slot_of(issued_).task = task;
      slot_of(issued_).task.move.entries = entries;
    }
    shared().issued.advance(++issued_);
  }

  CCL_DEVICE std::uint32_t issued() const { return issued_; }

  /// Waits until all workers have finished the first `tasks`.
  CCL_DEVICE static void wait_until_moved(std::uint32_t tasks) {
    shared().moved.wait_for(tasks - 1);
  }

 private:
  enum { control_warp, release_warp, post_warp, first_worker };

  /// The most tasks under way. Each has a barrier of its own, after the block's barrier 0.
  static constexpr std::uint32_t depth = 4;

  struct TaskSlot {
    Task task;
    StepEntry entries[Entries];
  };

  struct Shared {
    TaskSlot slots[depth];
    Progress issued;
    Progress moved;
    Progress posted;
  };

  CCL_DEVICE static Shared& shared() { return shared_variable<Shared>(); }
  CCL_DEVICE static TaskSlot& slot_of(std::uint32_t index) { return shared().slots[index % depth]; }
  CCL_DEVICE static const Task& task_of(std::uint32_t index) { return slot_of(index).task; }
  CCL_DEVICE static int workers() {
    return static_cast<int>(blockDim.x) / warp_size - first_worker;
  }

  /// The workers arrive at a task's barrier, and the release warp waits there. The barriers'
  /// numbers are constants, since a kernel would otherwise reserve all 16.
  template <bool Waits, std::uint32_t Slot = 0>
  CCL_DEVICE static void task_barrier(std::uint32_t index) {
    if constexpr (Slot + 1 < depth) {
      if (index % depth != Slot) return task_barrier<Waits, Slot + 1>(index);
    }
    named_barrier<1 + Slot, Waits>((workers() + 1) * warp_size);
  }

  template <class Reduction>
  CCL_DEVICE static void move_data(const Reduction& reduction) {
    Tiles tiles{warp() - first_worker, workers()};
    for (std::uint32_t index = 0; shared().issued.wait_for(index) > 0; ++index) {
      tiles = move_simple(reduction, task_of(index).move, tiles);
      task_barrier<false>(index);
    }
  }

  CCL_DEVICE static void release_slots() {
    std::uint32_t index = 0;
    for (; shared().issued.wait_for(index) > 0; shared().moved.advance(++index)) {
      const Task& task = task_of(index);
      task_barrier<true>(index);
      if constexpr (CCL_FLAG_DELAY_NS != 0) {
        for (const std::uint64_t due = nanoseconds() + CCL_FLAG_DELAY_NS; nanoseconds() < due;) {
        }
      }
#pragma unroll 1
      for (int i = lane(); i < task.credits; i += warp_size) task.move.entries[i].credit.send();
    }
    shared().moved.advance(index, true);
  }

  /// One fence serves all the tasks that were moved before it, so slow fences are made less often.
  CCL_DEVICE static void post_headers() {
    int fenced = 0;
    for (std::uint32_t index = 0;; shared().posted.advance(++index)) {
      const int moved = shared().moved.wait_for(index);
      if (moved == 0) return;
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
