#include <atomic>
#include <ccl/ccl.hpp>
#include <ccl/detail/host/call_workers.hpp>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <mutex>
#include <random>
#include <set>
#include <thread>
#include <vector>

#include "support/catch.hpp"
#include "support/fake_sysfs.hpp"
#include "support/findings.hpp"

namespace {

using namespace ccl::testing;
using ccl::detail::WorkerPool;

/// Enough floats for a call to get workers. The last slice is short and ends within a vector.
constexpr std::size_t long_count = (1 << 18) + 5003;

/// Returns the state letter of each worker thread of this process.
std::string worker_states() {
  std::string states;
  for (const auto& task : std::filesystem::directory_iterator{"/proc/self/task"}) {
    std::string id;
    std::string name;
    char state = 0;
    std::ifstream{task.path() / "stat"} >> id >> name >> state;
    if (name == "(ccl-worker)") states += state;
  }
  return states;
}

void await_worker_states(const std::string& states) {
  while (worker_states() != states) std::this_thread::sleep_for(std::chrono::milliseconds{1});
}

std::vector<ccl::detail::PeerInfo> ranks_on(std::initializer_list<unsigned> masks) {
  std::vector<ccl::detail::PeerInfo> ranks;
  for (const unsigned mask : masks) {
    ranks.push_back({.cpus = {std::byte(mask & 0xff), std::byte(mask >> 8)}});
    ranks.back().peer.host_name = "here";
  }
  return ranks;
}

}  // namespace

TEST_CASE("the pieces of a pool's work cover each byte once, and workers take some") {
  WorkerPool pool;
  pool.start(3, {});
  CHECK_FALSE(pool.splits(1 << 20));
  pool.set_engaged(true, true);
  std::mt19937 random{3};  // NOLINT(cert-msc*)
  std::set<std::thread::id> threads;
  std::mutex mutex;
  for (int turn = 0; turn < 200 || threads.size() < 4; ++turn) {
    const std::size_t bytes = 2 * WorkerPool::min_piece_bytes + random() % 200'000;
    REQUIRE(pool.splits(bytes));
    std::set<std::pair<std::size_t, std::size_t>> pieces;
    pool.run(bytes, [&](std::size_t begin, std::size_t end) {
      std::this_thread::sleep_for(std::chrono::microseconds{20});
      const std::lock_guard lock{mutex};
      threads.insert(std::this_thread::get_id());
      if (!pieces.emplace(begin, end).second) pieces.emplace(0, 0);
    });
    std::size_t covered = 0;
    for (const auto& [begin, end] : pieces) {
      REQUIRE((begin == covered && begin % 1024 == 0 && end > begin));
      covered = end;
    }
    REQUIRE(covered == bytes);
  }
  await_worker_states("SSS");
}

TEST_CASE("long calls give the same bits with workers, which start late and end with the rank") {
  const int size = GENERATE(2, 3);
  std::array<std::vector<std::vector<float>>, 2> results;
  for (const int threads : {1, 3}) {
    auto& outputs = results[threads == 1 ? 0 : 1];
    outputs.resize(static_cast<std::size_t>(size));
    const auto body = [&](ccl::Communicator<ccl::Shm>& comm, Findings& expect) {
      std::vector<float> in(long_count);
      for (std::size_t i = 0; i < in.size(); ++i)
        in[i] = 1.0F / static_cast<float>(i % 9973 + 1 + static_cast<std::size_t>(comm.rank()));
      std::vector<float> out(3 * long_count);
      const auto part = [&](std::size_t i) {
        return std::span{out}.subspan(i * long_count, long_count);
      };
      comm.all_reduce(std::span{in}.first(30'000), part(0).first(30'000), ccl::sum);
      expect(worker_states().empty());
      comm.barrier();
      comm.all_reduce(in, part(0), ccl::scaled_sum(0.3F * static_cast<float>(comm.rank() + 1)));
      ccl::group([&] {
        comm.send(in, (comm.rank() + 1) % size);
        comm.recv(part(1), (comm.rank() + size - 1) % size);
      });
      comm.all_reduce(part(1), ccl::avg);
      comm.broadcast(in, part(2), 1);
      await_worker_states(std::string(static_cast<std::size_t>(size * (threads - 1)), 'S'));
      comm.barrier();
      outputs[static_cast<std::size_t>(comm.rank())] = out;
    };
    check_on_ranks<ccl::Shm>(size, body, {.host_threads = threads});
    await_worker_states("");
  }
  CHECK((results[0] == results[1]));
}

