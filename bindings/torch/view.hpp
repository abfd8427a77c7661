#pragma once

#include <cstddef>
#include <span>
#include <vector>

namespace ccl_torch {

/// Consecutive elements of a tensor, in row-major order, whatever their layout in memory.
class View {
 public:
  struct Dimension {
    std::size_t size;
    /// In bytes.
    std::size_t stride;
  };

  /// Elements that follow each other in memory.
  View(std::byte* data, std::size_t element_size, std::size_t count)
      : data_{data}, element_size_{element_size}, count_{count} {}

  /// A whole tensor, given its dimensions from the outermost to the innermost.
  static View strided(std::byte* data, std::size_t element_size,
                      std::span<const Dimension> dimensions);

  [[nodiscard]] std::size_t count() const { return count_; }
  [[nodiscard]] std::size_t bytes() const { return count_ * element_size_; }
  [[nodiscard]] std::size_t element_size() const { return element_size_; }
  [[nodiscard]] bool is_contiguous() const { return dimensions_.empty(); }

  /// Returns a range of memory that holds all the elements. It holds nothing else if the view is
  /// contiguous.
  [[nodiscard]] std::span<std::byte> memory() const;

  /// Returns `count` elements from `offset` on, or as many of them as there are.
  [[nodiscard]] View slice(std::size_t offset, std::size_t count) const;

  /// These copy the elements to and from `bytes()` bytes of contiguous memory.
  void pack(std::byte* packed) const;
  void unpack(const std::byte* packed) const;

  /// Returns whether both have the same elements in the same order.
  [[nodiscard]] bool is_same_as(const View& other) const;

 private:
  template <class Visit>
  void for_each_row(const Visit& visit) const;

  std::byte* data_;
  std::size_t element_size_;
  std::size_t count_;
  /// The rest describes the whole tensor, and where in it a view that is not contiguous begins.
  std::size_t first_ = 0;
  std::vector<Dimension> dimensions_;
};

}  // namespace ccl_torch
