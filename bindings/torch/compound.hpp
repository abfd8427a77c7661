#pragma once

#include <ATen/ATen.h>
#include <ATen/core/LegacyTypeDispatch.h>

#include "tensors.hpp"

// Calls that are more than one collective. Each step may run on another thread.
namespace ccl_torch {

/// Computes on the program's tensors, whatever autograd's mode is on this thread.
template <class Body>
auto without_autograd(const Body& body) {
  const at::AutoDispatchBelowADInplaceOrView guard;
  return body();
}

inline Generator<Collective> in_turn(std::vector<Collective> calls) {
  for (Collective& call : calls) co_yield std::move(call);
}

/// Runs a call that leaves its result in `replicas[kept]`, and copies that to the others.
inline Generator<Collective> then_copy(Collective call, std::vector<at::Tensor> replicas,
                                       std::size_t kept) {
  co_yield std::move(call);
  without_autograd([&] {
    for (const at::Tensor& replica : replicas) replica.copy_(replicas[kept]);
  });
}

inline void combine(at::Tensor& total, const at::Tensor& next, Op op) {
  if (op == Op::prod) {
    total.mul_(next);
  } else if (op == Op::min) {
    total.clamp_max_(next);
  } else if (op == Op::max) {
    total.clamp_min_(next);
  } else if (op == Op::bit_and) {
    total.bitwise_and_(next);
  } else if (op == Op::bit_or) {
    total.bitwise_or_(next);
  } else if (op == Op::bit_xor) {
    total.bitwise_xor_(next);
  } else {
    total.add_(next);
  }
}

/// `call` is the all-reduce of the first replica.
inline Generator<Collective> all_reduce_replicas(Collective call,
                                                 std::vector<at::Tensor> replicas) {
  without_autograd([&] {
    for (const at::Tensor& next : at::TensorList{replicas}.slice(1))
      combine(replicas[0], next, call.signature.op);
  });
  Generator<Collective> rest = then_copy(std::move(call), std::move(replicas), 0);
  while (Collective* const next = rest.next()) co_yield std::move(*next);
}

/// The sum of sparse tensors, which is all their entries together.
class SparseSum {
 public:
  SparseSum(at::TensorList replicas, int size) : size_{size} {
    own_ = replicas[0];
    for (const at::Tensor& next : replicas.slice(1)) own_ = own_ + next;
    own_ = own_.coalesce();
  }

  /// A rank's row has its number of entries, and then what all ranks must have in common.
  Collective gather_shapes() {
    std::vector<std::int64_t> row{own_._nnz(), own_.sparse_dim()};
    row.insert(row.end(), own_.sizes().begin(), own_.sizes().end());
    const std::vector<std::int64_t> ones(static_cast<std::size_t>(size_), 1);
    return gather(at::tensor(row).unsqueeze(0), ones, shapes_);
  }

  Collective gather_indices() {
    for (int rank = 0; rank < size_; ++rank) {
      if (!shapes_[rank].slice(0, 1).equal(shapes_[0].slice(0, 1))) {
        throw ccl::Error{
            ccl::Errc::mismatch,
            c10::str("the sparse tensors of rank ", rank, " and rank 0 differ in shape"), rank};
      }
      entries_.push_back(shapes_[rank][0].item<std::int64_t>());
    }
    return gather(own_._indices().t(), entries_, indices_);
  }

  Collective gather_values() { return gather(own_._values(), entries_, values_); }

  void store(at::TensorList replicas) const {
    const at::Tensor sum =
        at::_sparse_coo_tensor_unsafe(indices_.t(), values_, own_.sizes(), own_.options())
            .coalesce();
    for (const at::Tensor& replica : replicas) replica.copy_(sum);
  }

 private:
  /// Makes `all`, which gets `rows[r]` rows from rank r.
  Collective gather(const at::Tensor& own, at::IntArrayRef rows, at::Tensor& all) {
    std::vector<std::int64_t> shape = own.sizes().vec();
    shape[0] = c10::sum_integers(rows);
    all = at::empty(shape, own.options());
    Collective call = arguments_.collective(Kind::all_gather, own, all);
    arguments_.split(call.out, all, size_, rows);
    return call;
  }

  int size_;
  Arguments arguments_{"all_reduce"};
  at::Tensor own_;
  at::Tensor shapes_;
  std::vector<std::int64_t> entries_;
  at::Tensor indices_;
  at::Tensor values_;
};

inline Generator<Collective> all_reduce_sparse(std::vector<at::Tensor> replicas, int size) {
  SparseSum sum = without_autograd([&] { return SparseSum{replicas, size}; });
  co_yield without_autograd([&] { return sum.gather_shapes(); });
  co_yield without_autograd([&] { return sum.gather_indices(); });
  co_yield without_autograd([&] { return sum.gather_values(); });
  without_autograd([&] { sum.store(replicas); });
}

}  // namespace ccl_torch
