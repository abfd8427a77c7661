#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <fstream>
#include <functional>
#include <list>

#include <memory>

#include <numeric>

#include <span>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include <ccl/ccl.hpp>

#include "support/catch.hpp"
#include "support/findings.hpp"
#include "support/skip.hpp"
#include "support/watched.hpp"

namespace {

using ccl::Algorithm;
using ccl::Errc;
using ccl::detail::Plan;
using namespace ccl::testing;
using Comm = ccl::Communicator<>;
using Ints = std::span<int>;
using Counts = std::vector<std::size_t>;

constexpr std::array all_algorithms{Algorithm::automatic, Algorithm::direct, Algorithm::ring,
                                    Algorithm::tree};

/// Hands out buffers that end at a page which can be neither read nor written.
class GuardedMemory {
 public:
  Ints take(std::size_t count) {
    const auto page = static_cast<std::size_t>(::sysconf(_SC_PAGESIZE));
    const std::size_t usable = ccl::detail::round_up(count * sizeof(int), page);
    auto mapping = ccl::detail::Mapping::anonymous(usable + page);
    if (!mapping) throw ccl::Error{mapping.error()};
    std::byte* const guard = mappings_.emplace_back(std::move(*mapping)).data() + usable;
    if (::mprotect(guard, page, PROT_NONE) != 0) throw ccl::Error{Errc::system, "mprotect failed"};
    return {reinterpret_cast<int*>(guard) - count, count};
  }

 private:
  std::list<ccl::detail::Mapping> mappings_;
};

/// Makes each collective once on one rank, and checks its result. Rank r's input holds
/// `1000003 * (r + 1) + i` at index i.
template <class T>
class Tour {
 public:
  Tour(ccl::Communicator<T>& comm, Findings& expect, std::size_t count, bool in_place)
      : comm_{comm}, expect_{expect}, count_{count}, in_place_{in_place} {}

  void run() {
    whole_buffers();
    gathers();
    scatters();
    exchanges();
    comm_.barrier();
  }

 private:
  static constexpr int rank_step = 1000003;

  static int value(std::size_t rank, std::size_t index) {
    return rank_step * static_cast<int>(rank + 1) + static_cast<int>(index);
  }

  [[nodiscard]] int total(std::size_t index) const {
    const int size = comm_.size();
    return rank_step * size * (size + 1) / 2 + size * static_cast<int>(index);
  }

  static std::size_t sum_before(const Counts& counts, std::size_t end) {
    return std::accumulate(counts.data(), counts.data() + end, std::size_t{0});
  }

  /// Zero for some ranks.
  [[nodiscard]] Counts ragged(std::size_t phase) const {
    Counts counts;
    for (std::size_t peer = 0; peer < size_; ++peer) counts.push_back((peer + phase) % 3 * count_);
    return counts;
  }

  [[nodiscard]] Ints filled(Ints buffer) const {
    std::iota(buffer.data(), buffer.data() + buffer.size(), value(rank_, 0));
    return buffer;
  }

  Ints part_of(Ints whole, std::size_t offset, std::size_t count) {
    return in_place_ ? whole.subspan(offset, count) : memory_.take(count);
  }

  void expect_run(Ints buffer, int first, int step, const char* name) {
    bool right = true;
    for (const int *at = buffer.data(), *end = at + buffer.size(); at != end; first += step) {
      right = *at++ == first && right;
    }
    expect_(right, std::string{name} + " of " + std::to_string(count_) +
                       (in_place_ ? " in place" : " out of place"));
  }

  void whole_buffers() {
    Ints in = filled(memory_.take(count_));
    Ints out = part_of(in, 0, count_);
    comm_.all_reduce(in, out, ccl::sum);
    expect_run(out, total(0), comm_.size(), "all_reduce");

    comm_.reduce(filled(in), is_root_ || in_place_ ? out : Ints{}, ccl::sum, root_);
    if (is_root_) expect_run(out, total(0), comm_.size(), "reduce");
    if (!is_root_ || !in_place_) expect_run(in, value(rank_, 0), 1, "the input of reduce");

    if (in_place_) {
      comm_.broadcast(filled(in), root_);
    } else {
      comm_.broadcast(is_root_ ? filled(in) : Ints{}, Ints{out}, root_);
    }
    expect_run(out, value(size_ / 2, 0), 1, "broadcast");
  }

