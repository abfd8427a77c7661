#include <ccl/detail/bootstrap/launcher.hpp>

#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <ccl/detail/os/descriptor.hpp>
#include <ccl/local_rank.hpp>
#include <sstream>
#include <string>

#include "support/catch.hpp"
#include "support/environment.hpp"

namespace {

using namespace ccl;
using namespace ccl::detail;
using testing::ScopedVariable;

// Rank 1 of 4, all on one host.
constexpr const char* torchrun =
    " RANK=1 WORLD_SIZE=4 LOCAL_RANK=1 LOCAL_WORLD_SIZE=4 MASTER_ADDR=node1 MASTER_PORT=29500"
    " TORCHELASTIC_RUN_ID=none TORCHELASTIC_RESTART_COUNT=0";
constexpr const char* open_mpi =
    " OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=1"
    " OMPI_COMM_WORLD_LOCAL_SIZE=4 PMIX_NAMESPACE=prterun-node1-4711@1";
constexpr const char* mpich = " PMI_RANK=1 PMI_SIZE=4 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=4";
constexpr const char* sbatch =
    " SLURM_JOB_ID=77 SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NODEID=0 SLURM_NTASKS=64";
constexpr const char* srun =
    " SLURM_JOB_ID=77 SLURM_STEP_ID=0 SLURM_PROCID=1 SLURM_LOCALID=1 SLURM_NODEID=0 SLURM_NTASKS=64"
    " SLURM_STEP_NUM_TASKS=4 SLURM_STEP_NUM_NODES=1 SLURM_STEP_NODELIST=node1";

/// From `NAME=value` words, of which the last wins. `NAME=` unsets.
Variables environment(const std::string& words) {
  Variables out;
  std::istringstream stream{words};
  for (std::string word; stream >> word;) {
    const std::string name = word.substr(0, word.find('='));
    std::erase_if(out.entries, [&](const Variable& entry) { return entry.name == name; });
    out.entries.push_back({name, word.substr(name.size() + 1)});
  }
  return out;
}

Launch launch(const std::string& words, const Config& config = {}) {
  const Result<Launch> result = detect_launch(config, config, environment(words));
  if (!result) FAIL(result.error().what());
  return *result;
}

/// "rank/size local_rank comm_id".
std::string place(const std::string& words, const Config& config = {}) {
  const Launch found = launch(words, config);
  return text("{}/{} {}{}{}", found.rank, found.size, found.local_rank,
              found.comm_id.empty() ? "" : " ", found.comm_id);
}

void check_refusal(const std::string& words, const std::string& named, const Config& config = {}) {
  CAPTURE(words, named);
  const Result<Launch> result = detect_launch(config, config, environment(words));
  REQUIRE_FALSE(static_cast<bool>(result));
  const std::string message = result.error().what();
  CAPTURE(message);
  CHECK(result.error().code() == Errc::invalid_argument);
  CHECK(message.find(named) != std::string::npos);
}

TEST_CASE("without a launcher a process is one rank", "[launcher]") {
  CHECK(place("") == "0/1 0");
  CHECK(launch("").job.ends_with(text(":{}", ::getpid())));
}

TEST_CASE("of launchers that came together and agree, the first counts", "[launcher]") {
  const Config root{.comm_id = "root:1"};
  const std::string all = text("{}{}{}{}", torchrun, open_mpi, mpich, srun);
  CHECK(launch(all, {.rank = 0, .size = 2}).size == 2);
  CHECK(launch(all, root).launcher == "torchrun");
  CHECK(launch(text("{}{}{}", open_mpi, mpich, srun), root).launcher == "Open MPI");
  CHECK(launch(text("{}{}", mpich, srun), root).launcher == "MPICH");
  CHECK(launch(srun, root).launcher == "srun");
}

TEST_CASE("rank and size can be given as settings", "[launcher]") {
  CHECK(place("", {.rank = 2, .size = 3}) == "2/3 2");
  CHECK(place("", {.comm_id = "root:1", .rank = 2, .size = 3, .local_rank = 0}) == "2/3 0 root:1");
  CHECK(launch("", {.rank = 2, .size = 3}).job == launch("", {.rank = 0, .size = 3}).job);
  CHECK(launch("", {.rank = 2, .size = 3}).job != launch("", {.rank = 2, .size = 4}).job);
  check_refusal("", "CCL_SIZE is not", {.rank = 0});
  check_refusal(torchrun, "CCL_RANK is not", {.size = 2});
  check_refusal("", "CCL_RANK is 2", {.rank = 2, .size = 2});
}

TEST_CASE("comm_id and local_rank override every launcher", "[launcher]") {
  for (const std::string& words :
       {text("{} LOCAL_WORLD_SIZE=2", torchrun), text("{} OMPI_COMM_WORLD_LOCAL_SIZE=2", open_mpi),
        text("{} MPI_LOCALNRANKS=2", mpich), text("{} SLURM_STEP_NUM_NODES=2", srun)}) {
    CHECK(place(words, {.comm_id = "root:1", .local_rank = 7}) == "1/4 7 root:1");
  }
}

TEST_CASE("torchrun on one host needs no address", "[launcher]") {
  CHECK(place(torchrun) == "1/4 1");
  const std::string job = launch(torchrun).job;
  CHECK(launch(text("{} RANK=2 LOCAL_RANK=2", torchrun)).job == job);
  for (const char* other :
       {" MASTER_PORT=29501", " TORCHELASTIC_RUN_ID=b", " TORCHELASTIC_RESTART_COUNT=1"}) {
    CHECK(launch(text("{}{}", torchrun, other)).job != job);
  }
}

TEST_CASE("torchrun across hosts meets beside its store", "[launcher]") {
  const std::string two_hosts = text("{} LOCAL_WORLD_SIZE=2 RANK=3", torchrun);
  CHECK(place(two_hosts) == "3/4 1 node1:22500");
  CHECK(place(two_hosts + " MASTER_ADDR=fd00::1") == "3/4 1 [fd00::1]:22500");
  CHECK(launch(two_hosts + " MASTER_ADDR=10.0.0.1 TORCHELASTIC_RESTART_COUNT=2").job ==
        launch(two_hosts).job);
  check_refusal(two_hosts + " MASTER_ADDR=", "MASTER_ADDR");
  check_refusal(two_hosts + " MASTER_PORT=", "MASTER_PORT");

  int unfit = 0;
  for (int port = 1; port <= 65535; ++port) {
    const auto derived = derived_port(port);
    if (derived == port || derived < 1024 || derived >= 32768) ++unfit;
  }
  CHECK(unfit == 0);

  for (const int count : {2, 3, 20, 1000}) {
    const PortRange range{30001, static_cast<std::uint16_t>(30000 + count)};
    for (int port = 29000; port < 32000; ++port) {
      const int derived = derived_port(port, range);
      if (derived == port || derived < range.first || derived > range.last) ++unfit;
    }
  }
  CHECK(unfit == 0);
}

TEST_CASE("torchrun's main variables are enough", "[launcher]") {
  CHECK(place("RANK=1 WORLD_SIZE=2") == "1/2 1");
  CHECK(place("RANK=1 WORLD_SIZE=2 LOCAL_RANK=0 MASTER_ADDR=a MASTER_PORT=1") == "1/2 0 a:20001");
}

TEST_CASE("Open MPI's jobs differ by namespace, server or key", "[launcher]") {
  CHECK(place(open_mpi) == "1/4 1");
  const std::string job = launch(open_mpi).job;
  CHECK(launch(text("{} OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_LOCAL_RANK=0", open_mpi)).job ==
        job);
  CHECK(launch(text("{} PMIX_NAMESPACE=2019688449", open_mpi)).job != job);
  CHECK(launch(text("{} PMIX_SERVER_URI2=tcp4://127.0.0.1:34409", open_mpi)).job != job);
  CHECK(launch(text("{} OMPI_MCA_orte_precondition_transports=8a-1b", open_mpi)).job != job);
}

TEST_CASE("MPICH's job is the process behind PMI_FD", "[launcher]") {
  std::array<int, 2> ends{};
  REQUIRE(::socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()) == 0);
  const Descriptor ours{ends[0]};
  const Descriptor proxy{ends[1]};
  const std::string words = text("{} PMI_FD={}", mpich, ours.get());
  CHECK(place(words) == "1/4 1");
  CHECK(launch(words).job == "MPICH 4 " + process_label(::getpid()));
  check_refusal(mpich, "PMI_FD");
  check_refusal(text("{} PMI_FD=1000000", mpich), "CCL_COMM_ID");
  CHECK(place(mpich, {.comm_id = "root:1"}) == "1/4 1 root:1");
}

