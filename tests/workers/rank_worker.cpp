// rank_worker STACK RANKS STEP...
//
// STACK  host, in_process, shm, tcp or nested
// RANKS  launched                       one rank, from the environment
//        local:SIZE                     run_local
//        threads:FIRST:COUNT:SIZE[:ID]  some ranks of a job; without an ID it makes and prints one
// STEP   NAME[:NUMBER][@RANK]           see `Script`; with a rank, only that one takes the step
//
// Each rank ends by printing "rank R: done", or its error, which makes the exit status 1.
// RANK_WORKER_DESCRIPTORS in the environment does what `ulimit -n` does.

#include <linux/capability.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <ccl/ccl.hpp>
#include <chrono>
#include <cstdlib>
#include <functional>
#include <map>
#include <sstream>
#include <string>
#include <thread>
#include <vector>

#include "checked_calls.hpp"
#include "support/own_resources.hpp"

namespace {

using namespace ccl::testing;
using namespace std::chrono_literals;
using ccl::detail::text;
using Words = std::vector<std::string>;

std::atomic<bool> any_failed{false};

/// In one write, so that the lines of threads do not mix.
void say(int rank, const std::string& words) {
  const std::string line = text("rank ", rank, ": ", words, "\n");
  if (::write(STDOUT_FILENO, line.data(), line.size()) < 0) any_failed = true;
}

void report_errors(int rank, const std::function<void()>& body) {
  try {
    return body();
  } catch (const ccl::Error& error) {
    say(rank,
        text(to_string(error.code()), " by ", error.culprit().value_or(-1), ": ", error.what()));
  } catch (const std::exception& error) {
    say(rank, text("threw: ", error.what()));
  }
  any_failed = true;
}

Words split(const std::string& words, char separator) {
  Words parts;
  std::istringstream in{words};
  for (std::string part; std::getline(in, part, separator);) parts.push_back(part);
  return parts;
}

void wait_until(const std::function<bool()>& condition, const std::string& what) {
  const auto deadline = std::chrono::steady_clock::now() + 60s;
  while (!condition()) {
    expect(std::chrono::steady_clock::now() < deadline, what);
    std::this_thread::sleep_for(2ms);
  }
}

void wait_for_end_of_input() {
  char ignored = 0;
  while (::read(STDIN_FILENO, &ignored, 1) > 0) {
  }
}

void list_sockets(int rank) {
  for (const OwnSocket& socket : own_sockets()) {
    say(rank, text(socket.listens ? "listens at " : "connected at ", socket.address.to_string()));
  }
}

/// A receive buffer that shrinks after the handshake makes TCP drop packets, so only listeners get
/// one, which they hand down.
void narrow_sockets(int bytes) {
  for (const OwnSocket& socket : own_sockets()) {
    for (const int option : {SO_SNDBUF, SO_RCVBUF}) {
      if (option == SO_RCVBUF && !socket.listens) continue;
      expect(::setsockopt(socket.descriptor, SOL_SOCKET, option, &bytes, sizeof bytes) == 0,
             "socket buffer");
    }
  }
}

void apply_descriptor_limit() {
  const char* const count = std::getenv("RANK_WORKER_DESCRIPTORS");
  if (count == nullptr) return;
  const rlimit limit{std::stoul(count), std::stoul(count)};
  expect(::setrlimit(RLIMIT_NOFILE, &limit) == 0, "descriptor limit");
  // The limit also bounds the descriptors in flight, but not for the privileged.
  __user_cap_header_struct self{_LINUX_CAPABILITY_VERSION_3, 0};
  const std::array<__user_cap_data_struct, 2> none{};
  expect(::syscall(SYS_capset, &self, none.data()) == 0, "capabilities");
}

template <class Transport>
class Script {
  using Comm = ccl::Communicator<Transport>;

 public:
  explicit Script(Comm& comm) : comm_{comm}, rank_{comm.rank()} {}

  void run(const Words& steps) {
    for (const std::string& step : steps) {
      const Words addressed = split(step, '@');
      if (addressed.size() > 1 && std::stoi(addressed[1]) != rank_) continue;
      const Words parts = split(addressed[0], ':');
      if (parts[0] == "return") break;
      const int number = parts.size() > 1 ? std::stoi(parts[1]) : 0;
      expect(call(parts[0], number) || act(parts[0], number), "step " + step);
    }
    say(rank_, "done");
  }

 private:
  static constexpr std::size_t transfer_count = 100'003;

