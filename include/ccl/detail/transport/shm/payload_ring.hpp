#pragma once

#include <cstddef>

#include "../../os/copying.hpp"
#include "../../util/host_device.hpp"

namespace ccl::inline v1::detail {

/// A ring allocator for payloads. The larger the ring is, the likelier a cache line has left its
/// last reader's private cache, so that the writer need not take it from there.
class PayloadRing {
 public:
  /// The ring has at least `wanted_bytes`, and is large enough that `unread` payloads never
  /// overlap.
  PayloadRing(std::size_t largest_payload, std::size_t unread, std::size_t wanted_bytes)
      // A payload that does not fit before the end leaves less than its size unused.
      : bytes_{max((unread + 1) * padded(largest_payload), padded(wanted_bytes))} {}

  [[nodiscard]] std::size_t bytes() const { return bytes_; }

  /// Returns the offset that the next payload gets if it has this size.
  [[nodiscard]] std::size_t next_offset(std::size_t payload_bytes) const {
    return next_ + payload_bytes <= bytes_ ? next_ : 0;
  }

  std::size_t allocate(std::size_t payload_bytes) {
    const std::size_t offset = next_offset(payload_bytes);
    next_ = offset + padded(payload_bytes);
    return offset;
  }

 private:
  /// CPUs fetch lines in pairs.
  static std::size_t padded(std::size_t bytes) { return round_up(bytes, 2 * cache_line); }

  std::size_t bytes_;
  std::size_t next_ = 0;
};

}  // namespace ccl::inline v1::detail
