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

}  // namespace training
