// Data-parallel training of a two-layer perceptron. Each rank has a copy of the model and a share
// of the samples, so any number of ranks prints the losses that one rank does, up to rounding.

#include <ccl/ccl.hpp>
#include <cstdio>
#include <random>

#include "data.hpp"
#include "model.hpp"
#include "settings.hpp"

using namespace training;

int main() {
  auto comm = ccl::Communicator<>::from_environment();
  const auto [points, labels, sample_weight] =
      share_of(make_spirals(sample_count), comm.rank(), comm.size());

  // Each rank draws different weights, and rank 0's replace them.
  std::mt19937 random{static_cast<unsigned>(comm.rank())};
  Layer first{features, hidden_units, random};
  Layer second{hidden_units, classes, random};
  comm.broadcast(first.weights(), 0);
  comm.broadcast(second.weights(), 0);

  for (int step = 0; step <= steps; ++step) {
    const Batch hidden = tanh_forward(first.forward(points));
    const Loss loss = cross_entropy(second.forward(hidden), labels, sample_weight);

    // The second layer's gradient travels while the first layer's is computed.
    second.find_gradient(hidden, loss.error);
    ccl::Request averaging = comm.all_reduce(second.gradient(), ccl::avg, ccl::async);
    first.find_gradient(points, tanh_backward(hidden, second.backward(loss.error)));
    comm.all_reduce(first.gradient(), ccl::avg);
    averaging.wait();

    // Every rank has the same bits, so the copies stay equal without another broadcast.
    first.descend(learning_rate, momentum);
    second.descend(learning_rate, momentum);

    if (step % 50 == 0) {
      const double mean_loss = comm.all_reduce(loss.value, ccl::avg);
      if (comm.rank() == 0)
        std::printf("step %3d, size %d: loss %.6f\n", step, comm.size(), mean_loss);
    }
  }
}