TEST_CASE("mpirun across hosts uses its own channel, unless there is an address", "[launcher]") {
  const std::string two_hosts = text("{} OMPI_COMM_WORLD_LOCAL_SIZE=2", open_mpi);
  CHECK(launch(two_hosts).channel == LauncherChannel::pmix);
  CHECK(launch(text("{} MPI_LOCALNRANKS=2", mpich)).channel == LauncherChannel::pmi);
  CHECK(launch(two_hosts, {.comm_id = "root:1"}).channel == LauncherChannel::none);
  CHECK(launch(open_mpi).channel == LauncherChannel::none);
}

TEST_CASE("only an srun step counts, with the step's own size", "[launcher]") {
  CHECK(place(srun) == "1/4 1");
  CHECK(launch(text("{} SLURM_STEP_ID=1", srun)).job != launch(srun).job);
  CHECK(launch(text("{} PMI_RANK=1 PMI_SIZE=4 WORLD_SIZE=4", srun)).launcher == "srun");
  CHECK(place(sbatch) == "0/1 0");
  CHECK(place(text("{} SLURM_STEP_ID=4294967290", srun)) == "0/1 0");
  CHECK(place(text("{} SLURM_STEP_ID=-6", srun)) == "0/1 0");
}

TEST_CASE("srun across hosts meets on the step's first node", "[launcher]") {
  const std::string step = text("{} SLURM_STEP_NUM_NODES=2 SLURM_STEP_NODELIST=gpu[07-08]", srun);
  CHECK(place(step) == "1/4 1 gpu07:27777");
  CHECK(place(step + " SLURM_PROCID=2 SLURM_LOCALID=0 SLURM_NODEID=1") == "2/4 0 gpu07:27777");
  CHECK(launch(step + " SLURM_STEP_ID=1").comm_id == "gpu07:27778");
  CHECK(launch(step + " SLURM_JOB_ID=78").comm_id == "gpu07:27878");
  check_refusal(step + " SLURM_STEP_NODELIST=gpu[07", "SLURM_STEP_NODELIST");
  CHECK(place(step + " SLURM_PROCID=0 SLURM_NODEID=1") == "0/4 1 gpu07:27777");

  CHECK(first_slurm_host("a-1,b[2-3]") == "a-1");
  CHECK(first_slurm_host("n[5,7-9],m") == "n5");
  CHECK(first_slurm_host("rack[1-2]n[003].site") == "rack1n003.site");
  CHECK(first_slurm_host("n[]").empty());
}

