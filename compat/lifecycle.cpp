#include <algorithm>
#include <bit>
#include <cstddef>
#include <numeric>
#include <thread>
#include <utility>
#include <vector>

#include "group.hpp"

namespace compat {
namespace {

struct Options {
  bool blocking = true;
  /// Frameworks launch their next kernel without asking for errors first.
  ccl::Config config{.hold_on_failure = true};
};

Options options_of(const ncclConfig_t* given) {
  Options options;
  if (given == nullptr) return options;
  constexpr ncclConfig_t unset = NCCL_CONFIG_INITIALIZER;
  require(given->magic == unset.magic, "the config was not set to NCCL_CONFIG_INITIALIZER");
  if (given->blocking != unset.blocking) {
    require(given->blocking == 0 || given->blocking == 1, "blocking is {}, not 0 or 1",
            given->blocking);
    options.blocking = given->blocking == 1;
  }
  // A program that was built against an older header has a shorter one.
  if (given->size > offsetof(ncclConfig_t, maxCTAs) && given->maxCTAs != unset.maxCTAs)
    options.config.max_ctas = given->maxCTAs;
  return options;
}

int current_device() {
  int device = 0;
  check_cuda(cudaGetDevice(&device), "find the current device");
  return device;
}

void load_kernels() {
  for (const Reductions& reductions : reductions_by_type) {
    if (reductions.load_kernels != nullptr) reductions.load_kernels();
  }
}

/// Gives out a handle now, and takes it back if it is not kept: joining may fail, or be dropped
/// with its group.
class Promise {
 public:
  Promise(ncclComm_t& place, std::shared_ptr<Comm> comm)
      : place_{&place}, handle_{Comm::publish(std::move(comm))} {
    place = handle_;
  }
  Promise(const Promise&) = delete;
  Promise& operator=(const Promise&) = delete;
  ~Promise() {
    if (place_ == nullptr) return;
    *place_ = nullptr;
    guarded("ncclGroupEnd", [this] { Comm::retire(handle_); });
  }

  void keep() { place_ = nullptr; }

 private:
  ncclComm_t* place_;
  ncclComm_t handle_;
};

/// `make` runs among the tasks of `parent`.
template <class Make>
Task making(ncclComm_t& place, const std::shared_ptr<Comm>& comm, std::shared_ptr<Comm> parent,
            Make make) {
  return {std::move(parent), [comm, make, promise = std::make_shared<Promise>(place, comm)] {
            comm->settle(make());
            promise->keep();
          }};
}

ncclResult_t join(ncclComm_t* place, int size, const ncclUniqueId& given_id, int rank,
                  const ncclConfig_t* config) {
  required(place, "comm") = nullptr;
  require(rank >= 0 && rank < size, "there is no rank {} among {}", rank, size);
  const Options options = options_of(config);
  const auto comm = std::make_shared<Comm>(current_device());
  const auto make = [=, device = comm->device, id = std::bit_cast<ccl::UniqueId>(given_id)] {
    check_cuda(cudaSetDevice(device), "select the device");
    Communicator joined{id, rank, size, options.config};
    load_kernels();
    return joined;
  };
  if (options.blocking) return submit(making(*place, comm, comm, make));
  const auto promise = std::make_shared<Promise>(*place, comm);
  const auto settle = [comm, make] {
    try {
      comm->settle(make());
    } catch (...) {
      comm->settle(std::current_exception());
    }
  };
  return submit(Task{comm,
                     [promise, settle] {
                       promise->keep();
                       // Nothing can wait for it: ncclCommAbort must return while a rank is still
                       // missing.
                       std::thread{settle}.detach();
                     },
                     true});
}

/// The excluded ranks make no call, so the first of the others sends each of them a new ID.
Communicator regroup(Communicator& parent, const std::vector<int>& members,
                     const ccl::Config& config) {
  const auto rank = static_cast<int>(std::ranges::find(members, parent.rank()) - members.begin());
  ccl::UniqueId id;
  const auto bytes = std::as_writable_bytes(std::span{&id, 1});
  if (rank == 0) {
    id = ccl::UniqueId::generate(config);
    for (const int member : std::span{members}.subspan(1)) parent.send(bytes, member, {}, nowhere);
  } else {
    parent.recv(bytes, members.front(), {}, nowhere);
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
                    ncclComm_t& place, const Options& options, bool aborts) {
  const Communicator& old = parent->joined();
  std::vector<int> members(static_cast<std::size_t>(old.size()));
  std::iota(members.begin(), members.end(), 0);
  for (const int rank : excluded) {
    require(rank >= 0 && rank < old.size() && rank != old.rank(),
            "rank {} of {} cannot exclude rank {}", old.rank(), old.size(), rank);
    std::erase(members, rank);
  }
  const auto child = std::make_shared<Comm>(parent->device);
  return submit(making(place, child, parent, [=] {
    return aborts ? recover(parent->joined(), excluded, members.size())
                  : regroup(parent->joined(), members, options.config);
  }));
}

}  // namespace
}  // namespace compat

using compat::Comm;
using compat::grouped;
using compat::guarded;
using compat::require;
using compat::required;

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  return guarded(__func__, [&] {
    ncclUniqueId& place = required(id, "id");
    place = std::bit_cast<ncclUniqueId>(ccl::UniqueId::generate());
  });
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId id, int rank) {
  return grouped(__func__, [&] { return compat::join(comm, size, id, rank, nullptr); });
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  return grouped(__func__, [&] { return compat::join(comm, size, id, rank, config); });
}