  void expect_gathered(Ints out, const Counts& counts, const char* name) {
    for (std::size_t peer = 0; peer < size_; ++peer) {
      expect_run(out.subspan(sum_before(counts, peer), counts[peer]), value(peer, 0), 1, name);
    }
  }

  void gathers() {
    Ints out = memory_.take(size_ * count_);
    Ints in = filled(part_of(out, rank_ * count_, count_));
    comm_.all_gather(in, out);
    expect_gathered(out, Counts(size_, count_), "all_gather");

    out = memory_.take(size_ * count_);
    in = filled(part_of(out, rank_ * count_, count_));
    comm_.gather(in, is_root_ || in_place_ ? out : Ints{}, root_);
    if (is_root_) expect_gathered(out, Counts(size_, count_), "gather");

    const Counts counts = ragged(1);
    out = memory_.take(sum_before(counts, size_));
    in = filled(part_of(out, sum_before(counts, rank_), counts[rank_]));
    comm_.all_gather_v(in, out, counts);
    expect_gathered(out, counts, "all_gather_v");
  }

  void scatters() {
    Ints in = filled(memory_.take(size_ * count_));
    Ints out = part_of(in, rank_ * count_, count_);
    comm_.reduce_scatter(in, out, ccl::sum);
    expect_run(out, total(rank_ * count_), comm_.size(), "reduce_scatter");

    comm_.scatter(is_root_ || in_place_ ? filled(in) : Ints{}, Ints{out}, root_);
    expect_run(out, value(size_ / 2, rank_ * count_), 1, "scatter");

    const Counts counts = ragged(2);
    in = filled(memory_.take(sum_before(counts, size_)));
    out = part_of(in, sum_before(counts, rank_), counts[rank_]);
    comm_.reduce_scatter_v(in, out, counts, ccl::sum);
    expect_run(out, total(sum_before(counts, rank_)), comm_.size(), "reduce_scatter_v");
  }

  void exchanges() {
    Ints in = filled(memory_.take(size_ * count_));
    Ints out = part_of(in, 0, in.size());
    comm_.all_to_all(in, out);
    for (std::size_t peer = 0; peer < size_; ++peer) {
      expect_run(out.subspan(peer * count_, count_), value(peer, rank_ * count_), 1, "all_to_all");
    }

    // In place, a pair must send each other equally much.
    const auto sent_by = [this](std::size_t rank) { return ragged(in_place_ ? rank : 2 * rank); };
    const Counts sent = sent_by(rank_);
    Counts received;
    for (std::size_t peer = 0; peer < size_; ++peer) received.push_back(sent_by(peer)[rank_]);
    in = filled(memory_.take(sum_before(sent, size_)));
    out = part_of(in, 0, sum_before(received, size_));
    comm_.all_to_all_v(in, sent, out, received);
    for (std::size_t peer = 0; peer < size_; ++peer) {
      expect_run(out.subspan(sum_before(received, peer), received[peer]),
                 value(peer, sum_before(sent_by(peer), rank_)), 1, "all_to_all_v");
    }
  }

