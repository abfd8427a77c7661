// Communicators that are made from another: split, shrunk or grown.
#include <algorithm>
#include <bit>
#include <ccl/impl/unique_id.hpp>
#include <cstddef>
#include <numeric>
#include <span>
#include <utility>
#include <vector>

#include "group.hpp"
#include "lifecycle.hpp"

namespace compat {
namespace {

/// As in NCCL, a config replaces all of the parent's, and a null one inherits it.
std::shared_ptr<Comm> child_of(const Comm& parent, const ncclConfig_t* config) {
  return std::make_shared<Comm>(parent.device, config ? options_of(config) : parent.options);
}

/// Sets what the next `split` or `shrink` is made with.
Communicator& with_child_config(const ccl::Config& config, Communicator& parent) {
  core_of(parent).child_config = config;
  return parent;
}

ncclResult_t split(const std::shared_ptr<Comm>& parent, int color, int key, ncclComm_t& place,
                   const ncclConfig_t* config) {
  require(color >= NCCL_SPLIT_NOCOLOR, "the color {} is negative", color);
  const std::shared_ptr<Comm> child = child_of(*parent, config);
  const auto make = [=, old = parent->joined()] {
    return with_child_config(child->options.config, *old).split(color, key, no_location);
  };
  if (color == NCCL_SPLIT_NOCOLOR) return submit(Task{parent, make, !parent->options.blocking});
  return submit(making(place, child, parent, make));
}

/// The new ID's root is in this process, since the host that NCCL_COMM_ID names may have no part in
/// it.
ccl::UniqueId new_id(Communicator& parent) {
  return ccl::detail::id_or_raise(
      ccl::detail::start_random_root(core_of(parent).membership.config));
}

/// The excluded ranks make no call, so the first of the others sends each of them a new ID.
Communicator regroup(Communicator& parent, const std::vector<int>& members,
                     const ccl::Config& config) {
  const auto rank = static_cast<int>(std::ranges::find(members, parent.rank()) - members.begin());
  ccl::UniqueId id;
  const auto bytes = std::as_writable_bytes(std::span{&id, 1});
  if (rank == 0) {
    id = new_id(parent);
    for (const int member : std::span{members}.subspan(1))
      parent.send(bytes, member, {}, no_location);
  } else {
    parent.recv(bytes, members.front(), {}, no_location);
  }
  return {id, rank, static_cast<int>(members.size()), config};
}

Communicator recover(Communicator& parent, const std::vector<int>& excluded, std::size_t expected) {
  parent.abort();
  Communicator child = parent.shrink(excluded);
  if (std::cmp_equal(child.size(), expected)) return child;
  throw Failure{ncclRemoteError,
                fmt::format("only {} of the {} ranks that were not excluded took part",
                            child.size(), expected)};
}

ncclResult_t shrink(const std::shared_ptr<Comm>& parent, const std::vector<int>& excluded,
                    ncclComm_t& place, const ncclConfig_t* config, bool aborts) {
  const Joined old = parent->joined();
  std::vector<int> members(static_cast<std::size_t>(old->size()));
  std::iota(members.begin(), members.end(), 0);
  for (const int rank : excluded) {
    require(rank >= 0 && rank < old->size() && rank != old->rank(),
            "rank {} of {} cannot exclude rank {}", old->rank(), old->size(), rank);
    std::erase(members, rank);
  }
  const std::shared_ptr<Comm> child = child_of(*parent, config);
  return submit(making(place, child, parent, [=] {
    // Revoking may have failed the parent, and news of that may still be on its way here.
    if (!aborts && !parent->is_revoked()) return regroup(*old, members, child->options.config);
    // PyTorch asks for the parent's state afterwards, and NCCL reports no error there.
    parent->revoke();
    return recover(with_child_config(child->options.config, *old), excluded, members.size());
  }));
}

/// Gives every rank the first ID that any rank has.
ccl::UniqueId share_id(Communicator& parent, const ccl::UniqueId& own) {
  std::vector<ccl::UniqueId> ids(static_cast<std::size_t>(parent.size()));
  parent.all_gather(std::as_bytes(std::span{&own, 1}), std::as_writable_bytes(std::span{ids}), {},
                    no_location);
  const auto given = std::ranges::find_if_not(ids, &ccl::UniqueId::empty);
  require(given != ids.end(), "no rank of the communicator passed an ID");
  return *given;
}

ncclResult_t grow(const std::shared_ptr<Comm>& parent, int size, const ncclUniqueId* id,
                  ncclComm_t& place, const ncclConfig_t* config) {
  const Joined old = parent->joined();
  require(size > old->size(), "{} ranks cannot grow to {}", old->size(), size);
  const std::shared_ptr<Comm> child = child_of(*parent, config);
  const ccl::UniqueId own = id ? std::bit_cast<ccl::UniqueId>(*id) : ccl::UniqueId{};
  return submit(making(place, child, parent, [=] {
    return Communicator{share_id(*old, own), old->rank(), size, child->options.config};
  }));
}

}  // namespace
}  // namespace compat

using compat::Comm;
using compat::grouped;
using compat::guarded;
using compat::require;
using compat::required;

ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t* child,
                           ncclConfig_t* config) {
  return grouped(__func__, [&] {
    required(child, "child") = nullptr;
    return compat::split(Comm::find(comm), color, key, *child, config);
  });
}

ncclResult_t ncclCommShrink(ncclComm_t comm, int* excluded, int excluded_count, ncclComm_t* child,
                            ncclConfig_t* config, int flags) {
  return grouped(__func__, [&] {
    required(child, "child") = nullptr;
    const std::shared_ptr<Comm> parent = Comm::find(comm);
    require(excluded != nullptr && excluded_count > 0, "no rank is excluded");
    return compat::shrink(parent, {excluded, excluded + excluded_count}, *child, config,
                          (flags & NCCL_SHRINK_ABORT) != 0);
  });
}

ncclResult_t ncclCommGetUniqueId(ncclComm_t comm, ncclUniqueId* id) {
  return guarded(__func__, [&] {
    required(id, "id") = {};
    *id = std::bit_cast<ncclUniqueId>(Comm::find(comm)->ask(compat::new_id));
  });
}

ncclResult_t ncclCommGrow(ncclComm_t comm, int size, const ncclUniqueId* id, int rank,
                          ncclComm_t* child, ncclConfig_t* config) {
  return grouped(__func__, [&] {
    required(child, "child") = nullptr;
    if (comm == nullptr) return compat::join(child, size, required(id, "id"), rank, config);
    require(rank == -1, "a rank of the communicator passed {} as its rank, not -1", rank);
    return compat::grow(Comm::find(comm), size, id, *child, config);
  });
}
