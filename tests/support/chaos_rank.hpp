#pragma once

#include <malloc.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <exception>
#include <functional>
#include <iostream>
#include <optional>
#include <random>
#include <span>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "own_resources.hpp"
#include "sequence.hpp"

// A process of tests/faults/chaos.py, which explains the lines that it reads and writes.
namespace ccl::testing {

struct ChaosRound {
  std::uint64_t seed = 0;
  int rank = 0;
  int size = 0;
  int timeout_ms = 0;
  /// The batch in which this rank disagrees, or -1.
  int odd_batch = -1;
  /// The batch after which this rank throws, or -1.
  int last_batch = -1;
  /// Of the grid whose rows and columns take most batches, or 0 for none.
  int width = 0;
  /// Whether a receive is pending during each batch.
  bool pending = false;
  std::string secret;
  /// How many ranks from `size` on join later. Only a round that has any uses what follows.
  int newcomers = 0;
  int victim = -1;
  std::string address;
};

inline void chaos_line(const std::string& words) {
  const auto now = std::chrono::steady_clock::now().time_since_epoch();
  std::cout << detail::text("chaos {} {}\n", std::chrono::nanoseconds{now}.count(), words)
            << std::flush;
}

/// Changes one collective so that its signature differs. False if the batch has none.
inline bool disagree(std::vector<Operation>& operations, int ranks, std::mt19937_64& random) {
  const auto first = operations.begin() + static_cast<std::ptrdiff_t>(random() % operations.size());
  if (first->collective == Collective::transfer) return false;
  const Collective kind = first->collective;
  const bool rooted = kind == Collective::reduce || kind == Collective::broadcast ||
                      kind == Collective::gather || kind == Collective::scatter;
  const auto next = first + 1;
  const std::uint64_t way = random() % 5;
  if (way == 0 && kind <= Collective::scatter) {
    first->count = first->count == 0 ? 1 : random() % first->count;
  } else if (way == 1 && kind != Collective::barrier) {
    first->count /= 8;
    first->arithmetic =
        first->arithmetic == Arithmetic::float_sum ? Arithmetic::long_avg : Arithmetic::float_sum;
  } else if (way == 2 && rooted) {
    first->root =
        (first->root + 1 + static_cast<int>(random() % static_cast<unsigned>(ranks - 1))) % ranks;
  } else if (way == 3 && next != operations.end() && next->collective != kind &&
             next->collective != Collective::transfer) {
    std::iter_swap(first, next);
  } else {
    constexpr auto kinds = static_cast<std::uint64_t>(Collective::transfer);
    first->collective = static_cast<Collective>(
        (static_cast<std::uint64_t>(kind) + 1 + random() % (kinds - 1)) % kinds);
    first->count /= static_cast<std::size_t>(ranks);
  }
  return true;
}

/// False if `body` ends in an error of the library. Wrong data is no such error, and ends the test.
inline bool succeeds(const std::function<void()>& body) {
  try {
    body();
    return true;
  } catch (const Error& error) {
    chaos_line(detail::text("error {} {} {}", to_string(error.code()),
                            error.culprit_in_job().value_or(-1), error.what()));
    return false;
  }
}

inline Config chaos_config(const ChaosRound& round) {
  Config config = config_for_seed(round.seed);
  config.secret = round.secret;
  config.rank = round.rank;
  config.size = round.size;
  config.timeout = std::chrono::milliseconds{round.timeout_ms};
  // Through memory, over TCP, or both.
  const int hosts = std::array{1, 2, round.size}[round.seed / 4 % 3];
  config.hostid = detail::text("host{}", round.rank % hosts);
  return config;
}

/// What a rank throws to leave the job.
struct ChaosExit {};

/// A rank's communicators, and its work on them.
template <class Comm>
class ChaosJob {
 public:
  explicit ChaosJob(const ChaosRound& round) : round_{round} {
    comms_.push_back(Comm::from_environment(chaos_config(round)));
  }
  ChaosJob(const ChaosJob&) = delete;
  ChaosJob& operator=(const ChaosJob&) = delete;
  /// Unless an exception ends the receive, the communicators do.
  ~ChaosJob() {
    if (std::uncaught_exceptions() > 0) receiving_ = {};
    comms_.clear();
    try {
      receiving_.wait();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the round has shown its cause.
    }
  }

  /// Ends only in an exception. A fault may strike while the communicators are made.
  template <class Run>
  void work(SequenceShape shape, const Run& run) {
    if (round_.width != 0) {
      comms_.push_back(comms_[0].split(round_.rank / round_.width, 0));
      comms_.push_back(comms_[0].split(round_.rank % round_.width, -round_.rank));
    }
    const std::size_t working = comms_.size();
    if (round_.pending) comms_.push_back(comms_[0].split(0, 0));
    // Every other round leaves the whole communicator idle.
    const std::size_t first = working > 1 && round_.seed / 2 % 2 == 0 ? 1 : 0;
    std::mt19937_64 shared{round_.seed};
    shape.batches = 1;
    for (int batch = 0;; ++batch) {
      Comm& comm = comms_[first + shared() % (working - first)];
      shape.seed = shared();
      shape.tamper = [&](int, std::vector<Operation>& operations) {
        tamper(batch, comm, operations);
      };
      if (round_.pending) start_receiving();
      run(comm, shape);
      if (batch == round_.last_batch) {
        chaos_line("throws");
        throw ChaosExit{};
      }
      if (round_.pending) finish_receiving(batch);
    }
  }

  Comm shrink() { return comms_[0].shrink(); }

 private:
  void tamper(int batch, const Comm& comm, std::vector<Operation>& operations) {
    if (has_disagreed_ || round_.odd_batch < 0 || batch < round_.odd_batch || comm.size() == 1)
      return;
    has_disagreed_ = disagree(operations, comm.size(), random_);
    if (has_disagreed_) chaos_line(detail::text("disagrees {}", comm.rank()));
  }