  ccl::Communicator<T>& comm_;
  Findings& expect_;
  std::size_t count_;
  bool in_place_;
  std::size_t rank_ = static_cast<std::size_t>(comm_.rank());
  std::size_t size_ = static_cast<std::size_t>(comm_.size());
  int root_ = comm_.size() / 2;
  bool is_root_ = comm_.rank() == root_;
  GuardedMemory memory_;
};

template <class T>
void tour(ccl::Communicator<T>& comm, Findings& expect, std::initializer_list<std::size_t> counts) {
  for (const std::size_t count : counts) {
    for (const bool in_place : {false, true}) Tour<T>{comm, expect, count, in_place}.run();
  }
}

/// Makes calls that every one of three ranks must refuse.
void make_bad_calls(WatchedComm& comm, Findings& expect) {
  std::array<int, 32> memory{};
  std::iota(memory.begin(), memory.end(), comm.rank());
  const auto before = memory;
  const auto at = [&](std::size_t offset, std::size_t count) {
    return Ints{memory}.subspan(offset, count);
  };
  const auto in = [&](std::size_t count) { return at(0, count); };
  const auto out = [&](std::size_t count) { return at(16, count); };
  const auto refused = [&](const std::function<void()>& call, int line = __builtin_LINE()) {
    expect(code_thrown_by(call) == Errc::invalid_argument && memory == before, "", line);
  };

  refused([&] { comm.all_reduce(in(4), out(3), ccl::sum); });
  refused([&] { comm.all_reduce(in(4), out(0), ccl::sum); });
  refused([&] { comm.reduce(in(4), out(5), ccl::sum, 0); });
  refused([&] { comm.reduce(in(4), out(0), ccl::sum, comm.rank()); });
  refused([&] { comm.broadcast(in(3), out(4), 1); });
  refused([&] { comm.broadcast(in(0), out(4), comm.rank()); });
  refused([&] { comm.all_gather(in(2), out(7)); });
  refused([&] { comm.gather(in(2), out(4), 0); });
  refused([&] { comm.reduce_scatter(in(7), out(2), ccl::sum); });
  refused([&] { comm.scatter(in(5), out(2), 2); });
  refused([&] { comm.all_to_all(in(4), out(4)); });
  refused([&] { comm.all_to_all(in(6), out(3)); });
  refused([&] { comm.all_reduce(Ints{static_cast<int*>(nullptr), 4}, out(4), ccl::sum); });

  for (const int rank : {-1, 3, 1 << 30}) {
    refused([&] { comm.reduce(in(4), out(4), ccl::sum, rank); });
    refused([&] { comm.broadcast(in(0), rank); });
    refused([&] { comm.gather(in(2), out(6), rank); });
    refused([&] { comm.scatter(in(6), out(2), rank); });
    refused([&] { comm.send(in(2), rank); });
    refused([&] { comm.recv(out(2), rank); });
  }

  using Signed = std::vector<std::int64_t>;
  constexpr std::int64_t huge = INT64_MAX;
  const Signed twos{2, 2, 2};
  // The last one's sum wraps round to 6.
  for (const Signed& counts : {Signed{}, Signed{3, 3}, Signed{2, 2, 2, 0}, Signed{2, 2, 3},
                               Signed{4, -2, 4}, Signed{huge, huge, 8}}) {
    refused([&] { comm.all_gather_v(in(2), out(6), counts); });
    refused([&] { comm.reduce_scatter_v(in(6), out(2), counts, ccl::sum); });
    refused([&] { comm.all_to_all_v(in(6), counts, out(6), twos); });
    refused([&] { comm.all_to_all_v(in(6), twos, out(6), counts); });
  }
  refused([&] { comm.all_gather_v(in(1), out(6), twos); });
  refused([&] { comm.reduce_scatter_v(in(6), out(3), twos, ccl::sum); });
  const Signed ones{1, 1, 1};
  refused([&] { comm.all_to_all_v(in(6), twos, out(3), ones); });

  refused([&] { comm.all_reduce(in(4), at(3, 4), ccl::sum); });
  refused([&] { comm.all_reduce(at(1, 4), in(4), ccl::sum); });
  refused([&] { comm.reduce(in(4), at(1, 4), ccl::sum, 0); });
  refused([&] { comm.broadcast(in(4), at(1, 4), 0); });
  refused([&] { comm.all_to_all(in(6), at(2, 6)); });
  const std::size_t next_part = static_cast<std::size_t>(comm.rank() + 1) % 3 * 2;
  refused([&] { comm.all_gather(at(next_part, 2), in(6)); });
  refused([&] { comm.gather(at(next_part, 2), in(6), 0); });
  refused([&] { comm.reduce_scatter(in(6), at(next_part, 2), ccl::sum); });
  refused([&] { comm.scatter(in(6), at(1, 2), 0); });
  refused([&] { comm.all_gather_v(at(next_part, 2), in(6), twos); });
  refused([&] { comm.reduce_scatter_v(in(6), at(1, 2), twos, ccl::sum); });
  Signed uneven{1, 2, 3};
  std::swap(uneven[1], uneven[static_cast<std::size_t>(comm.rank())]);
  refused([&] { comm.all_to_all_v(in(6), twos, in(6), std::as_const(uneven)); });
}

std::vector<int> counting(std::size_t count, int first) {
  std::vector<int> values(count);
  std::iota(values.data(), values.data() + count, first);
  return values;
}

/// More than a link holds.
constexpr std::size_t large_count = 300001;

/// A sum of two ranks' bytes, eight at a time, so none may carry. The library's own fold, which
/// only ever sees one slice, takes minutes over gigabytes in an unoptimised build.
void add_small_bytes(const void* /*fold*/, const ccl::detail::FoldTask& task) {
  using Word [[gnu::may_alias, gnu::aligned(1)]] = std::uint64_t;
  const auto* a = reinterpret_cast<const Word*>(task.operands[0].data);
  const auto* b = reinterpret_cast<const Word*>(task.operands[1].data);
  const Word* const end = a + task.bytes / 8;
  for (Word* sum = reinterpret_cast<Word*>(task.result); a != end;) *sum++ = *a++ + *b++;
}

/// Why this machine cannot give a test so much memory, or null.
const char* lack_of_memory([[maybe_unused]] std::uint64_t bytes) {
#if defined(CCL_TEST_SANITIZED)
  return "gigabytes take too long under a sanitizer";
#else
  std::uint64_t available = 0;
  std::ifstream info{"/proc/meminfo"};
  for (std::string word; info >> word;) {
    if (word == "MemAvailable:" && info >> available) available *= 1024;
  }
  for (const char* path :
       {"/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"}) {
    if (std::uint64_t limit = 0; std::ifstream{path} >> limit)
      available = std::min(available, limit);
  }
  return available < bytes ? "too little free memory" : nullptr;
#endif
}

}  // namespace

