#include "startup.hpp"

#include <fmt/core.h>
#include <sys/wait.h>

#include <algorithm>
#include <ccl/ccl.hpp>
#include <ccl/detail/bootstrap/root_session.hpp>
#include <ccl/detail/comm/route_planner.hpp>
#include <ccl/detail/settings/settings.hpp>
#include <ctime>
#include <stdexcept>

#include "../../tests/support/machines.hpp"

namespace bench {
namespace {

using namespace ccl::detail;
using ccl::Bytes;
using ccl::ByteView;

constexpr int ranks_per_host = 8;

void require(bool holds, const char* what) {
  if (!holds) throw std::runtime_error{what};
}

template <class Work>
double cpu_milliseconds_of(const Work& work) {
  const std::clock_t start = std::clock();
  work();
  return 1000.0 * static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC;
}

/// A rank with a GPU, on a host with two addresses and 128 CPUs. Its transport's address is made
/// up.
Bytes offer_of(int rank) {
  const auto host = static_cast<std::uint32_t>(rank / ranks_per_host);
  PeerInfo info{
      .shared_settings = "the stack Stack<InProcess, Shm, Tcp>\n" + settings_that_must_agree({}),
      .cpus = Bytes(16, std::byte{0xff}),
      .transport_address = Bytes(64)};
  info.peer.host_name = text("node{:05x}", host);
  info.peer.host = siphash({host, 0}, {});
  info.peer.pid = rank;
  info.peer.pci_bus_id = "0000:18:00.0";
  info.endpoints = {Routes(2, SocketAddress::ipv4({host})), SocketAddress::unix_name("00a1f")};
  return encode_peer_info(info);
}

struct Traffic {
  std::size_t bytes = 0;
  int messages = 0;
  double milliseconds = 0;
};

/// Joins every rank to a session, and checks the table that each gets.
Traffic run_root(const std::vector<Bytes>& offers) {
  const int size = count_of(offers);
  Traffic traffic;
  RootSession session{{.size = size}, false, {}};
  for (int rank = 0; rank < size; ++rank) {
    const Bytes frame = pack(JoinRequest{.rank = rank,
                                         .size = size,
                                         .offer = item(offers, rank),
                                         .wanted = first_peers(rank, size)});
    traffic.bytes += frame.size() + pack(RootReply::wait, 0).size();
    traffic.milliseconds += cpu_milliseconds_of([&] {
      Decoder in{frame};
      JoinRequest request;
      require(unpack(in, request) && session.add(request, false, {}), "the root refused a rank");
    });
  }
  std::vector<Bytes> table(offers.size());
  for (int rank = 0; rank < size; ++rank) {
    ByteView frame;
    traffic.milliseconds += cpu_milliseconds_of([&] { frame = session.outcome_for(rank); });
    traffic.bytes += frame.size();
    Decoder in{frame};
    require(in.value<RootReply>() == RootReply::table && read_table(in, table), "no table came");
    for (const int peer : neighbours(rank, size)) {
      require(std::exchange(item(table, peer), {}) == item(offers, peer), "a neighbour is missing");
    }
  }
  return traffic;
}

/// Gives one rank each message of an all-gather, and counts what it sends. The other ranks only
/// hold `entries`, since a table for each would not fit into memory.
void run_all_gather(const std::vector<Bytes>& entries, int rank, Traffic& traffic) {
  const int size = count_of(entries);
  std::vector<Bytes> own(entries.size());
  item(own, rank) = item(entries, rank);
  for (int distance = 1; distance < size; distance *= 2) {
    Encoder behind;
    write_gathered(behind, entries, (rank + size - distance) % size, distance);
    const Bytes received = behind.take();
    traffic.milliseconds += cpu_milliseconds_of([&] {
      Encoder out;
      write_gathered(out, own, rank, distance);
      traffic.bytes += out.take().size();
      Decoder in{received};
      require(read_table(in, own), "a message of the all-gather is malformed");
    });
    ++traffic.messages;
  }
  require(own == entries, "the all-gather lost an entry");
}

Traffic run_rank(const std::vector<Bytes>& offers, const Bytes& routes, int rank) {
  const int size = count_of(offers);
  Traffic traffic;
  if (size > max_ranks_for_whole_table) run_all_gather(offers, rank, traffic);
  std::vector<Bytes> node_routes(offers.size());
  for (int leader = 0; leader < size; leader += ranks_per_host) item(node_routes, leader) = routes;
  run_all_gather(node_routes, rank, traffic);
  // The last barrier carries no entries.
  run_all_gather(std::vector<Bytes>(offers.size()), rank, traffic);
  traffic.milliseconds += cpu_milliseconds_of([&] {
    std::vector<PeerInfo> infos;
    infos.reserve(offers.size());
    for (const Bytes& offer : offers) infos.push_back(*decode_peer_info(offer, count_of(infos)));
    RoutePlanner planner;
    require(!compare_shared_settings(infos) && !planner.find_nodes(infos), "the ranks disagree");
    require(planner.join(node_routes, rank).plan.size() == size, "the plan has the wrong size");
  });
  return traffic;
}

double mebibytes(std::size_t bytes) { return static_cast<double>(bytes) / (1 << 20); }

/// Returns when the rank had its communicator. It waits for the end of `gate` before it begins.
Clock::time_point join_as(const ccl::UniqueId& id, int rank, int size, const Descriptor& gate) {
  char unused = 0;
  require(::read(gate.get(), &unused, 1) == 0, "cannot wait for the start");
  const ccl::Config config{.socket_ifname = "lo", .hostid = text("{}", rank / ranks_per_host)};
  ccl::Communicator<> comm{id, rank, size, config};
  const Clock::time_point joined = Clock::now();
  require(comm.all_reduce(1, ccl::sum) == size, "the sum is wrong");
  return joined;
}

/// Returns the milliseconds from the common start until the last rank has joined.
double time_one_job(int size) {
  const ccl::UniqueId id = ccl::UniqueId::generate({.socket_ifname = "lo"});
  std::array<int, 2> gate{};
  std::array<int, 2> results{};
  require(::pipe(gate.data()) == 0 && ::pipe(results.data()) == 0, "cannot make a pipe");
  const Descriptor gate_out{gate[0]};
  Descriptor gate_in{gate[1]};
  const Descriptor results_out{results[0]};
  Descriptor results_in{results[1]};
  for (int rank = 0; rank < size; ++rank) {
    const pid_t child = ::fork();
    require(child >= 0, "cannot start a process");
    if (child != 0) continue;
    gate_in = {};
    try {
      const Clock::time_point joined = join_as(id, rank, size, gate_out);
      ::_exit(::write(results_in.get(), &joined, sizeof joined) > 0 ? 0 : 1);
    } catch (const std::exception& error) {
      fmt::print(stderr, "rank {}: {}\n", rank, error.what());
      ::_exit(1);
    }
  }
  results_in = {};
  const Clock::time_point start = Clock::now();
  gate_in = {};
  Clock::time_point last = start;
  int count = 0;
  for (Clock::time_point joined; ::read(results_out.get(), &joined, sizeof joined) > 0; ++count) {
    last = std::max(last, joined);
  }
  while (::wait(nullptr) > 0) {
  }
  require(count == size, "a rank failed");
  return std::chrono::duration<double, std::milli>{last - start}.count();
}

}  // namespace

void simulate_joining(const std::vector<int>& sizes) {
  const Machine machine = ccl::testing::machine_of(ccl::testing::Server{8, 8, 1, {}, 12}.xml());
  const Bytes routes = encode_routes(NodeRouter::run(machine, machine.gpus, machine.ports, false));
  fmt::print(
      "\nA rank's offer has {} bytes, and a node's routes have {}.\n\n"
      "| Ranks | The root's traffic, MiB | Its CPU, ms | A rank sends, MiB | Its rounds | Its CPU, "
      "ms |\n|---:|---:|---:|---:|---:|---:|\n",
      offer_of(0).size(), routes.size());
  for (const int asked : sizes) {
    const int size = std::min(asked, max_rendezvous_ranks) / ranks_per_host * ranks_per_host;
    std::vector<Bytes> offers;
    offers.reserve(static_cast<std::size_t>(size));
    for (int rank = 0; rank < size; ++rank) offers.push_back(offer_of(rank));
    const Traffic root = run_root(offers);
    const Traffic rank = run_rank(offers, routes, size / 3);
    fmt::print("| {} | {:.2f} | {:.1f} | {:.2f} | {} | {:.1f} |\n", size, mebibytes(root.bytes),
               root.milliseconds, mebibytes(rank.bytes), rank.messages, rank.milliseconds);
  }
}

void time_joining(int size, int rounds) {
  std::vector<double> times(static_cast<std::size_t>(rounds));
  for (double& time : times) time = time_one_job(size);
  std::ranges::sort(times);
  fmt::print("| Processes | Median, ms | Least | Most |\n|---:|---:|---:|---:|\n");
  fmt::print("| {} | {:.1f} | {:.1f} | {:.1f} |\n", size, times[times.size() / 2], times.front(),
             times.back());
}

}  // namespace bench