TEST_CASE("a user's functor is called by one thread, though the call has workers") {
  const auto body = [](ccl::Communicator<>& comm, Findings& expect) {
    std::vector<double> data(long_count, 1);
    std::atomic<int> strangers{0};
    comm.all_reduce(data, [&strangers, caller = ::pthread_self()](double a, double b) {
      if (::pthread_equal(caller, ::pthread_self()) == 0) ++strangers;
      return a + b;
    });
    expect(strangers == 0 && data == std::vector<double>(long_count, 2));
  };
  check_on_ranks(2, body, {.host_threads = 2});
}

TEST_CASE("ranks that may run on the same CPUs get no workers") {
  check_on_ranks(2, [](ccl::Communicator<>& comm, Findings& expect) {
    std::vector<float> data(long_count);
    comm.all_reduce(data, ccl::sum);
    expect(worker_states().empty());
    comm.barrier();
  });
}

TEST_CASE("a rank's threads get the CPUs that no other rank has, within the quota") {
  const auto shared = std::make_unique<ccl::detail::SharedCpus>();
  const auto threads = [&](unsigned mask, int quota, unsigned expected_mask) {
    ccl::Bytes cpus = ranks_on({mask})[0].cpus;
    const int count = shared->narrow(cpus, quota);
    CHECK(cpus == ranks_on({expected_mask})[0].cpus);
    return count;
  };
  auto ranks = ranks_on({0x003f, 0x03f0, 0xfc00, 0xffff});
  ranks.back().peer.host_name = "elsewhere";
  shared->add(ranks, "here");
  CHECK(threads(0x003f, INT_MAX, 0x000f) == 4);
  CHECK(threads(0xfc00, INT_MAX, 0xfc00) == 6);
  CHECK(threads(0xfc00, 11, 0xfc00) == 3);
  CHECK(threads(0xfc00, 0, 0xfc00) == 1);
  // A communicator of only some ranks does not free the others' CPUs or quota.
  shared->add(ranks_on({0x003f, 0xfc00}), "here");
  CHECK(threads(0x003f, 9, 0x000f) == 3);
  using ccl::detail::count_cpus;
  CHECK(count_cpus(ranks_on({0x003f, 0x03f0, 0xfc00})).own == 4);
  CHECK(count_cpus(ranks_on({0x0101, 0x0101})).own == 0);
  CHECK(count_cpus(ranks_on({0x0101, 0x0101})).suffice);
  CHECK_FALSE(count_cpus(ranks_on({0x0101, 0x0101, 0x0001})).suffice);
}

TEST_CASE("the quota is the tightest of a process's cgroups and their ancestors") {
  const FakeSysfs sysfs;
  const auto quota = [&](const char* cgroups) {
    return ccl::detail::cpu_quota(cgroups, sysfs.root());
  };
  CHECK(quota("0::/job/task\n") == INT_MAX);
  sysfs.put("fs/cgroup/job/task", {{"cpu.max", "max 100000"}});
  CHECK(quota("0::/job/task\n") == INT_MAX);
  sysfs.put("fs/cgroup/job", {{"cpu.max", "650000 100000"}});
  CHECK(quota("0::/job/task\n") == 6);
  CHECK(quota("0::/other\n") == INT_MAX);
  sysfs.put("fs/cgroup/cpu", {{"cpu.cfs_quota_us", "-1"}, {"cpu.cfs_period_us", "50000"}});
  CHECK(quota("4:cpu,cpuacct:/docker/1f\n") == INT_MAX);
  sysfs.put("fs/cgroup/cpu", {{"cpu.cfs_quota_us", "150000"}});
  CHECK(quota("5:cpuset:/\n4:cpu,cpuacct:/docker/1f\n0::/job\n") == 3);
  CHECK(quota("5:cpuset:/\n") == INT_MAX);
}