TEST_CASE("every collective is right in place and out of place, up to a guard page") {
  const Algorithm algorithm = GENERATE(from_range(all_algorithms));
  for (const int size : {1, 2, 3, 5}) {
    CAPTURE(algorithm, size);
    check_on_ranks(
        size, [](Comm& comm, Findings& expect) { tour(comm, expect, {0, 1, 2, 37, 1031, 17001}); },
        {.algo = algorithm});
  }
}

TEST_CASE("bad arguments are refused with nothing sent or written") {
  const Plan plan{{{0, 1, 2}}};
  run_with_plan(plan, Algorithm::automatic, make_bad_calls);
  CHECK(Watched::traffic.messages == 0);
  run_with_plan(plan, Algorithm::automatic, [](WatchedComm& comm, Findings& expect) {
    // They do not count as calls, so it does no harm if only one rank makes them.
    if (comm.rank() == 1) make_bad_calls(comm, expect);
    tour(comm, expect, {5});
  });
}

TEST_CASE("buffers that touch do not overlap, and one that only the root uses may be null") {
  check_on_ranks(2, [](Comm& comm, Findings& expect) {
    std::array<int, 4> memory{1, 2, 0, 0};
    const Ints all{memory};
    comm.all_reduce(all.first(2), all.last(2), ccl::sum);
    expect(memory == std::array{1, 2, 2, 4});
    comm.reduce(all.last(2), Ints{comm.rank() == 0 ? memory.data() : nullptr, 2}, ccl::sum, 0);
    expect(memory[1] == (comm.rank() == 0 ? 8 : 2));
  });
}

TEST_CASE("sends arrive in order, whatever their length") {
  check_on_ranks(2, [](Comm& comm, Findings& expect) {
    for (const int sender : {0, 1}) {
      for (int turn = 0; turn < 24; ++turn) {
        const std::size_t count = turn == 7 ? large_count : static_cast<std::size_t>(turn % 6);
        std::vector<int> values = counting(count, comm.rank() == sender ? turn : -1);
        if (comm.rank() == sender) {
          comm.send(values, 1 - sender);
        } else {
          comm.recv(values, sender);
        }
        expect(values == counting(count, turn));
      }
    }
  });
}

