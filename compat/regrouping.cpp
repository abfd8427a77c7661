// Communicators that are made from another: split, shrunk or grown.
#include <algorithm>
#include <bit>
#include <ccl/detail/comm/init.hpp>
#include <ccl/impl/unique_id.hpp>
#include <chrono>
#include <cstddef>
#include <future>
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

template <class T>
std::vector<T> all_gather(Communicator& parent, const T& own) {
  std::vector<T> all(static_cast<std::size_t>(parent.size()));
  parent.all_gather(std::as_bytes(std::span{&own, 1}), std::as_writable_bytes(std::span{all}), {},
                    no_location);
  return all;
}

/// As in NCCL, even the rank that has made the ID need not pass it.
struct OwnIds {
  ccl::UniqueId passed;
  ccl::UniqueId made;
};

/// Gives every rank the ID that some rank has. One that was only made may be from an earlier plan.
ccl::UniqueId share_id(Communicator& parent, const OwnIds& own) {
  std::vector<ccl::UniqueId> ids;
  const std::vector<OwnIds> all = all_gather(parent, own);
  const bool any_passed =
      std::ranges::any_of(all, [](const OwnIds& one) { return static_cast<bool>(one.passed); });
  for (const OwnIds& one : all) {
    if (const ccl::UniqueId& id = any_passed ? one.passed : one.made) ids.push_back(id);
  }
  require(!ids.empty(), "no rank of the communicator has an ID from ncclCommGetUniqueId");
  require(std::ranges::count(ids, ids.front()) == std::ssize(ids),
          "the ranks of the communicator have different IDs from ncclCommGetUniqueId");
  return ids.front();
}

/// A newcomer may never come. So this gives up if the parent fails, or if the child is aborted.
ccl::Result<ccl::detail::CoreSlot> join_as_member(ccl::detail::Core& parent, Comm& child,
                                                  const ccl::UniqueId& id, int size) {
  namespace detail = ccl::detail;
  const ccl::Result<detail::RootContact> root = detail::contact_of(id);
  if (!root) return root.error();
  const auto cancellation = [&]() -> ccl::MaybeError {
    if (!child.has_ended()) return parent.control().health().recorded();
    return detail::rank_error(ccl::Errc::aborted, parent.rank(), "rank {} aborted", parent.rank());
  };
  const ccl::SocketBootstrap bootstrap{id, parent.rank(), size};
  auto joining = std::async(std::launch::async, [&] {
    select_device(child.device);
    return detail::Init::run(detail::AnyBootstrap::of(bootstrap),
                             {root->token, root->address, cancellation}, child.options.config,
                             parent.factory);
  });
  while (joining.wait_for(std::chrono::milliseconds{50}) != std::future_status::ready) {
    // This ends the wait at the root, for all ranks. The later waits poll `cancellation`.
    if (const ccl::MaybeError cause = cancellation())
      bootstrap.withdraw(*cause, child.options.config);
  }
  return joining.get();
}

/// The members vote on the parent, so that a newcomer's death gives all of them the same result.
Communicator enlarge(Communicator& parent, Comm& child, const OwnIds& own, int size) {
  ccl::UniqueId id;
  try {
    id = share_id(parent, own);
  } catch (const ccl::Error& error) {
    // The newcomers would wait for ever.
    if (const ccl::UniqueId& known = own.passed ? own.passed : own.made)
      ccl::SocketBootstrap{known, parent.rank(), size}.withdraw(error, child.options.config);
    throw;
  }
  auto core = join_as_member(core_of(parent), child, id, size);
  const ccl::MaybeError failure = core ? (*core)->failure() : core.error();
  const std::vector<int> has_failed = all_gather(parent, failure ? 1 : 0);
  if (failure) throw ccl::Error{*failure};
  Communicator grown;
  ccl::detail::CommunicatorAccess::any(grown) = ccl::detail::adopt(std::move(core), no_location);
  if (const int rank = ccl::detail::index_of(has_failed, 1); rank >= 0) {
    grown.check(no_location);
    throw Failure{ncclRemoteError, fmt::format("the grow has failed on rank {}", rank)};
  }
  return grown;
}

ncclResult_t grow(const std::shared_ptr<Comm>& parent, int size, const ncclUniqueId* id,
                  ncclComm_t& place, const ncclConfig_t* config) {
  const Joined old = parent->joined();
  require(size > old->size(), "{} ranks cannot grow to {}", old->size(), size);
  const std::shared_ptr<Comm> child = child_of(*parent, config);
  const OwnIds own{id != nullptr ? std::bit_cast<ccl::UniqueId>(*id) : ccl::UniqueId{},
                   std::exchange(parent->id_for_growing, {})};
  Task task = making(place, child, parent, [=] { return enlarge(*old, *child, own, size); });
  task.in_background = !child->options.blocking;
  return submit(std::move(task));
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
    const std::shared_ptr<Comm> found = Comm::find(comm);
    found->id_for_growing = found->ask(compat::new_id);
    *id = std::bit_cast<ncclUniqueId>(found->id_for_growing);
  });
}

ncclResult_t ncclCommGrow(ncclComm_t comm, int size, const ncclUniqueId* id, int rank,
                          ncclComm_t* child, ncclConfig_t* config) {
  return grouped(__func__, [&] {
    required(child, "child") = nullptr;
    if (comm == nullptr) {
      const ncclResult_t result = compat::join(child, size, required(id, "id"), rank, config);
      return result == ncclInProgress ? ncclSuccess : result;
    }
    require(rank == -1, "a rank of the communicator passed {} as its rank, not -1", rank);
    return compat::grow(Comm::find(comm), size, id, *child, config);
  });
}
