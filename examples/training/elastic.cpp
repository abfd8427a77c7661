// Training that survives `kill -9` of any ranks: the rest shrink the communicator, go back to the
// last step that all of them finished, share out the samples anew and go on.
//
//   for r in 0 1 2; do CCL_RANK=$r CCL_SIZE=3 build/examples/elastic & done; sleep 0.5; kill -9 $!
//
// A launcher ends the survivors too, unless it is told not to:
//
//   mpirun --enable-recovery -n 3 build/examples/elastic                           Open MPI
//   mpirun -disable-auto-cleanup -n 3 sh -c 'build/examples/elastic; exit $?'      MPICH
//   srun --kill-on-bad-exit=0 --wait=0 --no-kill -n 3 build/examples/elastic       Slurm

#include <ccl/ccl.hpp>
#include <cstdio>
#include <random>
#include <utility>

#include "data.hpp"
#include "model.hpp"
#include "settings.hpp"

using namespace training;

/// The same on every rank that has finished the same steps.
struct State {
  Layer first;
  Layer second;
  int step = 0;
};

static State after_step(State state, const std::vector<Sample>& samples,
                        ccl::Communicator<>& comm) {
  const Share share = share_of(samples, comm.rank(), comm.size());
  const Batch hidden = tanh_forward(state.first.forward(share.points));
  const Loss loss = cross_entropy(state.second.forward(hidden), share.labels, share.sample_weight);
  state.second.find_gradient(hidden, loss.error);
  state.first.find_gradient(share.points, tanh_backward(hidden, state.second.backward(loss.error)));
  for (Layer* layer : {&state.first, &state.second}) {
    comm.all_reduce(layer->gradient(), ccl::avg);
    layer->descend(learning_rate, momentum);
  }
  if (state.step % 50 == 0) {
    const double mean_loss = comm.all_reduce(loss.value, ccl::avg);
    if (comm.rank() == 0)
      std::printf("step %3d, size %d: loss %.6f\n", state.step, comm.size(), mean_loss);
  }
  ++state.step;
  return state;
}

int main() {
  (void)std::setvbuf(stdout, nullptr, _IOLBF, 0);
  auto comm = ccl::Communicator<>::from_environment();
  const std::vector<Sample> samples = make_spirals(sample_count);
  std::mt19937 random{0};
  State current{{features, hidden_units, random}, {hidden_units, classes, random}};
  // A step needs every rank, so a failure leaves no rank more than one step ahead of another.
  State previous = current;

  while (true) {
    try {
      if (comm.all_reduce(current.step, ccl::min) < current.step) current = previous;
      while (current.step <= steps)
        previous = std::exchange(current, after_step(current, samples, comm));
      return 0;
    } catch (const ccl::Error& error) {
      if (error.code() != ccl::Errc::peer_lost && error.code() != ccl::Errc::timeout) throw;
      comm = comm.shrink();
      if (comm.rank() == 0)
        std::printf("going on with %d ranks, since %s\n", comm.size(), error.what());
    }
  }
}