TEST_CASE("a rank sends to itself") {
  const int size = GENERATE(1, 2);
  check_on_ranks(size, [](Comm& comm, Findings& expect) {
    for (const std::size_t count : {std::size_t{0}, std::size_t{3}, large_count}) {
      std::vector<int> sent = counting(count, comm.rank() + 1);
      std::vector<int> received(count);
      ccl::group([&] {
        comm.recv(received, comm.rank());
        comm.send(sent, comm.rank());
      });
      expect(received == sent);
    }
  });
}

TEST_CASE("a send and a recv that differ are a mismatch, and nothing is written") {
  const std::size_t sent_count = GENERATE(0U, 3U, 4U, 5U);
  CAPTURE(sent_count);
  check_on_ranks(2, [&](Comm& comm, Findings& expect) {
    std::vector<int> received(4, -1);
    const auto code = code_thrown_by([&] {
      std::vector<int> ints(sent_count);
      std::vector<float> floats(sent_count);
      if (comm.rank() == 1) return comm.recv(received, 0);
      sent_count == received.size() ? comm.send(floats, 1) : comm.send(ints, 1);
      // The sender's part may be done, so it learns at its next call.
      comm.barrier();
    });
    expect(code == Errc::mismatch && comm.status() == Errc::mismatch);
    expect(received == std::vector<int>(4, -1));
  });
}

TEST_CASE("pending sends and receives hold up neither collectives nor each other") {
  check_on_ranks(3, [](Comm& comm, Findings& expect) {
    std::vector<int> large = counting(large_count, comm.rank());
    std::vector<int> small = counting(2, comm.rank());
    ccl::Request pending;
    if (comm.rank() == 0) pending = comm.send(large, 1, ccl::async);
    if (comm.rank() == 2) pending = comm.recv(large, 1, ccl::async);
    if (comm.rank() == 0) comm.send(small, 2);
    if (comm.rank() == 2) comm.recv(small, 0);
    expect(small[0] == comm.rank() % 2);
    expect(pending.test() == (comm.rank() == 1));
    tour(comm, expect, {9});
    if (comm.rank() == 1) {
      comm.recv(large, 0);
      comm.send(large, 2);
    }
    pending.wait();
    expect(large == counting(large_count, 0));
  });
}

TEST_CASE("no rank leaves a barrier before the last has come") {
  const Algorithm algorithm = GENERATE(from_range(all_algorithms));
  CAPTURE(algorithm);
  std::atomic<int> arrivals{0};
  const auto body = [&](Comm& comm, Findings& expect) {
    for (int late = 0; late < comm.size(); ++late) {
      if (comm.rank() == late) std::this_thread::sleep_for(std::chrono::milliseconds{10});
      ++arrivals;
      comm.barrier();
      expect(arrivals >= (late + 1) * comm.size());
    }
  };
  check_on_ranks(6, body, {.algo = algorithm});
}

TEST_CASE("all_reduce of a value returns the result") {
  check_on_ranks(3, [](Comm& comm, Findings& expect) {
    const int own = comm.rank() + 1;
    expect(comm.all_reduce(own, ccl::sum) == 6);
    expect(comm.all_reduce(own == 2, ccl::logical_or));
    const auto code =
        code_thrown_by([&] { ccl::group([&] { (void)comm.all_reduce(1, ccl::sum); }); });
    expect(code == Errc::invalid_argument);
    expect(comm.all_reduce(1, ccl::sum) == 3);
  });
}

