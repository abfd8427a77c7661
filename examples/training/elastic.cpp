// Training that heals. After `kill -9` of any ranks, the rest shrink the communicator, share out
// the samples anew and go on. A process that is started with --join is let in between two steps.
//
//   export CCL_COMM_ID=localhost:23456
//   for r in 2 1 0; do CCL_RANK=$r CCL_SIZE=3 build/examples/elastic & done
//   sleep 0.2; kill -9 $!; build/examples/elastic --join
//
// A launcher ends the survivors too, unless it is told not to:
//
//   mpirun --enable-recovery -n 3 build/examples/elastic                           Open MPI
//   mpirun -disable-auto-cleanup -n 3 sh -c 'build/examples/elastic; exit $?'      MPICH
//   srun --kill-on-bad-exit=0 --wait=0 --no-kill -n 3 build/examples/elastic       Slurm

#include <ccl/ccl.hpp>
#include <cstdio>
#include <random>
#include <string_view>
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

/// Gives every rank the state of the one that has got furthest. A failure may leave the ranks a
/// step apart, and a newcomer is at step 0.
static State shared(State state, ccl::Communicator<>& comm) {
  const auto [step, root] = comm.all_reduce(std::pair{state.step, comm.rank()}, ccl::max);
  for (Layer* layer : {&state.first, &state.second}) {
    comm.broadcast(layer->weights(), root);
    comm.broadcast(layer->velocity(), root);
  }
  state.step = step;
  return state;
}

int main(int argc, char** argv) {
  (void)std::setvbuf(stdout, nullptr, _IOLBF, 0);
  const bool joins = argc == 2 && std::string_view{argv[1]} == "--join";
  if (argc > 1 && !joins) {
    (void)std::fputs("usage: elastic [--join]\n", stderr);
    return 2;
  }
  auto comm = joins ? ccl::Communicator<>::join() : ccl::Communicator<>::from_environment();
  const std::vector<Sample> samples = make_spirals(sample_count);
  std::mt19937 random{0};
  // The functions above work on a copy, so a call that throws leaves this whole.
  State state{{features, hidden_units, random}, {hidden_units, classes, random}};

  while (true) {
    try {
      state = shared(state, comm);
      while (state.step <= steps && comm.waiting() == 0) state = after_step(state, samples, comm);
      if (state.step > steps) return 0;
      comm = comm.grow();
      if (comm.rank() == 0) std::printf("grown to %d ranks\n", comm.size());
    } catch (const ccl::Error& error) {
      if (error.code() != ccl::Errc::peer_lost && error.code() != ccl::Errc::timeout) throw;
      comm = comm.shrink();
      if (comm.rank() == 0)
        std::printf("going on with %d ranks, since %s\n", comm.size(), error.what());
    }
  }
}
