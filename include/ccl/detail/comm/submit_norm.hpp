#pragma once

#include <cfloat>

#include "../device/norm_work.hpp"
#include "submit.hpp"

namespace ccl::inline v1::detail {

inline Extent extent_of(Buffer buffer, const Arguments& given) {
  return {buffer.address(), buffer.count * given.element_size};
}

/// Checks what an all-reduce does not have. `CallChecker` does the rest.
inline MaybeError check_norm(const Core& core, const Arguments& given, Buffer residual,
                             Buffer weight, float epsilon) {
  constexpr std::uint64_t max_length = 1 << 28;
  constexpr std::uint64_t max_rows = (1 << NormShape::row_bits) - 1;
  const std::uint64_t count = given.input.count;
  if (weight.count == 0 || weight.count > max_length)
    return invalid_argument("the weight has {} elements, but must have 1 to 2^28", weight.count);
  if (count % weight.count != 0 || count / weight.count > max_rows) {
    return invalid_argument(
        "the input has {} elements, but must have fewer than 2^27 whole rows "
        "of {}, the length of the weight",
        count, weight.count);
  }
  if (residual.count != count) {
    return invalid_argument("the residual has {} elements, but must have as many as the input: {}",
                            residual.count, count);
  }
  if (!(epsilon >= 0 && epsilon <= FLT_MAX))
    return invalid_argument("epsilon must be finite and not negative");
  const auto overlaps = [&](Buffer a, Buffer b) {
    return overlap(extent_of(a, given), extent_of(b, given));
  };
  if (overlaps(residual, given.input) || overlaps(residual, given.output) ||
      overlaps(residual, weight) || overlaps(weight, given.output))
    return invalid_argument("only the input and the output may share memory that is written");
  for (const Buffer& buffer : {residual, weight}) {
    if (buffer.count == 0) continue;
    if (buffer.data == nullptr) return invalid_argument("a buffer is a null pointer");
    if (MaybeError error = core.device->check_buffer(buffer.data)) return error;
  }
  return {};
}

/// Launches an all_reduce_rms_norm, or adds it to the open group.
inline MaybeError submit_norm(const CoreHandle& core, Arguments& given, Buffer residual,
                              Buffer weight, float epsilon, const DeviceArguments& device) {
  if (!core || !*core) return empty_communicator();
  if (!(*core)->guard.original()) return forked_error();
  if (const MaybeError error = check_norm(**core, given, residual, weight, epsilon))
    return invalid_argument("{}: {}", name_of(given.collective), error->what());
  // The casts undo what `Buffer` has erased.
  const BoundReduction<NormOperands> operands{
      {static_cast<std::byte*>(const_cast<void*>(residual.data)),
       static_cast<const std::byte*>(weight.data), static_cast<std::uint32_t>(weight.count),
       epsilon}};
  given.tag = static_cast<int>(weight.count);
  given.root = same_bits<int>(epsilon) & INT_MAX;
  return submit_to_device(core, given, erase_reduction(operands), device,
                          {extent_of(weight, given), extent_of(residual, given)});
}

}  // namespace ccl::inline v1::detail
