#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "comm.hpp"

namespace compat {
namespace {

ncclTeam_t world_of(ncclComm_t comm) {
  return Comm::find(comm)->ask(
      [](const Communicator& joined) { return ncclTeam_t{joined.size(), joined.rank(), 1}; });
}

ncclTeam_t lsa_team_of(ncclComm_t comm) {
  Comm::find(comm);
  return {1, 0, 1};
}

int translate(ncclTeam_t from, int rank, ncclTeam_t to) {
  return to.rank + (rank - from.rank) * from.stride;
}

std::uint64_t hash_of(Communicator& joined) {
  return core_of(joined).membership.control.attribution().id();
}

/// Runs a query for a function that returns no result code.
template <class Value, class Query>
Value answer_or(Value otherwise, const char* function, const Query& query) {
  guarded(function, [&] { otherwise = query(); });
  return otherwise;
}

}  // namespace
}  // namespace compat

using compat::answer_or;
using compat::Comm;
using compat::guarded;
using compat::required;
using compat::world_of;

ncclResult_t ncclGetVersion(int* version) {
  return guarded(__func__, [&] { required(version, "version") = NCCL_VERSION_CODE; });
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  return guarded(__func__, [&] {
    const std::shared_ptr<Comm> found = Comm::find(comm);
    required(state, "state") = guarded("the communicator has failed", [&] {
      return found->is_ready() ? ncclSuccess : ncclInProgress;
    });
  });
}

ncclResult_t ncclCommCount(ncclComm_t comm, int* size) {
  return guarded(__func__, [&] { required(size, "size") = world_of(comm).nRanks; });
}

ncclResult_t ncclCommCuDevice(ncclComm_t comm, int* device) {
  return guarded(__func__, [&] { required(device, "device") = Comm::find(comm)->device; });
}

ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) {
  return guarded(__func__, [&] { required(rank, "rank") = world_of(comm).rank; });
}

ncclResult_t ncclCommQueryProperties(ncclComm_t comm, ncclCommProperties_t* properties) {
  return guarded(__func__, [&] {
    const ncclCommProperties_t given =
        compat::read_sized(required(properties, "properties"), NCCL_COMM_PROPERTIES_INITIALIZER,
                           "NCCL_COMM_PROPERTIES_INITIALIZER");
    // This also denies any support that a newer NCCL has a field for.
    constexpr std::size_t head = offsetof(ncclCommProperties_t, rank);
    std::memset(reinterpret_cast<std::byte*>(properties) + head, 0, given.size - head);

    const std::shared_ptr<Comm> found = Comm::find(comm);
    const ncclTeam_t world = world_of(comm);
    ncclCommProperties_t answer = NCCL_COMM_PROPERTIES_INITIALIZER;
    answer.size = given.size;
    answer.version = given.version;
    answer.rank = world.rank;
    answer.nRanks = answer.nLsaTeams = world.nRanks;
    answer.cudaDev = found->device;
    answer.nvmlDev = -1;
    answer.commHash = found->ask(compat::hash_of);
    std::memcpy(properties, &answer, std::min(given.size, sizeof answer));
  });
}

ncclTeam_t ncclTeamWorld(ncclComm_t comm) {
  return answer_or(ncclTeam_t{}, __func__, [&] { return world_of(comm); });
}

ncclTeam_t ncclTeamRail(ncclComm_t comm) {
  return answer_or(ncclTeam_t{}, __func__, [&] { return world_of(comm); });
}

ncclTeam_t ncclTeamLsa(ncclComm_t comm) {
  return answer_or(ncclTeam_t{}, __func__, [&] { return compat::lsa_team_of(comm); });
}

int ncclTeamRankToWorld(ncclComm_t comm, ncclTeam_t team, int rank) {
  return answer_or(-1, __func__, [&] { return compat::translate(team, rank, world_of(comm)); });
}

int ncclTeamRankToLsa(ncclComm_t comm, ncclTeam_t team, int rank) {
  return answer_or(-1, __func__,
                   [&] { return compat::translate(team, rank, compat::lsa_team_of(comm)); });
}
