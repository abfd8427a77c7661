#pragma once

#include <memory>
#include <source_location>
#include <vector>

#include "../device/kernel_set.hpp"
#include "../reduce/widening.hpp"
#include "../reduce/with_init.hpp"

// A call with its types erased, as the typed front end hands it to the runtime.
namespace ccl::inline v1::detail {

struct Buffer {
  const void* data = nullptr;
  std::uint64_t count = 0;

  [[nodiscard]] std::uintptr_t address() const { return reinterpret_cast<std::uintptr_t>(data); }
};

/// The user's range of counts, of any integer type. It is read only after the call has locked the
/// communicator.
struct CountList {
  void* range = nullptr;
  void (*append)(void* range, std::vector<std::int64_t>& counts) = nullptr;
};

/// The arguments, not yet checked. Keep this small: compilers clear a larger struct slowly.
struct Arguments {
  Collective collective = Collective::barrier;
  /// The tag of a send or receive, or the length of a norm's rows.
  int tag = 0;
  Buffer input{};
  Buffer output{};
  /// The root of a collective, the peer of a send or receive, or the bits of a norm's epsilon.
  int root = -1;
  bool sends = false;
  /// See `CallFlag`.
  std::uint8_t flags = 0;
  /// One count for each rank. all_to_all_v has two lists, for the input and then the output.
  const CountList* counts = nullptr;
  ElementKind element = ElementKind::other;
  std::uint32_t element_size = 1;
  OpCode op = OpCode::none;
  std::uint16_t type_digest = 0;
  /// Whether the elements are pointers or views.
  bool holds_addresses = false;
  /// A digest of the value with which an exclusive scan starts.
  std::uint16_t init_digest = 0;
  std::source_location where{};
};

/// The reduction of a call. It is empty in a call that only moves data.
struct AnyReduction {
  /// The reduction object, on the caller's stack.
  const void* object = nullptr;
  /// Copies the object for a call that runs later.
  std::shared_ptr<const void> (*copy)(const void*) = nullptr;
  Weight weight = 0;
  bool single_reduction = false;
};

/// What a call on a stream needs in place of the host's `Reducer`.
struct DeviceArguments {
  const KernelSet* kernels = nullptr;
  /// The size of the reduction object, or 0 if it has no state.
  std::size_t reduction_bytes = 0;
  Stream stream = nullptr;
};

template <class Reduction>
AnyReduction erase_reduction(const BoundReduction<Reduction>& bound) {
  const auto copy = []([[maybe_unused]] const void* object) -> std::shared_ptr<const void> {
    if constexpr (std::is_empty_v<Reduction>) {
      // This needs no allocation, and no control block for each type and op.
      static constexpr Reduction stateless{};
      return {std::shared_ptr<const void>{}, &stateless};
    } else {
      return std::make_shared<Reduction>(*static_cast<const Reduction*>(object));
    }
  };
  return {&bound.reduction, copy, bound.weight, needs_single_reduction<Reduction>};
}

}  // namespace ccl::inline v1::detail
