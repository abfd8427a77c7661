#include "lifecycle.hpp"

#include <bit>
#include <cstddef>
#include <numeric>
#include <utility>
#include <vector>

#include "group.hpp"

ncclResult_t compat::join(ncclComm_t* place, int size, const ncclUniqueId& given_id, int rank,
                          const ncclConfig_t* config) {
  required(place, "comm") = nullptr;
  require(rank >= 0 && rank < size, "there is no rank {} among {}", rank, size);
  const Options options = options_of(config);
  const auto comm = std::make_shared<Comm>(current_device(), options);
  return submit(making(*place, comm, comm, [=, id = std::bit_cast<ccl::UniqueId>(given_id)] {
    Communicator joined{id, rank, size, options.config, no_location};
    load_kernels();
    return joined;
  }));
}

using compat::Comm;
using compat::grouped;
using compat::guarded;
using compat::require;
using compat::required;

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  return guarded(__func__, [&] {
    ncclUniqueId& place = required(id, "id");
    place =
        std::bit_cast<ncclUniqueId>(ccl::UniqueId::generate(compat::options_of(nullptr).config));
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
    const compat::Options options = compat::options_of(nullptr);
    auto ranks = compat::Communicator::create_all(numbers, options.config, compat::no_location);
    for (const int device : numbers) {
      const compat::OnDevice on_device{device};
      compat::load_kernels();
    }
    for (std::size_t rank = 0; rank < ranks.size(); ++rank) {
      const auto comm = std::make_shared<Comm>(numbers[rank], options);
      comm->finish_join(std::move(ranks[rank]));
      comms[rank] = Comm::publish(comm);
    }
  });
}

ncclResult_t ncclCommRevoke(ncclComm_t comm, int flags) {
  return guarded(__func__, [&] {
    if (comm == nullptr) return;
    const std::shared_ptr<Comm> found = Comm::find(comm);
    require(flags == NCCL_REVOKE_DEFAULT, "the flags are {}, not NCCL_REVOKE_DEFAULT", flags);
    require(!found->is_revoked(), "the communicator was revoked before");
    found->revoke();
  });
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  return grouped(__func__, [&] {
    if (comm == nullptr) return ncclSuccess;
    const std::shared_ptr<Comm> found = Comm::find(comm);
    const auto wait = [joined = found->joined()] {
      ccl::detail::DeviceExecutor& device = *compat::core_of(*joined).device;
      device.synchronize();
      // A failed operation holds its stream, so an idle rank has succeeded even if others have
      // failed.
      if (!device.is_idle()) joined->check();
    };
    return compat::submit(compat::Task{found, wait});
  });
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  return guarded(__func__, [&] {
    if (comm != nullptr) Comm::retire(comm)->destroy();
  });
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  return guarded(__func__, [&] {
    if (comm != nullptr) Comm::retire(comm)->abort();
  });
}
