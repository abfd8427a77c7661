#pragma once

#include <ccl/detail/device/layout.hpp>

#include "memory.cuh"

namespace ccl::inline v1::detail::kernels {

/// What a step does, as a set of bits.
struct Shape {
  static constexpr unsigned recv = 1, load = 2, store = 4, send = 8;
  static constexpr unsigned scatter = 16, gather = 32, header_only = 64;

  CCL_DEVICE static unsigned of(const Step& step) {
    if (step.header_only) return header_only;
    if (step.action != Action::reduce) return step.action == Action::scatter ? scatter : gather;
    return (step.from.everyone() || step.from.count() > 0 ? recv : 0) |
           (step.to.everyone() || step.to.count() > 0 ? send : 0) | (step.load ? load : 0) |
           (step.store ? store : 0);
  }

  /// Returns the step with that shape, and with the peers and the part that it had.
  CCL_DEVICE static Step apply(unsigned shape, Step step) {
    if ((shape & (recv | gather | header_only)) == 0) step.from = {};
    if ((shape & (send | scatter | header_only)) == 0) step.to = {};
    step.load = (shape & load) != 0;
    step.store = (shape & store) != 0;
    return step;
  }
};

/// A protocol that moves nothing. Running `run_pass` on it counts the primitives, and records the
/// shape of the one with the index `wanted`.
struct PrimitiveLookup {
  const Work& work;
  Position me;
  int wanted;
  unsigned shape = 0;
  int count = 0;

  CCL_DEVICE Position position() const { return me; }
};

/// The operations that the kernels are written in, named as in NCCL. Each runs the next step of the
/// schedule of `Row`, which is the one that the host runs and the tests prove. The step supplies
/// the peers and the part of the buffers. The name fixes what the step does with them, and the
/// emulator checks that the two agree.
///
///   recv:  take a message from each source      reduce:  combine them with this rank's input
///   copy:  store the result in the output       send:    send the result to each destination
///
/// Without `recv`, the result is the input. `Protocol` is `LL`, `Simple` or `LLSmall`, and moves
/// the bytes. All threads of a block call the primitives, except under `Simple`, where the
/// control warp calls them and the others do the work. Once a wait has been aborted, the remaining
/// primitives do nothing.
template <class Row, class Protocol>
class Primitives {
 public:
  CCL_DEVICE explicit Primitives(Protocol& protocol) : protocol_{protocol} {}

  CCL_DEVICE void send() { run<S::load | S::send>(); }
  CCL_DEVICE void copy() { run<S::load | S::store>(); }
  CCL_DEVICE void copy_send() { run<S::load | S::store | S::send>(); }
  CCL_DEVICE void recv() { run<S::recv | S::store>(); }
  CCL_DEVICE void recv_copy_send(int times = 1) { run<S::recv | S::store | S::send>(times); }
  CCL_DEVICE void recv_reduce_send(int times = 1) { run<S::recv | S::load | S::send>(times); }
  CCL_DEVICE void recv_reduce_copy() { run<S::recv | S::load | S::store>(); }
  CCL_DEVICE void recv_reduce_copy_send() { run<S::recv | S::load | S::store | S::send>(); }
  /// Sends each peer its own part of the input.
  CCL_DEVICE void scatter() { run<S::scatter>(); }
  /// Stores each peer's message in that peer's part of the output.
  CCL_DEVICE void gather() { run<S::gather>(); }
  /// Lets a rank that would only send check a header too.
  CCL_DEVICE void header_only() { run<S::header_only>(); }

  /// Starts the steps again for the next slices. Returns false after the last pass.
  CCL_DEVICE bool next_pass() {
    invariant(index_ == entry(0).steps);
    const int last_lag = entry(index_ - 1).step.lag;
    index_ = 0;
    return ok_ && protocol_.next_pass(last_lag);
  }

  CCL_DEVICE int size() const { return position().size; }
  CCL_DEVICE bool is_root() const { return position().rank == root(); }
  CCL_DEVICE Position position() const { return protocol_.position(); }
  CCL_DEVICE bool ok() const { return ok_; }

 private:
  using S = Shape;

  CCL_DEVICE int root() const { return protocol_.work.schedule.root; }
  CCL_DEVICE ScheduleEntry entry(int index) const { return Row::at(position(), root(), index); }

  template <unsigned ShapeBits>
  CCL_DEVICE void run(int times = 1) {
    if constexpr (std::is_same_v<Protocol, PrimitiveLookup>) {
      if (protocol_.wanted >= protocol_.count) protocol_.shape = ShapeBits;
      protocol_.count += times;
    } else {
      for (int i = 0; i < times; ++i) {
        const Step step = entry(index_++).step;
        invariant(Shape::of(step) == ShapeBits);
        if constexpr (requires { protocol_.run(step); }) {
          ok_ = ok_ && protocol_.run(Shape::apply(ShapeBits, step));
        } else {
          ok_ = ok_ && protocol_.template run<ShapeBits>(step);
        }
      }
    }
  }

  Protocol& protocol_;
  int index_ = 0;
  bool ok_ = true;
};

/// Whether ring.cuh, tree.cuh, direct.cuh or sendrecv.cuh spells out a pass of that algorithm.
template <class Row>
concept HasKernel = requires(Primitives<Row, PrimitiveLookup>& prims) { run_pass(prims); };

/// Repeats `run_pass` until all slices have been moved, with each primitive compiled in place.
/// Returns false, on all threads, if a wait was aborted.
template <class Row, class Protocol>
CCL_DEVICE bool run_algorithm(Protocol& protocol) {
  Primitives<Row, Protocol> prims{protocol};
  do {
    run_pass(prims);
  } while (prims.next_pass());
  return prims.ok();
}

}  // namespace ccl::inline v1::detail::kernels
