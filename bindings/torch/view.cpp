#include "view.hpp"

#include <algorithm>
#include <cstring>

namespace ccl_torch {
namespace {

template <std::size_t Size>
void copy_each(std::byte* to, std::size_t to_stride, const std::byte* from, std::size_t from_stride,
               std::size_t count) {
  for (std::size_t i = 0; i < count; ++i)
    std::memcpy(to + i * to_stride, from + i * from_stride, Size);
}

void copy_row(std::byte* to, std::size_t to_stride, const std::byte* from, std::size_t from_stride,
              std::size_t count, std::size_t element_size) {
  if (to_stride == from_stride) {
    std::memcpy(to, from, count * element_size);
    return;
  }
  // A copy of a constant size is a single load and store.
  const auto copy = element_size == 1   ? copy_each<1>
                    : element_size == 2 ? copy_each<2>
                    : element_size == 4 ? copy_each<4>
                                        : copy_each<8>;
  copy(to, to_stride, from, from_stride, count);
}

}  // namespace

View View::strided(std::byte* data, std::size_t element_size,
                   std::span<const Dimension> dimensions) {
  View view{data, element_size, 1};
  std::vector<Dimension>& merged = view.dimensions_;
  for (const Dimension& next : dimensions) {
    view.count_ *= next.size;
    if (next.size == 1) continue;
    if (!merged.empty() && merged.back().stride == next.size * next.stride) {
      merged.back() = {merged.back().size * next.size, next.stride};
    } else {
      merged.push_back(next);
    }
  }
  if (view.count_ == 0 || (merged.size() == 1 && merged[0].stride == element_size)) merged.clear();
  return view;
}

std::span<std::byte> View::memory() const {
  if (is_contiguous()) return {data_, bytes()};
  std::size_t length = element_size_;
  for (const auto& [size, stride] : dimensions_) length += (size - 1) * stride;
  return {data_, length};
}

View View::slice(std::size_t offset, std::size_t count) const {
  offset = std::min(offset, count_);
  count = std::min(count, count_ - offset);
  if (count == 0) return {nullptr, element_size_, 0};
  if (is_contiguous()) return {data_ + offset * element_size_, element_size_, count};
  View part = *this;
  part.first_ += offset;
  part.count_ = count;
  return part;
}

/// Calls `visit(address, stride, count)` for each run of elements along the innermost dimension.
template <class Visit>
void View::for_each_row(const Visit& visit) const {
  if (is_contiguous()) {
    if (count_ != 0) visit(data_, element_size_, count_);
    return;
  }
  const Dimension row = dimensions_.back();
  for (std::size_t at = first_, end = first_ + count_; at < end;) {
    std::byte* address = data_;
    std::size_t rest = at;
    for (auto dimension = dimensions_.rbegin(); dimension != dimensions_.rend(); ++dimension) {
      address += rest % dimension->size * dimension->stride;
      rest /= dimension->size;
    }
    const std::size_t count = std::min(row.size - at % row.size, end - at);
    visit(address, row.stride, count);
    at += count;
  }
}

void View::pack(std::byte* packed) const {
  for_each_row([&](const std::byte* address, std::size_t stride, std::size_t count) {
    copy_row(packed, element_size_, address, stride, count, element_size_);
    packed += count * element_size_;
  });
}

void View::unpack(const std::byte* packed) const {
  for_each_row([&](std::byte* address, std::size_t stride, std::size_t count) {
    copy_row(address, stride, packed, element_size_, count, element_size_);
    packed += count * element_size_;
  });
}

bool View::is_same_as(const View& other) const {
  const auto is_same = [](Dimension a, Dimension b) {
    return a.size == b.size && a.stride == b.stride;
  };
  return data_ == other.data_ && count_ == other.count_ && first_ == other.first_ &&
         std::ranges::equal(dimensions_, other.dimensions_, is_same);
}

}  // namespace ccl_torch
