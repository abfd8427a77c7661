// rank_worker STACK RANKS STEP...
//
// STACK  host, in_process, shm, tcp, nested, plugin, and where rdma-core is installed, rdma
// RANKS  launched                       one rank, from the environment
//        local:SIZE                     run_local
//        threads:FIRST:COUNT:SIZE[:ID]  some ranks of a job; without an ID it makes and prints one
//        newcomer:NUMBER[:ID]           joins a running job, and signs its lines with the number
// STEP   NAME[:NUMBER][@RANK]           see `Script`; with a rank, only that one takes the step
//
// Each rank ends by printing "rank R: done", or its error, which makes the exit status 1.
// RANK_WORKER_DESCRIPTORS in the environment does what `ulimit -n` does; `prepare_process` has
// more.

#include <ccl/ccl.hpp>
#include <ccl/transport/net_plugin.hpp>
#include <cstdlib>
#include <map>
#include <string>
#include <thread>
#include <vector>

#include "script.hpp"

#if defined(CCL_TEST_VERBS)
#include <ccl/transport/verbs.hpp>
#endif

namespace {

using namespace ccl::testing;

template <class Transport>
void run_threads(const Words& ranks, const Words& steps) {
  const int first = std::stoi(ranks.at(1));
  const int size = std::stoi(ranks.at(3));
  const auto id = ranks.size() > 4 ? ccl::UniqueId::parse(ranks[4]) : ccl::UniqueId::generate();
  if (ranks.size() == 4) say(first, text("id {} made", id.to_string()));
  std::vector<std::jthread> threads;
  for (int rank = first; rank < first + std::stoi(ranks[2]); ++rank) {
    threads.emplace_back(report_errors, rank, [&, rank] {
      ccl::Communicator<Transport> comm{id, rank, size};
      Script<Transport>{comm}.run(steps);
    });
  }
}

template <class Transport>
void run(const Words& ranks, const Words& steps) {
  using Comm = ccl::Communicator<Transport>;
  const auto perform = [&](Comm& comm) {
    report_errors(comm.rank(), [&] { Script<Transport>{comm}.run(steps); });
  };
  if (ranks.at(0) == "threads") return run_threads<Transport>(ranks, steps);
  if (ranks[0] == "local") return ccl::run_local<Transport>(std::stoi(ranks.at(1)), perform);
  if (ranks[0] == "newcomer") {
    Comm comm = ranks.size() > 2 ? Comm::join(ccl::UniqueId::parse(ranks[2])) : Comm::join();
    return Script<Transport>{comm, std::stoi(ranks.at(1))}.run(steps);
  }
  Comm comm = Comm::from_environment();
  perform(comm);
}

}  // namespace

int main(int argc, char** argv) {
  using Nested = ccl::Stack<ccl::Stack<ccl::InProcess>, ccl::Stack<ccl::Shm, ccl::Tcp>>;
  const std::map<std::string, void (*)(const Words&, const Words&)> stacks{
#if defined(CCL_TEST_VERBS)
      {"rdma", run<ccl::RdmaStack>},
#endif
      {"host", run<ccl::HostStack>},
      {"in_process", run<ccl::InProcess>},
      {"shm", run<ccl::Shm>},
      {"tcp", run<ccl::Tcp>},
      {"plugin", run<ccl::Stack<ccl::NetPlugin, ccl::Tcp>>},
      {"nested", run<Nested>}};
  const Words words(argv + 1, argv + argc);
  const char* const rank = std::getenv("CCL_RANK");
  report_errors(rank != nullptr ? std::stoi(rank) : -1, [&] {
    expect(words.size() >= 2, "usage: rank_worker STACK RANKS STEP...");
    prepare_process();
    stacks.at(words[0])(split(words[1], ':'), {words.begin() + 2, words.end()});
  });
  return any_failed ? 1 : 0;
}