// Every rank has all the IDs, and one root serves them all.
ncclResult_t ncclCommInitRankScalable(ncclComm_t* comm, int size, int rank, int id_count,
                                      ncclUniqueId* ids, ncclConfig_t* config) {
  return grouped(__func__, [&] {
    require(id_count > 0, "there are {} IDs", id_count);
    return compat::join(comm, size, required(ids, "ids"), rank, config);
  });
}

ncclResult_t ncclCommInitAll(ncclComm_t* comms, int size, const int* devices) {
  return grouped(__func__, [&] {
    require(comms != nullptr, "comms is null");
    require(size > 0, "there are {} devices", size);
    std::vector<int> numbers(static_cast<std::size_t>(size));
    std::iota(numbers.begin(), numbers.end(), 0);
    if (devices != nullptr) numbers.assign(devices, devices + size);
    auto ranks = compat::Communicator::create_all(numbers, compat::Options{}.config);
    for (const int device : numbers) {
      const compat::OnDevice on_device{device};
      compat::load_kernels();
    }
    for (std::size_t rank = 0; rank < ranks.size(); ++rank) {
      const auto comm = std::make_shared<Comm>(numbers[rank]);
      comm->settle(std::move(ranks[rank]));
      comms[rank] = Comm::publish(comm);
    }
  });
}

ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t* child,
                           ncclConfig_t* config) {
  return grouped(__func__, [&] {
    required(child, "child") = nullptr;
    const std::shared_ptr<Comm> parent = Comm::find(comm);
    require(color >= NCCL_SPLIT_NOCOLOR, "the color {} is negative", color);
    // The child has its parent's settings, but a bad config is still an error.
    compat::options_of(config);
    const auto split = [=] { return parent->joined().split(color, key, compat::nowhere); };
    if (color == NCCL_SPLIT_NOCOLOR) return compat::submit(compat::Task{parent, split});
    return compat::submit(
        compat::making(*child, std::make_shared<Comm>(parent->device), parent, split));
  });
}

ncclResult_t ncclCommShrink(ncclComm_t comm, int* excluded, int excluded_count, ncclComm_t* child,
                            ncclConfig_t* config, int flags) {
  return grouped(__func__, [&] {
    required(child, "child") = nullptr;
    const std::shared_ptr<Comm> parent = Comm::find(comm);
    require(excluded != nullptr && excluded_count > 0, "no rank is excluded");
    return compat::shrink(parent, {excluded, excluded + excluded_count}, *child,
                          compat::options_of(config), (flags & NCCL_SHRINK_ABORT) != 0);
  });
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  return grouped(__func__, [&] {
    if (comm == nullptr) return ncclSuccess;
    const std::shared_ptr<Comm> found = Comm::find(comm);
    return compat::submit(compat::Task{found, [found] { found->joined().synchronize(); }});
  });
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  return guarded(__func__, [&] {
    if (comm != nullptr) Comm::retire(comm);
  });
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  return guarded(__func__, [&] {
    if (comm != nullptr) Comm::retire(comm)->abort();
  });
}
