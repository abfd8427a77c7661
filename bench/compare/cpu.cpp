// Times ccl and Open MPI in turn, in the same processes and on the same buffers.

#include <mpi.h>

#include <array>
#include <ccl/ccl.hpp>
#include <chrono>
#include <list>
#include <span>
#include <string>
#include <vector>

#include "../common/host_data.hpp"
#include "rounds.hpp"

namespace bench {
namespace {

/// MPI's default error handler ends the job, so its results need no checks here.
class MpiSession {
 public:
  MpiSession() {
    MPI_Init(nullptr, nullptr);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
  }
  MpiSession(const MpiSession&) = delete;
  MpiSession& operator=(const MpiSession&) = delete;
  ~MpiSession() { MPI_Finalize(); }

  int rank = 0;
  int size = 0;
};

std::string mpi_version() {
  std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> text{};
  int length = 0;
  MPI_Get_library_version(text.data(), &length);
  const std::string whole = text.data();
  return whole.substr(0, whole.find_first_of(",\n"));
}

struct Buffers {
  std::vector<float> in;
  std::vector<float> out;
};

template <class AllReduce>
Turn make_turn(std::string_view library, const MpiSession& mpi, Buffers& buffers,
               AllReduce all_reduce) {
  const auto round = [library, &mpi, &buffers, all_reduce](std::uint32_t seed) {
    const std::size_t bytes = std::span{buffers.in}.size_bytes();
    const int calls = calls_per_round(bytes, 32 << 20, 3, 4000);
    const Pattern pattern{.ranks = mpi.size, .seed = seed};
    HostData::fill(std::span{buffers.in}, {pattern, mpi.rank});
    HostData::poison(std::as_writable_bytes(std::span{buffers.out}));

    // A lead-in of the library's own small calls wakes its ranks and starts them together.
    Buffers small{std::vector<float>(2), std::vector<float>(2)};
    MPI_Barrier(MPI_COMM_WORLD);
    for (int call = 0; call < 32; ++call) all_reduce(small);

    const auto start = std::chrono::steady_clock::now();
    for (int call = 0; call < calls; ++call) all_reduce(buffers);
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;

    double slowest = elapsed.count();
    MPI_Allreduce(MPI_IN_PLACE, &slowest, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    require_correct(HostData::count_wrong(std::span{buffers.out}, Pattern::Reduced{pattern}),
                    library, mpi.rank, bytes);
    return slowest / calls;
  };
  return {library, round};
}

void compare(const Plan& plan, const MpiSession& mpi, Watchdog& watchdog) {
  const auto join = [&](const ccl::Config& config) {
    ccl::UniqueId id;
    if (mpi.rank == 0) id = ccl::UniqueId::generate();
    MPI_Bcast(&id, sizeof id, MPI_BYTE, 0, MPI_COMM_WORLD);
    return ccl::Communicator<>{id, mpi.rank, mpi.size, config};
  };
  std::list<std::pair<std::string_view, ccl::Communicator<>>> comms;
  if (plan.with_ccl) comms.emplace_back("ccl", join({}));
  for (const auto& [name, algorithm] : forced_algorithms) {
    if (plan.with_algorithms) comms.emplace_back(name, join({.algo = algorithm}));
  }

  const auto with_mpi = [](Buffers& buffers) {
    MPI_Allreduce(buffers.in.data(), buffers.out.data(), static_cast<int>(buffers.in.size()),
                  MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
  };
  for (const std::size_t bytes : plan.sizes) {
    const std::size_t count = bytes / sizeof(float);
    Buffers buffers{std::vector<float>(count), std::vector<float>(count)};
    std::vector<Turn> turns;
    for (auto& named : comms) {
      turns.push_back(make_turn(named.first, mpi, buffers, [&named](Buffers& own) {
        named.second.all_reduce(own.in, own.out, ccl::sum);
      }));
    }
    if (plan.with_peer) turns.push_back(make_turn("Open MPI", mpi, buffers, with_mpi));
    take_turns(plan, {"blocking", bytes}, turns, watchdog, mpi.rank == 0);
  }
  watchdog.enter("shutting down");
}

int run(Arguments arguments) {
  const Plan plan = parse_plan(arguments, {});
  Watchdog watchdog{plan.timeout};
  const MpiSession mpi;
  if (mpi.rank == 0 && plan.with_peer) print_fact("peer", mpi_version());
  try {
    compare(plan, mpi, watchdog);
  } catch (const std::exception& error) {
    fail_now(error.what());
  }
  return 0;
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) { return bench::run_main(argc, argv, bench::run); }