TEST_CASE("an empty communicator refuses every call") {
  std::vector<Comm> ranks = Comm::create_all({0});
  Comm taken = std::move(ranks[0]);
  CHECK(taken.all_reduce(7, ccl::sum) == 7);
  ranks.emplace_back();
  ranks.push_back(taken.split(-1, 0));
  std::vector<int> values(1);
  const Counts counts{1};
  for (Comm& comm : ranks) {
    CHECK_FALSE(comm);
    CHECK(comm.rank() == -1);
    CHECK(comm.size() == 0);
    CHECK(comm.describe() == "an empty communicator\n");
    comm.abort();
    CHECK(comm.status() == Errc::invalid_argument);
    const std::vector<std::function<void()>> calls{
        [&] { comm.check(); },
        [&] { comm.barrier(); },
        [&] { comm.all_reduce(values, ccl::sum); },
        [&] { comm.all_gather_v(values, values, counts); },
        [&] { (void)comm.send(values, 0, ccl::async); },
        [&] { (void)comm.split(0, 0); },
        [&] { (void)comm.register_buffer(values); }};
    for (const auto& call : calls) CHECK(code_thrown_by(call) == Errc::invalid_argument);
  }
}

TEST_CASE("a count above 2^32 is broadcast and reduced to its last element") {
  constexpr std::size_t count = (std::size_t{1} << 32) + 4104;
  if (const char* reason = lack_of_memory(3 * count)) CCL_SKIP(reason);
  check_on_ranks(2, [](Comm& comm, Findings& expect) {
    auto mapping = ccl::detail::Mapping::anonymous(count);
    if (!mapping) throw ccl::Error{mapping.error()};
    (void)::madvise(mapping->data(), count, MADV_HUGEPAGE);
    std::span<std::uint8_t> values{reinterpret_cast<std::uint8_t*>(mapping->data()), count};
    // Blocks of a prime length, so that an offset cut to 32 bits lands on another value.
    constexpr std::size_t block = 1000003;
    const auto length_at = [&](std::size_t at) { return std::min(std::size_t{block}, count - at); };
    const auto value_at = [](std::size_t at) { return static_cast<int>(at / block % 101 + 1); };
    for (std::size_t at = 0; at < count && comm.rank() == 0; at += block) {
      std::memset(&values[at], value_at(at), length_at(at));
    }
    comm.broadcast(values, 0);

    const ccl::detail::Buffer buffer{values.data(), count};
    ccl::detail::Arguments sum{.collective = ccl::detail::Collective::all_reduce,
                               .input = buffer,
                               .output = buffer,
                               .op = ccl::detail::OpCode::sum};
    ccl::detail::Core& core = ccl::detail::CommunicatorAccess::core(comm);
    ccl::detail::HostJob job{.call = {}, .reducer = {add_small_bytes}};
    expect(!core.admit(sum, false, job.call));
    core.host->run(job);
    expect(!job.error);

    std::vector<std::uint8_t> expected(block);
    for (std::size_t at = 0; at < count; at += block) {
      std::memset(expected.data(), 2 * value_at(at), block);
      expect(std::memcmp(&values[at], expected.data(), length_at(at)) == 0);
    }
  });
}

TEST_CASE("counts of calls and of messages wrap round unnoticed") {
  Plan plan{{{0, 1, 2}}};
  plan.first_count = GENERATE(0xffffffffU, 0xfffffffaU, 0x7ffffffaU);
  for (const Algorithm algorithm : {Algorithm::direct, Algorithm::ring, Algorithm::tree}) {
    CAPTURE(plan.first_count, algorithm);
    run_with_plan(plan, algorithm, [&](WatchedComm& comm, Findings& expect) {
      // The links are full as their counters wrap.
      std::vector<int> values = counting(large_count, comm.rank());
      comm.broadcast(values, 0);
      expect(values == counting(large_count, 0));
      tour(comm, expect, {3});
      const auto& engine = ccl::detail::CommunicatorAccess::core(comm).host->engine();
      expect(engine.completed_calls() == plan.first_count + 1 + 2 * 12);
    });
  }
}

TEST_CASE("every collective is right under a shuffled plan of two channels") {
  const Algorithm algorithm = GENERATE(from_range(all_algorithms));
  CAPTURE(algorithm);
  run_with_plan(shuffled_plan(), algorithm, [](WatchedComm& comm, Findings& expect) {
    tour(comm, expect, {0, 3, 1031, 33001});
  });
}
