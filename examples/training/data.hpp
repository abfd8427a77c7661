#pragma once

#include <array>
#include <cmath>
#include <cstddef>
#include <numbers>
#include <random>
#include <vector>

namespace training {

inline constexpr std::size_t features = 2;
inline constexpr std::size_t classes = 3;

struct Sample {
  std::array<float, features> point;
  std::size_t label;
};

/// Noisy points on interleaved spiral arms, one arm a class, which no straight lines separate.
inline std::vector<Sample> make_spirals(std::size_t count) {
  constexpr float turn = 2 * std::numbers::pi_v<float>;
  std::mt19937 random{1};
  std::uniform_real_distribution<float> distance{0.1F, 1};
  std::normal_distribution<float> noise{0, 0.15F};
  std::vector<Sample> samples;
  for (std::size_t i = 0; i < count; ++i) {
    const std::size_t label = i * classes / count;
    const float radius = distance(random);
    const float angle =
        turn * (static_cast<float>(label) / classes + 0.7F * radius) + noise(random);
    samples.push_back({{radius * std::cos(angle), radius * std::sin(angle)}, label});
  }
  return samples;
}

/// The samples on which one rank trains.
struct Share {
  std::vector<float> points;
  std::vector<std::size_t> labels;
  /// Makes the mean over the ranks the mean over the samples, even where the shares differ.
  float sample_weight = 0;
};

inline Share share_of(const std::vector<Sample>& samples, int rank, int size) {
  const auto bound = [&](int index) {
    return samples.size() * static_cast<std::size_t>(index) / static_cast<std::size_t>(size);
  };
  Share share{{}, {}, static_cast<float>(size) / static_cast<float>(samples.size())};
  for (std::size_t i = bound(rank); i < bound(rank + 1); ++i) {
    share.points.insert(share.points.end(), samples[i].point.begin(), samples[i].point.end());
    share.labels.push_back(samples[i].label);
  }
  return share;
}

}  // namespace training