  void start_receiving() {
    const int previous = (round_.rank + round_.size - 1) % round_.size;
    receiving_ = comms_.back().recv(std::span{&received_, 1}, previous, async);
  }

  void finish_receiving(int batch) {
    comms_.back().send(std::span{&batch, 1}, (round_.rank + 1) % round_.size);
    receiving_.wait();
    if (received_ != batch) throw std::runtime_error{"the pending receive got wrong data"};
  }

  const ChaosRound& round_;
  std::mt19937_64 random_{round_.seed};
  bool has_disagreed_ = false;
  int received_ = -1;
  Request receiving_;
  std::vector<Comm> comms_;
};

/// `run(comm, shape)` makes the calls of a sequence, and checks their results.
template <class Comm, class Run>
void play_chaos_round(const ChaosRound& round, SequenceShape shape, const Run& run) {
  Comm rest;
  try {
    ChaosJob<Comm> job{round};
    chaos_line("ready");
    succeeds([&] { job.work(shape, run); });
    succeeds([&] { rest = job.shrink(); });
  } catch (const ChaosExit&) {
    chaos_line("left");
  }
  if (rest) {
    chaos_line(detail::text("shrunk {} {}", rest.rank(), rest.size()));
    shape.seed = round.seed;
    shape.batches = 1;
    succeeds([&] { run(rest, shape); });
  }
  chaos_line("done");
  // The new communicator stays until all ranks are done, a stopped one too.
  std::string release;
  std::cin >> release;
}

/// Grows again and again, until all ranks but the victim are in.
template <class Comm, class Run>
void play_growth_round(const ChaosRound& round, SequenceShape shape, const Run& run) {
  Config config = chaos_config(round);
  config.comm_id = round.address;
  const bool is_newcomer = round.rank >= round.size;
  if (is_newcomer) {
    config.rank = config.size = std::nullopt;
    config.timeout = std::chrono::seconds{60};
    chaos_line("ready");
  }
  Comm comm = is_newcomer ? Comm::join(config) : Comm::from_environment(config);
  if (!is_newcomer) chaos_line("ready");
  shape.batches = 1;
  std::vector<int> ranks;
  const auto is_complete = [&] {
    ranks = comm.all_gather(round.rank);
    const bool has_victim = std::ranges::count(ranks, round.victim) != 0;
    if (!has_victim && comm.size() == round.size + round.newcomers - 1) return true;
    if (has_victim) {
      (void)comm.waiting();
      comm = comm.grow();
    } else if (!succeeds([&] { comm = comm.waiting() > 0 ? comm.grow() : std::move(comm); })) {
      throw std::logic_error{"a grow has failed, although no member has"};
    }
    return false;
  };
  const auto work = [&] {
    while (!is_complete()) std::this_thread::yield();
    shape.seed = round.seed;
    run(comm, shape);
  };
  while (!succeeds(work)) comm = comm.shrink();
  std::string line = "grown";
  for (const int rank : ranks) line += detail::text(" {}", rank);
  chaos_line(line);
  std::cin >> line;
}

/// Compares what the process holds after each round with what it held after its first, in which
/// the C library and CUDA have made what they keep.
class LeakCheck {
 public:
  /// CUDA's own use of the heap keeps growing, so only a host rank can check that.
  explicit LeakCheck(bool checks_heap) : checks_heap_{checks_heap} {}

  void after_round() {
    // A root's thread, and memory that a kernel may still use, outlast their communicator a little.
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds{30};
    Resources held = Resources::now();
    while (held.threads > 0 || has_grown(held)) {
      if (std::chrono::steady_clock::now() > deadline) throw std::runtime_error{describe(held)};
      std::this_thread::sleep_for(std::chrono::milliseconds{5});
      held = Resources::now();
    }
    if (first_) return;
    first_ = held;
    first_heap_ = heap();
  }

 private:
  /// The C library keeps a few hundred bytes for each stack that it caches.
  static constexpr std::size_t heap_slack = 8 << 10;

  [[nodiscard]] std::size_t heap() const {
    const struct mallinfo2 use = ::mallinfo2();
    return checks_heap_ ? use.uordblks + use.hblkhd : 0;
  }

  [[nodiscard]] bool has_grown(const Resources& held) const {
    return first_ && (held.descriptors > first_->descriptors || held.shared_mappings > 0 ||
                      heap() > first_heap_ + heap_slack);
  }

  [[nodiscard]] std::string describe(const Resources& held) const {
    return detail::text(
        "a leak: {} threads, {} shared mappings, {} descriptors ({} at first), {} bytes of heap "
        "({} at first)",
        held.threads, held.shared_mappings, held.descriptors, first_.value_or(held).descriptors,
        heap(), first_heap_);
  }

  bool checks_heap_;
  std::optional<Resources> first_;
  std::size_t first_heap_ = 0;
};

/// Returns the number of rounds.
template <class Comm, class Run>
int play_chaos(const SequenceShape& shape, const Run& run, LeakCheck leaks) {
  int rounds = 0;
  chaos_line("idle");
  for (ChaosRound round; std::cin >> round.seed >> round.rank >> round.size >> round.timeout_ms >>
                         round.odd_batch >> round.last_batch >> round.width >> round.pending >>
                         round.secret >> round.newcomers >> round.victim >> round.address;
       ++rounds) {
    round.newcomers == 0 ? play_chaos_round<Comm>(round, shape, run)
                         : play_growth_round<Comm>(round, shape, run);
    leaks.after_round();
    chaos_line("idle");
  }
  return rounds;
}

}  // namespace ccl::testing
