#pragma once

#include <ccl/communicator.hpp>
#include <ccl/data_type.hpp>
#include <cstddef>
#include <mutex>
#include <span>
#include <utility>

// ccl's calls, for element types and ops that are known only at run time.
namespace ccl_torch {

enum class Kind {
  barrier,
  broadcast,
  all_reduce,
  reduce,
  all_gather,
  reduce_scatter,
  gather,
  scatter,
  all_to_all,
};

enum class Op { sum, avg, prod, min, max, bit_and, bit_or, bit_xor, scaled_sum };

/// What a collective does, apart from its buffers.
struct Signature {
  Kind kind = Kind::barrier;
  ccl::DataType type = ccl::DataType::uint8;
  Op op = Op::sum;
  /// For `scaled_sum`.
  double factor = 1;
  int root = 0;
};

/// The input or the output of a collective, as parts that follow each other. It has one part for
/// each rank, or a single part, or none if this rank does not use it.
struct Buffer {
  std::span<std::byte> memory;
  std::span<const std::size_t> counts;
};

/// The sender or the receiver of a message.
struct Endpoint {
  bool sends = false;
  /// A receiver may have `ccl::any_source`.
  int peer = 0;
  int tag = 0;
};

/// A communicator on which any thread may start a call.
struct SharedCommunicator {
  explicit SharedCommunicator(ccl::Communicator<> own) : comm{std::move(own)} {}

  /// It is held only while a call is being started.
  std::mutex mutex;
  ccl::Communicator<> comm;
};

/// Returns whether the back end is compiled with this reduction.
bool can_reduce(ccl::DataType type, Op op);

/// Starts a collective. A broadcast has only an input on its root, and only an output elsewhere.
ccl::Request start(SharedCommunicator& shared, const Signature& call, Buffer in, Buffer out);

/// Starts the sends or the receives of several messages, in order.
ccl::Request start(SharedCommunicator& shared, Endpoint endpoint, ccl::DataType type,
                   std::span<const std::span<std::byte>> messages);

}  // namespace ccl_torch
