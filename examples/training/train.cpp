// Data-parallel training of a two-layer perceptron. Each rank has a copy of the model and a share
// of the samples, so any number of ranks prints the losses that one rank does, up to rounding.

#include <ccl/ccl.hpp>
#include <cstdio>
#include <random>

#include "data.hpp"
#include "model.hpp"

using namespace training;

constexpr std::size_t sample_count = 500;
constexpr std::size_t hidden_units = 32;
constexpr int steps = 500;
constexpr float learning_rate = 0.2F;
constexpr float momentum = 0.9F;

int main() {
  auto comm = ccl::Communicator<>::from_environment();
  const auto rank = static_cast<std::size_t>(comm.rank());
  const auto size = static_cast<std::size_t>(comm.size());

  const std::vector<Sample> samples = make_spirals(sample_count);
  Batch points;
  std::vector<std::size_t> labels;
  for (std::size_t i = sample_count * rank / size; i < sample_count * (rank + 1) / size; ++i) {
    points.insert(points.end(), samples[i].point.begin(), samples[i].point.end());
    labels.push_back(samples[i].label);
  }
  // The mean over the ranks is then the mean over the samples, even where the shares differ.
  const float sample_weight = static_cast<float>(size) / sample_count;

  // Each rank draws different weights, and rank 0's replace them.
  std::mt19937 random{rank};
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
      if (rank == 0) std::printf("step %3d, size %zu: loss %.6f\n", step, size, mean_loss);
    }
  }
}
