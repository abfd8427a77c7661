// The only file that instantiates ccl's reductions.
#include "calls.hpp"

#include <algorithm>
#include <ccl/group.hpp>
#include <concepts>
#include <cstdint>
#include <functional>

namespace ccl_torch {
namespace {

/// Errors would otherwise give a line of this file, which tells a Python program nothing.
constexpr std::source_location nowhere;

template <class T, class... Others>
concept OneOf = (std::same_as<T, Others> || ...);

// These are the types in which PyTorch computes on the CPU.
template <class T>
concept Real = OneOf<T, ccl::float16, ccl::bfloat16, float, double>;
template <class T>
concept Integer = OneOf<T, std::int8_t, std::uint8_t, std::int16_t, std::int32_t, std::int64_t>;

/// Calls `use` with ccl's form of the op, or returns false if `T` does not have it.
template <class T, class Use>
bool visit_op(Op op, double factor, const Use& use) {
  const auto offer = [&](Op candidate, const auto& typed) {
    if (op == candidate) use(typed);
    return op == candidate;
  };
  if constexpr (Real<T>) {
    return offer(Op::sum, ccl::sum) || offer(Op::avg, ccl::avg) || offer(Op::prod, ccl::prod) ||
           offer(Op::min, ccl::min) || offer(Op::max, ccl::max) ||
           offer(Op::scaled_sum, ccl::scaled_sum(factor));
  } else if constexpr (Integer<T>) {
    return offer(Op::sum, ccl::sum) || offer(Op::avg, ccl::avg) || offer(Op::prod, ccl::prod) ||
           offer(Op::min, ccl::min) || offer(Op::max, ccl::max) ||
           offer(Op::bit_and, ccl::bit_and) || offer(Op::bit_or, ccl::bit_or) ||
           offer(Op::bit_xor, ccl::bit_xor);
  } else if constexpr (std::same_as<T, bool>) {
    return offer(Op::sum, ccl::max) || offer(Op::max, ccl::max) || offer(Op::bit_or, ccl::max) ||
           offer(Op::prod, ccl::min) || offer(Op::min, ccl::min) || offer(Op::bit_and, ccl::min) ||
           offer(Op::bit_xor, ccl::bit_xor);
  } else {
    return false;
  }
}

template <class T>
std::span<T> as_elements(std::span<std::byte> memory) {
  return {reinterpret_cast<T*>(memory.data()), memory.size() / sizeof(T)};
}

bool is_even(std::span<const std::size_t> counts) {
  return std::ranges::adjacent_find(counts, std::not_equal_to{}) == counts.end();
}

template <class T>
ccl::Request start_reduction(ccl::Communicator<>& comm, const Signature& call, std::span<T> in,
                             std::span<T> out, std::span<const std::size_t> counts) {
  ccl::Request request;
  visit_op<T>(call.op, call.factor, [&](const auto& op) {
    if (call.kind == Kind::all_reduce) {
      request = comm.all_reduce(in, out, op, ccl::async, nowhere);
    } else if (call.kind == Kind::reduce) {
      request = comm.reduce(in, out, op, call.root, ccl::async, nowhere);
    } else if (is_even(counts)) {
      request = comm.reduce_scatter(in, out, op, ccl::async, nowhere);
    } else {
      request = comm.reduce_scatter_v(in, out, counts, op, ccl::async, nowhere);
    }
  });
  return request;
}

template <class T>
ccl::Request start_typed(ccl::Communicator<>& comm, const Signature& call, Buffer input,
                         Buffer output) {
  const std::span<T> in = as_elements<T>(input.memory);
  const std::span<T> out = as_elements<T>(output.memory);
  switch (call.kind) {
    case Kind::barrier:
      return comm.barrier(ccl::async, nowhere);
    case Kind::broadcast:
      return comm.broadcast(comm.rank() == call.root ? in : out, call.root, ccl::async, nowhere);
    case Kind::all_gather:
      if (is_even(output.counts)) return comm.all_gather(in, out, ccl::async, nowhere);
      return comm.all_gather_v(in, out, output.counts, ccl::async, nowhere);
    case Kind::gather:
      return comm.gather_v(in, out, output.counts, call.root, ccl::async, nowhere);
    case Kind::scatter:
      return comm.scatter_v(in, out, input.counts, call.root, ccl::async, nowhere);
    case Kind::all_to_all:
      return comm.all_to_all_v(in, input.counts, out, output.counts, ccl::async, nowhere);
    case Kind::all_reduce:
    case Kind::reduce:
    case Kind::reduce_scatter:
      break;
  }
  return start_reduction(comm, call, in, out, input.counts);
}

template <class T>
ccl::Request start_typed(ccl::Communicator<>& comm, Endpoint endpoint,
                         std::span<const std::span<std::byte>> messages) {
  const ccl::Tag tag{endpoint.tag};
  if (messages.size() == 1) {
    const std::span<T> only = as_elements<T>(messages[0]);
    return endpoint.sends ? comm.send(only, endpoint.peer, tag, ccl::async, nowhere)
                          : comm.recv(only, endpoint.peer, tag, ccl::async, nowhere);
  }
  const auto issue_all = [&] {
    for (const std::span<std::byte> message : messages) {
      endpoint.sends ? comm.send(as_elements<T>(message), endpoint.peer, tag, {}, nowhere)
                     : comm.recv(as_elements<T>(message), endpoint.peer, tag, {}, nowhere);
    }
  };
  return ccl::group(issue_all, ccl::async, nowhere);
}

}  // namespace

bool can_reduce(ccl::DataType type, Op op) {
  return ccl::visit(type, [op]<class T>(std::type_identity<T>) {
    return visit_op<T>(op, 1, [](const auto&) {});
  });
}

ccl::Request start(SharedCommunicator& shared, const Signature& call, Buffer in, Buffer out) {
  const std::lock_guard lock{shared.mutex};
  return ccl::visit(call.type, [&]<class T>(std::type_identity<T>) {
    return start_typed<T>(shared.comm, call, in, out);
  });
}

ccl::Request start(SharedCommunicator& shared, Endpoint endpoint, ccl::DataType type,
                   std::span<const std::span<std::byte>> messages) {
  const std::lock_guard lock{shared.mutex};
  return ccl::visit(type, [&]<class T>(std::type_identity<T>) {
    return start_typed<T>(shared.comm, endpoint, messages);
  });
}

}  // namespace ccl_torch
