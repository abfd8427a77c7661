#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/MemoryOverlap.h>

#include <algorithm>
#include <torch/csrc/distributed/c10d/Types.hpp>
#include <vector>

#include "steps.hpp"

namespace ccl_torch {

/// Returns nothing for a type that ccl does not know, which can still be moved as bytes.
inline std::optional<ccl::DataType> data_type_of(at::ScalarType type) {
  using ccl::DataType;
  static constexpr std::pair<at::ScalarType, DataType> types[] = {
      {at::kFloat, DataType::float32},
      {at::kBFloat16, DataType::bfloat16},
      {at::kHalf, DataType::float16},
      {at::kDouble, DataType::float64},
      {at::kLong, DataType::int64},
      {at::kInt, DataType::int32},
      {at::kShort, DataType::int16},
      {at::kChar, DataType::int8},
      {at::kByte, DataType::uint8},
      {at::kBool, DataType::boolean},
      {at::kFloat8_e4m3fn, DataType::float8_e4m3},
      {at::kFloat8_e5m2, DataType::float8_e5m2},
  };
  for (const auto& [own, known] : types) {
    if (own == c10::toRealValueType(type)) return known;
  }
  return {};
}

/// Checks the arguments of one call, and describes its tensors to the steps.
class Arguments {
 public:
  /// `name` is a literal, as torch.distributed spells the call.
  explicit Arguments(const char* name) : name_{name} {}

  [[nodiscard]] const char* name() const { return name_; }

  /// Returns an owner of the memory of all the tensors that have been described.
  [[nodiscard]] std::shared_ptr<void> take_memory() { return std::move(storages_); }

  template <class... Words>
  void expect(bool condition, const Words&... words) const {
    TORCH_CHECK(condition, "ccl: ", name_, ": ", words...);
  }

  void expect_length(std::size_t length, std::size_t expected, const char* what) const {
    expect(length == expected, "the number of ", what, " is ", length, ", but must be ", expected);
  }

  void expect_rank(std::int64_t rank, int size, const char* role) const {
    expect(rank >= 0 && rank < size, "the ", role, " is ", rank, ", but ranks go from 0 to ",
           size - 1);
  }

  /// Expects tensors that stand for one tensor on several devices, as older programs have them.
  void expect_replicas(at::TensorList tensors) const {
    expect(!tensors.empty(), "the list of tensors is empty");
    for (const at::Tensor& tensor : tensors.slice(1)) {
      expect(
          tensor.options().type_equal(tensors[0].options()) && tensor.sizes() == tensors[0].sizes(),
          "the tensors in the list must have one dtype, layout and shape");
    }
  }

  /// Returns a collective with one part for each tensor.
  Collective collective(Kind kind, at::TensorList inputs, at::TensorList outputs) {
    const at::ScalarType type = (inputs.empty() ? outputs : inputs).front().scalar_type();
    Collective call{{kind, moved_as(type)}, {}, {}};
    call.in.reserve(inputs.size());
    call.out.reserve(outputs.size());
    for (const at::Tensor& input : inputs) call.in.push_back(view(input, type, false));
    for (const at::Tensor& output : outputs) call.out.push_back(view(output, type, true));
    return call;
  }

  Collective reduction(Kind kind, at::TensorList inputs, at::TensorList outputs,
                       const c10d::ReduceOp& op) {
    Collective call = collective(kind, inputs, outputs);
    call.signature.op = op_of(op, inputs.front().scalar_type());
    if (call.signature.op == Op::scaled_sum) {
      const auto& scale = dynamic_cast<const c10d::NCCLPreMulSumSupplement&>(*op.supplement_);
      call.signature.factor =
          scale.tensor_factor.defined() ? scale.tensor_factor.item<double>() : scale.double_factor;
    }
    return call;
  }

  static ccl::DataType moved_as(at::ScalarType type) {
    return data_type_of(type).value_or(ccl::DataType::uint8);
  }

