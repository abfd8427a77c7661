#pragma once

#include <cstddef>

namespace training {

inline constexpr std::size_t sample_count = 500;
inline constexpr std::size_t hidden_units = 32;
inline constexpr int steps = 500;
inline constexpr float learning_rate = 0.2F;
inline constexpr float momentum = 0.9F;

}  // namespace training
