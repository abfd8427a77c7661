#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <random>
#include <span>
#include <vector>

// The parts of a perceptron. They know nothing of ranks.
namespace training {

/// A row of numbers for each sample, one row after another.
using Batch = std::vector<float>;

/// A fully connected layer, trained by gradient descent with momentum.
class Layer {
 public:
  Layer(std::size_t inputs, std::size_t outputs, std::mt19937& random)
      : inputs_{inputs},
        outputs_{outputs},
        weights_((inputs + 1) * outputs),
        gradient_(weights_.size()),
        velocity_(weights_.size()) {
    std::normal_distribution<float> normal{0, 1 / std::sqrt(static_cast<float>(inputs))};
    for (float& weight : weights_) weight = normal(random);
  }

  std::span<float> weights() { return weights_; }
  std::span<float> gradient() { return gradient_; }
  std::span<float> velocity() { return velocity_; }

  [[nodiscard]] Batch forward(const Batch& in) const {
    Batch out(in.size() / inputs_ * outputs_);
    for_each_term(in.size() / inputs_, [&](std::size_t x, std::size_t w, std::size_t y) {
      out[y] += weights_[w] * (x == bias ? 1 : in[x]);
    });
    return out;
  }

  /// An error is the derivative of the loss by each number of a batch.
  void find_gradient(const Batch& in, const Batch& out_error) {
    std::ranges::fill(gradient_, 0.0F);
    for_each_term(in.size() / inputs_, [&](std::size_t x, std::size_t w, std::size_t y) {
      gradient_[w] += out_error[y] * (x == bias ? 1 : in[x]);
    });
  }

  [[nodiscard]] Batch backward(const Batch& out_error) const {
    Batch in_error(out_error.size() / outputs_ * inputs_);
    for_each_term(out_error.size() / outputs_, [&](std::size_t x, std::size_t w, std::size_t y) {
      if (x != bias) in_error[x] += weights_[w] * out_error[y];
    });
    return in_error;
  }

  void descend(float rate, float momentum) {
    for (std::size_t w = 0; w < weights_.size(); ++w) {
      velocity_[w] = momentum * velocity_[w] + gradient_[w];
      weights_[w] -= rate * velocity_[w];
    }
  }

 private:
  /// Stands for the index of an input that is always 1.
  static constexpr std::size_t bias = ~std::size_t{0};

  /// Calls `visit(x, w, y)` for every term of out[y] += weights[w] * in[x].
  template <class Visit>
  void for_each_term(std::size_t rows, const Visit& visit) const {
    for (std::size_t row = 0; row < rows; ++row) {
      for (std::size_t o = 0; o < outputs_; ++o) {
        const std::size_t w = o * (inputs_ + 1);
        const std::size_t y = row * outputs_ + o;
        for (std::size_t i = 0; i < inputs_; ++i) visit(row * inputs_ + i, w + i, y);
        visit(bias, w + inputs_, y);
      }
    }
  }

  std::size_t inputs_;
  std::size_t outputs_;
  std::vector<float> weights_;
  std::vector<float> gradient_;
  std::vector<float> velocity_;
};

inline Batch tanh_forward(Batch batch) {
  for (float& value : batch) value = std::tanh(value);
  return batch;
}

inline Batch tanh_backward(const Batch& out, Batch error) {
  for (std::size_t i = 0; i < error.size(); ++i) error[i] *= 1 - out[i] * out[i];
  return error;
}

struct Loss {
  double value = 0;
  Batch error;
};

/// The cross-entropy of the scores' softmax, summed over the samples with `weight` each.
inline Loss cross_entropy(const Batch& scores, std::span<const std::size_t> labels, float weight) {
  Loss loss{.error = scores};
  for (std::size_t sample = 0; sample < labels.size(); ++sample) {
    const std::size_t width = scores.size() / labels.size();
    const std::span row = std::span{loss.error}.subspan(sample * width, width);
    const float highest = std::ranges::max(row);
    float total = 0;
    for (float& score : row) total += score = std::exp(score - highest);
    loss.value -= weight * std::log(row[labels[sample]] / total);
    for (float& score : row) score *= weight / total;
    row[labels[sample]] -= weight;
  }
  return loss;
}

}  // namespace training