  /// A complex number counts as two elements, and an element of an unknown type as its bytes.
  View view(const at::Tensor& tensor, at::ScalarType type, bool is_written) {
    expect(tensor.is_cpu(), "a tensor is on ", tensor.device(), ", but must be on the CPU");
    expect(tensor.layout() == at::kStrided && !tensor.is_nested() && !tensor.is_quantized(),
           "a tensor is sparse, nested or quantized, but must be an ordinary one");
    expect(!tensor.is_conj() && !tensor.is_neg(),
           "a tensor is a lazily conjugated or negated view");
    expect(tensor.scalar_type() == type, "the tensors must have one dtype, but have ", type,
           " and ", tensor.scalar_type());
    const std::size_t item_size = tensor.itemsize();
    const std::size_t size = data_type_of(type) ? c10::elementSize(c10::toRealValueType(type)) : 1;
    if (tensor.numel() == 0) return {nullptr, size, 0};
    // FSDP and others free a tensor's storage, but keep its shape.
    const std::size_t needed =
        at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), item_size,
                                         static_cast<std::size_t>(tensor.storage_offset()));
    expect(needed <= tensor.storage().nbytes(), "a tensor needs ", needed,
           " bytes of its storage, which has ", tensor.storage().nbytes());
    // The first form copies a tensor whose memory is shared until it is written.
    const void* const address = is_written ? tensor.mutable_data_ptr() : tensor.const_data_ptr();
    auto* const data = static_cast<std::byte*>(const_cast<void*>(address));
    storages_->push_back(tensor.storage());
    if (tensor.is_contiguous()) return {data, size, tensor.nbytes() / size};
    expect(!is_written || at::has_internal_overlap(tensor) != at::MemOverlap::Yes,
           "several elements of an output share their memory, as after expand(); clone() it first");
    std::vector<View::Dimension> dimensions;
    dimensions.reserve(tensor.sizes().size() + 1);
    for (std::int64_t i = 0; i < tensor.dim(); ++i) {
      dimensions.push_back({static_cast<std::size_t>(tensor.size(i)),
                            static_cast<std::size_t>(tensor.stride(i)) * item_size});
    }
    dimensions.push_back({item_size / size, size});
    return View::strided(data, size, dimensions);
  }

  /// Cuts the single part of `side` into one for each rank. Rank r gets `rows[r]` of the tensor's
  /// rows, or an equal share if there are no `rows`.
  void split(std::vector<View>& side, const at::Tensor& tensor, int ranks,
             at::IntArrayRef rows = {}) const {
    const View whole = std::move(side.front());
    const auto parts = static_cast<std::size_t>(ranks);
    std::size_t unit = whole.count() / parts;
    if (rows.empty()) {
      expect(tensor.numel() % ranks == 0, "a tensor has ", tensor.numel(),
             " elements, which cannot be shared equally among ", ranks, " ranks");
    } else {
      expect_length(rows.size(), parts, "split sizes");
      const std::int64_t all = tensor.dim() == 0 ? 1 : tensor.size(0);
      const auto fits = [all](std::int64_t count) { return count >= 0 && count <= all; };
      expect(std::ranges::all_of(rows, fits) && c10::sum_integers(rows) == all, "the split sizes ",
             rows, " do not divide the tensor's ", all, " rows");
      unit = all == 0 ? 0 : whole.count() / static_cast<std::size_t>(all);
    }
    side.clear();
    side.reserve(parts);
    for (std::size_t i = 0, offset = 0; i < parts; offset += side[i++].count())
      side.push_back(whole.slice(offset, rows.empty() ? unit : unit * std::size_t(rows[i])));
  }

  /// Expects that what this rank gives itself fits where it is to go.
  void expect_own_part(const Collective& call, int rank) const {
    if (call.in.empty() || call.out.empty()) return;
    const auto bytes = [rank](const std::vector<View>& side) {
      return side[side.size() == 1 ? 0 : static_cast<std::size_t>(rank)].bytes();
    };
    expect(bytes(call.in) == bytes(call.out), "this rank's part has ", bytes(call.in),
           " bytes in the input, but ", bytes(call.out), " bytes in the output");
  }

 private:
  [[nodiscard]] Op op_of(const c10d::ReduceOp& op, at::ScalarType type) const {
    struct Row {
      Op op;
      const char* name;
    };
    // In the order of PyTorch's enumerators.
    static constexpr Row rows[] = {
        {Op::sum, "SUM"},    {Op::avg, "AVG"},      {Op::prod, "PRODUCT"},
        {Op::min, "MIN"},    {Op::max, "MAX"},      {Op::bit_and, "BAND"},
        {Op::bit_or, "BOR"}, {Op::bit_xor, "BXOR"}, {Op::scaled_sum, "PREMUL_SUM"},
    };
    static_assert(std::size(rows) == c10d::ReduceOp::UNUSED);
    expect(op.op_ < c10d::ReduceOp::UNUSED, "the op is unknown");
    const auto [found, name] = rows[op.op_];
    const bool is_linear = found == Op::sum || found == Op::avg || found == Op::scaled_sum;
    const std::optional<ccl::DataType> known = data_type_of(type);
    expect(known && can_reduce(*known, found) && (is_linear || !at::isComplexType(type)),
           "cannot use ReduceOp.", name, " with the dtype ", type);
    expect(found != Op::scaled_sum || op.supplement_, "ReduceOp.PREMUL_SUM needs a factor");
    return found;
  }

  const char* name_;
  std::shared_ptr<std::vector<c10::Storage>> storages_ =
      std::make_shared<std::vector<c10::Storage>>();
};

}  // namespace ccl_torch
