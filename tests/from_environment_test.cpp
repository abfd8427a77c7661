#include <unistd.h>

#include <ccl/ccl.hpp>
#include <chrono>
#include <cstdlib>
#include <deque>
#include <sstream>
#include <string>
#include <vector>

#include "support/catch.hpp"
#include "support/skip.hpp"
#include "support/sockets.hpp"
#include "support/worker_job.hpp"

namespace {

using namespace ccl::testing;
using ccl::detail::text;

const std::string command = "host launched sum:1001 place";

void check_places(WorkerJob& job, int size, int per_host) {
  job.require_success(size);
  for (int rank = 0; rank < size; ++rank) {
    job.check_said(rank, text("one of {}, local rank {}", size, rank % per_host));
  }
}

/// Empty if it is not installed.
std::string find_program(const std::string& name) {
  const char* const path = std::getenv("PATH");
  std::istringstream folders{path != nullptr ? path : ""};
  for (std::string folder; std::getline(folders, folder, ':');) {
    if (::access(text("{}/{}", folder, name).c_str(), X_OK) == 0)
      return text("{}/{}", folder, name);
  }
  return {};
}

/// Two jobs at once, which must not mix.
void check_launcher(const std::string& launcher, std::vector<std::string> arguments) {
  const std::vector<std::string> worker = sibling_command("rank_worker");
  arguments.insert(arguments.end(), {"-np", "3"});
  arguments.insert(arguments.end(), worker.begin(), worker.end());
  arguments.insert(arguments.end(), {"host", "launched", "sum:1001", "place"});
  const Environment settings{{"CCL_TIMEOUT", "60"}};
  Process first{launcher, arguments, settings};
  Process second{launcher, arguments, settings};
  for (Process* job : {&first, &second}) {
    const auto status = job->wait();
    INFO(job->output());
    CHECK(status == 0);
    for (int rank = 0; rank < 3; ++rank) {
      CHECK(job->printed(text("rank {}: one of 3, local rank {}", rank, rank)));
    }
  }
}

Environment torchrun_variables(int rank, int size, int per_host, int master_port) {
  return {{"RANK", text("{}", rank)},
          {"WORLD_SIZE", text("{}", size)},
          {"LOCAL_RANK", text("{}", rank % per_host)},
          {"LOCAL_WORLD_SIZE", text("{}", per_host)},
          {"MASTER_ADDR", "127.0.0.1"},
          {"MASTER_PORT", text("{}", master_port)},
          {"TORCHELASTIC_RUN_ID", "none"},
          {"CCL_HOSTID", text("host{}", rank / per_host)}};
}

/// Holds a port in the range from which roots on several hosts take theirs.
ReservedPort reserve_derived_port() {
  for (int attempt = 0;; ++attempt) {
    const auto port = static_cast<std::uint16_t>(20000 + (::getpid() + attempt) % 9000);
    const auto address = ccl::detail::SocketAddress::loopback().with_port(port);
    if (ccl::detail::listen_on(address) || attempt == 100) return ReservedPort{address};
  }
}

TEST_CASE("with no launcher a program is one rank", "[from_environment]") {
  // sbatch describes the allocation, but starts one process.
  const Environment variables =
      GENERATE(Environment{},
               Environment{{"SLURM_JOB_ID", "7"}, {"SLURM_PROCID", "0"}, {"SLURM_NTASKS", "4"}});
  WorkerJob job;
  job.start(command + " sockets", variables);
  check_places(job, 1, 1);
  CHECK_FALSE(job.said(0, "listens at "));
}

TEST_CASE("CCL_RANK and CCL_SIZE need no address on one host", "[from_environment]") {
  const ReservedPort port;
  Environment common;
  if (GENERATE(false, true)) common["CCL_COMM_ID"] = port.address().to_string();
  WorkerJob job{3, "host", "sum:1001 place", common};
  check_places(job, 3, 3);
}

TEST_CASE("a program may fork its ranks, and be one of them", "[from_environment]") {
  const bool takes_part = GENERATE(false, true);
  const auto works_as = [](int rank) {
    const ccl::Config config{
        .rank = rank, .size = 3, .timeout = std::chrono::seconds{60}, .socket_ifname = "lo"};
    return ccl::Communicator<>::from_environment(config).all_reduce(1, ccl::sum) == 3;
  };
  REQUIRE(eventually(no_root_runs));
  std::deque<ForkedChild> children;
  for (int rank = takes_part ? 1 : 0; rank < 3; ++rank) {
    children.emplace_back([&] { return works_as(rank); });
  }
  if (takes_part) CHECK(works_as(0));
  for (ForkedChild& child : children) CHECK(child.succeeded());
}

TEST_CASE("ranks meet under Open MPI's mpirun", "[from_environment]") {
  const std::string launcher = find_program("mpirun.openmpi");
  if (launcher.empty()) CCL_SKIP("no mpirun.openmpi");
  check_launcher(launcher, {"--oversubscribe", "--allow-run-as-root", "--bind-to", "none", "--mca",
                            "oob_tcp_if_include", "lo"});
}

TEST_CASE("ranks meet under MPICH's mpirun", "[from_environment]") {
  const std::string launcher = find_program("mpirun.mpich");
  if (launcher.empty()) CCL_SKIP("no mpirun.mpich");
  check_launcher(launcher, {"-launcher", "fork", "-hosts", "127.0.0.1", "-localhost", "127.0.0.1"});
}

TEST_CASE("ranks meet under torchrun, whose store has MASTER_PORT", "[from_environment]") {
  const int per_host = GENERATE(4, 2);
  const ReservedPort root = reserve_derived_port();
  // Each of these ports leads to the reserved one.
  ccl::detail::Listener store;
  for (int port = root.address().port() - 2000; port < 65536 && !store.socket; port += 9000) {
    auto listener =
        ccl::detail::listen_on(root.address().with_port(static_cast<std::uint16_t>(port)));
    if (listener) store = std::move(*listener);
  }
  REQUIRE(store.socket);

  WorkerJob job;
  for (int rank = 0; rank < 4; ++rank) {
    job.start(command, torchrun_variables(rank, 4, per_host, store.address.port()));
  }
  check_places(job, 4, per_host);
  CHECK_FALSE(ccl::detail::accept_from(store.socket.get()).socket);
}

TEST_CASE("ranks meet in an srun step", "[from_environment]") {
  const int per_host = GENERATE(4, 2);
  const ReservedPort root = reserve_derived_port();
  WorkerJob job;
  for (int rank = 0; rank < 4; ++rank) {
    job.start(command, {{"SLURM_JOB_ID", "9000"},
                        {"SLURM_STEP_ID", text("{}", root.address().port() - 20000)},
                        {"SLURM_PROCID", text("{}", rank)},
                        {"SLURM_LOCALID", text("{}", rank % per_host)},
                        {"SLURM_NODEID", text("{}", rank / per_host)},
                        {"SLURM_STEP_NUM_TASKS", "4"},
                        {"SLURM_STEP_NUM_NODES", text("{}", 4 / per_host)},
                        {"SLURM_STEP_NODELIST", "127.0.0.[1-2]"},
                        {"CCL_HOSTID", text("host{}", rank / per_host)}});
  }
  check_places(job, 4, per_host);
}

TEST_CASE("ranks on several hosts that lack mpirun's channel ask for CCL_COMM_ID",
          "[from_environment]") {
  WorkerJob job;
  job.start(command, {{"OMPI_COMM_WORLD_RANK", "0"},
                      {"OMPI_COMM_WORLD_SIZE", "2"},
                      {"OMPI_COMM_WORLD_LOCAL_RANK", "0"},
                      {"OMPI_COMM_WORLD_LOCAL_SIZE", "1"}});
  job.require_end();
  job.check_said(-1, "invalid_argument", "set CCL_COMM_ID");
}

}  // namespace
