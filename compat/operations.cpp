#include <array>
#include <cstring>
#include <limits>
#include <utility>

#include "group.hpp"

namespace compat {

std::size_t size_of(ncclDataType_t type) {
  constexpr std::array<std::size_t, ncclNumTypes> sizes{1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
  require(static_cast<std::size_t>(type) < sizes.size(), "{} is no data type",
          static_cast<int>(type));
  return sizes[type];
}

namespace {

struct Arguments {
  Kind kind;
  const void* in;
  void* out;
  std::size_t count;
  ncclDataType_t type;
  ncclComm_t comm;
  cudaStream_t stream;
  int root = 0;
  ncclRedOp_t op = ncclSum;
};

/// How many times `count` elements the input and the output hold.
std::pair<std::size_t, std::size_t> parts_of(Kind kind, std::size_t size, bool is_root) {
  const std::size_t at_root = is_root ? 1 : 0;
  switch (kind) {
    case Kind::all_reduce:
      return {1, 1};
    case Kind::reduce:
      return {1, at_root};
    case Kind::reduce_scatter:
      return {size, 1};
    case Kind::broadcast:
      return {at_root, 1};
    case Kind::all_gather:
      return {1, size};
    case Kind::all_to_all:
      return {size, size};
    case Kind::gather:
      return {1, at_root * size};
    case Kind::scatter:
      return {at_root * size, 1};
    case Kind::send:
      return {1, 0};
    case Kind::recv:
      break;
  }
  return {0, 1};
}

auto entry_of(Comm& comm, ncclRedOp_t op) {
  const auto entry = comm.multipliers.find(op);
  require(entry != comm.multipliers.end(), "{} is not an op that was created on this communicator",
          static_cast<int>(op));
  return entry;
}

void resolve_op(Operation& operation, Comm& owner) {
  if (reductions_by_type[operation.type].issue == nullptr) {
    throw Failure{ncclInvalidUsage, fmt::format("this library was built without reductions of data "
                                                "type {}: see Meson's option compat_types",
                                                static_cast<int>(operation.type))};
  }
  if (operation.op >= ncclSum && operation.op < ncclNumOps) return;
  operation.multiplier = entry_of(owner, operation.op)->second;
  require(operation.multiplier->type == operation.type, "the op was created for another data type");
}

Operation checked(const Arguments& given) {
  const std::shared_ptr<Comm> owner = Comm::find(given.comm);
  Operation operation{.kind = given.kind,
                      .comm = owner->usable(),
                      .device = owner->device,
                      .type = given.type,
                      .op = given.op,
                      .root = given.root,
                      .stream = given.stream};
  const Communicator& comm = *operation.comm;
  const auto size = static_cast<std::size_t>(comm.size());
  const std::size_t element = size_of(given.type);
  require(given.root >= 0 && given.root < comm.size(), "there is no rank {} among {}", given.root,
          size);
  require(given.count <= std::numeric_limits<std::ptrdiff_t>::max() / element / size,
          "the count {} is too large", given.count);
  const auto [in_parts, out_parts] = parts_of(given.kind, size, given.root == comm.rank());
  operation.in = {static_cast<const std::byte*>(given.in), in_parts * given.count * element};
  operation.out = {static_cast<std::byte*>(given.out), out_parts * given.count * element};
  require(given.in != nullptr || operation.in.empty(), "the input is null");
  require(given.out != nullptr || operation.out.empty(), "the output is null");
  if (operation.reduces()) resolve_op(operation, *owner);
  operation.pairwise = core_of(*operation.comm).folds_pairwise;
  return operation;
}

void apply_config(const ncclCollConfig_t& given, Operation& operation) {
  const ncclCollConfig_t config =
      read_sized(given, NCCL_COLLCONFIG_INITIALIZER, "NCCL_COLLCONFIG_INITIALIZER");
  if (config.algSelection != nullptr && *config.algSelection != 0 && config.forceAlgSelection != 0)
    throw Failure{ncclInvalidUsage, "ccl cannot force an algorithm for one call; see CCL_ALGO"};
  operation.launched = config.launchCompletionEvent;
}

ncclResult_t call(const char* function, const Arguments& given,
                  const ncclCollConfig_t* config = nullptr) {
  return grouped(function, [&] {
    Operation operation = checked(given);
    if (config != nullptr) apply_config(*config, operation);
    submit(std::move(operation));
  });
}

}  // namespace
}  // namespace compat

using compat::call;
using compat::Kind;

ncclResult_t ncclAllReduce(const void* in, void* out, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return call(__func__, {Kind::all_reduce, in, out, count, type, comm, stream, 0, op});
}

ncclResult_t ncclReduce(const void* in, void* out, size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
  return call(__func__, {Kind::reduce, in, out, count, type, comm, stream, root, op});
}

ncclResult_t ncclReduceScatter(const void* in, void* out, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return call(__func__, {Kind::reduce_scatter, in, out, count, type, comm, stream, 0, op});
}

ncclResult_t ncclBroadcast(const void* in, void* out, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  return call(__func__, {Kind::broadcast, in, out, count, type, comm, stream, root});
}

ncclResult_t ncclBcast(void* inout, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream) {
  return call(__func__, {Kind::broadcast, inout, inout, count, type, comm, stream, root});
}

ncclResult_t ncclAllGather(const void* in, void* out, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  return call(__func__, {Kind::all_gather, in, out, count, type, comm, stream});
}

ncclResult_t ncclAlltoAll(const void* in, void* out, size_t count, ncclDataType_t type,
                          ncclComm_t comm, cudaStream_t stream) {
  return call(__func__, {Kind::all_to_all, in, out, count, type, comm, stream});
}

ncclResult_t ncclGather(const void* in, void* out, size_t count, ncclDataType_t type, int root,
                        ncclComm_t comm, cudaStream_t stream) {
  return call(__func__, {Kind::gather, in, out, count, type, comm, stream, root});
}

ncclResult_t ncclScatter(const void* in, void* out, size_t count, ncclDataType_t type, int root,
                         ncclComm_t comm, cudaStream_t stream) {
  return call(__func__, {Kind::scatter, in, out, count, type, comm, stream, root});
}

ncclResult_t ncclSend(const void* in, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return call(__func__, {Kind::send, in, nullptr, count, type, comm, stream, peer});
}

ncclResult_t ncclRecv(void* out, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return call(__func__, {Kind::recv, nullptr, out, count, type, comm, stream, peer});
}

ncclResult_t ncclAllReduceConfig(const void* in, void* out, size_t count, ncclDataType_t type,
                                 ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream,
                                 const ncclCollConfig_t* config) {
  return call(__func__, {Kind::all_reduce, in, out, count, type, comm, stream, 0, op}, config);
}

ncclResult_t ncclReduceConfig(const void* in, void* out, size_t count, ncclDataType_t type,
                              ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream,
                              const ncclCollConfig_t* config) {
  return call(__func__, {Kind::reduce, in, out, count, type, comm, stream, root, op}, config);
}

ncclResult_t ncclReduceScatterConfig(const void* in, void* out, size_t count, ncclDataType_t type,
                                     ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream,
                                     const ncclCollConfig_t* config) {
  return call(__func__, {Kind::reduce_scatter, in, out, count, type, comm, stream, 0, op}, config);
}

ncclResult_t ncclBroadcastConfig(const void* in, void* out, size_t count, ncclDataType_t type,
                                 int root, ncclComm_t comm, cudaStream_t stream,
                                 const ncclCollConfig_t* config) {
  return call(__func__, {Kind::broadcast, in, out, count, type, comm, stream, root}, config);
}

ncclResult_t ncclAllGatherConfig(const void* in, void* out, size_t count, ncclDataType_t type,
                                 ncclComm_t comm, cudaStream_t stream,
                                 const ncclCollConfig_t* config) {
  return call(__func__, {Kind::all_gather, in, out, count, type, comm, stream}, config);
}

ncclResult_t ncclAlltoAllConfig(const void* in, void* out, size_t count, ncclDataType_t type,
                                ncclComm_t comm, cudaStream_t stream,
                                const ncclCollConfig_t* config) {
  return call(__func__, {Kind::all_to_all, in, out, count, type, comm, stream}, config);
}

ncclResult_t ncclGatherConfig(const void* in, void* out, size_t count, ncclDataType_t type,
                              int root, ncclComm_t comm, cudaStream_t stream,
                              const ncclCollConfig_t* config) {
  return call(__func__, {Kind::gather, in, out, count, type, comm, stream, root}, config);
}

ncclResult_t ncclScatterConfig(const void* in, void* out, size_t count, ncclDataType_t type,
                               int root, ncclComm_t comm, cudaStream_t stream,
                               const ncclCollConfig_t* config) {
  return call(__func__, {Kind::scatter, in, out, count, type, comm, stream, root}, config);
}

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t* op, void* scalar, ncclDataType_t type,
                                      ncclScalarResidence_t residence, ncclComm_t comm) {
  return compat::guarded(__func__, [&] {
    const std::shared_ptr<compat::Comm> owner = compat::Comm::find(comm);
    const std::size_t bytes = compat::size_of(type);
    compat::require(op != nullptr && scalar != nullptr, "the op or the scalar is null");
    compat::Multiplier multiplier{type};
    if (residence == ncclScalarDevice) {
      multiplier.on_device = scalar;
    } else {
      compat::require(residence == ncclScalarHostImmediate, "{} is no scalar residence",
                      static_cast<int>(residence));
      std::memcpy(multiplier.bits.data(), scalar, bytes);
    }
    int number = ncclNumOps;
    while (!owner->multipliers.emplace(number, multiplier).second) ++number;
    *op = static_cast<ncclRedOp_t>(number);
  });
}

ncclResult_t ncclRedOpDestroy(ncclRedOp_t op, ncclComm_t comm) {
  return compat::guarded(__func__, [&] {
    const std::shared_ptr<compat::Comm> owner = compat::Comm::find(comm);
    owner->multipliers.erase(compat::entry_of(*owner, op));
  });
}