TEST_CASE("a missing or malformed launcher variable is named", "[launcher]") {
  check_refusal("RANK=0", "WORLD_SIZE is not set");
  check_refusal("WORLD_SIZE=2", " RANK is not set");
  check_refusal("PMI_RANK=0", "PMI_SIZE is not set");
  check_refusal("OMPI_COMM_WORLD_SIZE=2", "OMPI_COMM_WORLD_RANK is not set");
  check_refusal(text("{} RANK=4", torchrun), " RANK is \"4\"");
  check_refusal(text("{} WORLD_SIZE=0", torchrun), " WORLD_SIZE is \"0\"");
  check_refusal(text("{} MASTER_PORT=70000", torchrun), "MASTER_PORT is \"70000\"");
  check_refusal(text("{} OMPI_COMM_WORLD_LOCAL_RANK=-1", open_mpi), "LOCAL_RANK is \"-1\"");
  check_refusal(text("{} PMI_SIZE=99999999999", mpich), "PMI_SIZE");
  check_refusal(text("{} SLURM_STEP_NUM_TASKS=", srun), "SLURM_STEP_NUM_TASKS is not set");
  check_refusal(text("{} SLURM_STEP_ID=x", srun), "SLURM_STEP_ID is \"x\"");
}

TEST_CASE("local_rank needs no root, and throws on a bad variable", "[launcher]") {
  const ScopedVariable rank{"OMPI_COMM_WORLD_RANK", "6"};
  const ScopedVariable size{"OMPI_COMM_WORLD_SIZE", "8"};
  const ScopedVariable local{"OMPI_COMM_WORLD_LOCAL_RANK", "2"};
  const ScopedVariable local_size{"OMPI_COMM_WORLD_LOCAL_SIZE", "4"};
  CHECK(local_rank() == 2);
  CHECK(local_rank({.local_rank = 5}) == 5);
  {
    const ScopedVariable setting{"CCL_LOCAL_RANK", "3"};
    CHECK(local_rank() == 3);
  }
  for (const char* name : {"CCL_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"}) {
    const ScopedVariable bad{name, "first"};
    CHECK_THROWS_AS(local_rank(), Error);
  }
}

}  // namespace