  /// The steps that are calls to other ranks.
  bool call(const std::string& name, int number) {
    const auto count = static_cast<std::size_t>(number);
    if (name == "sum") {
      check_sum(comm_, count);
    } else if (name == "sum_for_ever") {
      while (true) check_sum(comm_, count);
    } else if (name == "all_to_all") {
      check_all_to_all(comm_, count);
    } else if (name == "others") {
      check_equal_parts(comm_, count);
      check_unequal_parts(comm_, count);
      check_ring_of_sends(comm_, count);
    } else if (name == "split") {
      check_split(comm_);
    } else if (name == "broadcast") {
      Numbers numbers = held_by(rank_, count);
      comm_.broadcast(numbers, 0);
      expect(numbers == held_by(0, count), "broadcast");
    } else if (name == "send_to") {
      const Numbers numbers = held_by(rank_, transfer_count);
      comm_.send(numbers, number);
    } else if (name == "recv_from") {
      Numbers numbers(transfer_count);
      comm_.recv(numbers, number);
      expect(numbers == held_by(number, transfer_count), "recv");
    } else if (name == "fenced_sum") {
      fenced<std::int64_t>(count, ccl::sum);
    } else if (name == "fenced_max") {
      fenced<std::int64_t>(count, ccl::max);
    } else if (name == "fenced_double_sum") {
      fenced<double>(count, ccl::sum);
    } else if (name == "churn") {
      churn(number);
    } else {
      return false;
    }
    return true;
  }

  /// The steps that a rank takes alone.
  bool act(const std::string& name, int number) {
    if (name == "describe") {
      for (const std::string& line : split(comm_.describe(), '\n')) say(rank_, line);
    } else if (name == "place") {
      say(rank_, text("one of ", comm_.size(), ", local rank ", ccl::local_rank()));
    } else if (name == "sockets") {
      list_sockets(rank_);
    } else if (name == "narrow") {
      narrow_sockets(number);
    } else if (name == "ready") {
      say(rank_, "ready");
    } else if (name == "pause") {
      wait_for_end_of_input();
    } else if (name == "sleep") {
      std::this_thread::sleep_for(std::chrono::milliseconds{number});
    } else if (name == "throw") {
      throw std::runtime_error{"on purpose"};
    } else if (name == "abort_after_pause") {
      aborter_ = std::jthread{[this] {
        wait_for_end_of_input();
        comm_.abort();
      }};
    } else if (name == "healthy") {
      expect(!comm_.status(), "status");
      comm_.check();
    } else if (name == "watch") {
      wait_until([this] { return comm_.status().has_value(); }, "status");
      say(rank_, text("status ", to_string(*comm_.status())));
      comm_.check();
    } else {
      return false;
    }
    return true;
  }

  /// An all_reduce that may fail, but must keep inside its buffer.
  template <class T, class Op>
  void fenced(std::size_t count, Op op) {
    constexpr std::size_t fence = 1 << 16;
    std::vector<T> memory(fence + count + fence, T{7});
    const std::span<T> all{memory};
    const auto intact = [](T value) { return value == T{7}; };
    report_errors(rank_, [&] { comm_.all_reduce(all.subspan(fence, count), op); });
    expect(std::ranges::all_of(all.first(fence), intact), "memory before the buffer");
    expect(std::ranges::all_of(all.last(fence), intact), "memory after the buffer");
  }

  /// For ranks that are processes.
  void churn(int rounds) {
    check_sum(comm_, 1);
    check_split(comm_);
    wait_until([] { return Resources::now().threads == 1; }, "threads at the start");
    const Resources before = Resources::now();
    for (int round = 0; round < rounds; ++round) {
      Comm other = Comm::from_environment();
      check_sum(other, 1001);
      check_split(comm_);
    }
    wait_until([&] { return Resources::now() == before; }, "resources at the end");
    // A rank that left would take its sockets out of the others' count.
    comm_.barrier();
  }

  Comm& comm_;
  int rank_;
  std::jthread aborter_;
};

template <class Transport>
void run_threads(const Words& ranks, const Words& steps) {
  const int first = std::stoi(ranks.at(1));
  const int size = std::stoi(ranks.at(3));
  const auto id = ranks.size() > 4 ? ccl::UniqueId::parse(ranks[4]) : ccl::UniqueId::generate();
  if (ranks.size() == 4) say(first, text("id ", id.to_string(), " made"));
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
  Comm comm = Comm::from_environment();
  perform(comm);
}

}  // namespace

int main(int argc, char** argv) {
  using Nested = ccl::Stack<ccl::Stack<ccl::InProcess>, ccl::Stack<ccl::Shm, ccl::Tcp>>;
  const std::map<std::string, void (*)(const Words&, const Words&)> stacks{
      {"host", run<ccl::HostStack>},
      {"in_process", run<ccl::InProcess>},
      {"shm", run<ccl::Shm>},
      {"tcp", run<ccl::Tcp>},
      {"nested", run<Nested>}};
  const Words words(argv + 1, argv + argc);
  const char* const rank = std::getenv("CCL_RANK");
  report_errors(rank != nullptr ? std::stoi(rank) : -1, [&] {
    expect(words.size() >= 2, "usage: rank_worker STACK RANKS STEP...");
    apply_descriptor_limit();
    stacks.at(words[0])(split(words[1], ':'), {words.begin() + 2, words.end()});
  });
  return any_failed ? 1 : 0;
}
