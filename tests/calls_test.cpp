#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <ccl/ccl.hpp>
#include <cstdint>
#include <cstring>
#include <fstream>
#include <span>
#include <string>
#include <thread>
#include <vector>

#include "support/catch.hpp"
#include "support/findings.hpp"
#include "support/internals.hpp"
#include "support/process.hpp"
#include "support/skip.hpp"
#include "support/tour.hpp"
#include "support/watched.hpp"

namespace {

using ccl::Algorithm;
using ccl::Errc;
using ccl::detail::Plan;
using namespace ccl::testing;
using Comm = ccl::Communicator<>;

/// A sum of two ranks' bytes, eight at a time, so none may carry. The library's own reducer, which
/// only ever sees one slice, takes minutes over gigabytes in an unoptimised build.
void add_small_bytes(const void* /*reduction*/, const ccl::detail::ReduceTask& task) {
  using Word [[gnu::may_alias, gnu::aligned(1)]] = std::uint64_t;
  const auto* a = reinterpret_cast<const Word*>(task.operands[0].data);
  const auto* b = reinterpret_cast<const Word*>(task.operands[1].data);
  const Word* const end = a + task.bytes / 8;
  for (Word* sum = reinterpret_cast<Word*>(task.result); a != end;) *sum++ = *a++ + *b++;
}

/// Returns why this machine cannot give a test so much memory, or null if it can.
const char* lack_of_memory([[maybe_unused]] std::uint64_t bytes) {
#if defined(CCL_TEST_SANITIZED)
  return "gigabytes take too long under a sanitizer";
#else
  if (emulator() != nullptr) return "gigabytes take too long under an emulator";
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

/// Reduces and gathers elements of `Size` bytes in place. Every third rank's part is empty.
template <std::size_t Size>
void check_elements_of(Comm& comm, Findings& expect, std::size_t count) {
  using Element = std::array<std::uint8_t, Size>;
  // Only the first and the last byte count, which keeps an unoptimised build quick.
  const auto make = [](std::size_t value) {
    Element element{};
    element.front() = static_cast<std::uint8_t>(value);
    element.back() = static_cast<std::uint8_t>(3 * value);
    return element;
  };
  const auto add = [](Element a, const Element& b) {
    a.front() = static_cast<std::uint8_t>(a.front() + b.front());
    a.back() = static_cast<std::uint8_t>(a.back() + b.back());
    return a;
  };
  const auto rank = static_cast<std::size_t>(comm.rank());
  const auto size = static_cast<std::size_t>(comm.size());
  std::vector<std::size_t> counts;
  std::vector<Element> input;
  std::vector<Element> sums;
  std::size_t own_start = 0;
  for (std::size_t part = 0; part < size; ++part) {
    if (part == rank) own_start = input.size();
    counts.push_back(count * (part % 3));
    for (std::size_t i = 0; i < counts.back(); ++i) {
      sums.push_back(make(size * input.size() + size * (size - 1) / 2));
      input.push_back(make(input.size() + rank));
    }
  }
  std::vector<Element> data = input;
  comm.all_reduce(data, add);
  expect(data == sums, "all_reduce");
  const std::span own = std::span{input}.subspan(own_start, counts[rank]);
  comm.reduce_scatter_v(input, own, counts, add);
  comm.all_gather_v(own, input, counts);
  expect(input == sums, "reduce_scatter_v and all_gather_v");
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
    ccl::detail::Core& core = core_of(comm);
    ccl::detail::HostCall job{{add_small_bytes}};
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
      const auto& engine = core_of(comm).host->engine();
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

TEST_CASE("every collective is right at the smallest and the largest CCL_HOST_CHUNK_SIZE") {
  const int chunk = GENERATE(4 << 10, 256 << 10);
  const Algorithm algorithm = GENERATE(from_range(all_algorithms));
  CAPTURE(chunk, algorithm);
  run_watched(3, {}, {.algo = algorithm, .host_chunk_size = chunk},
              [](WatchedComm& comm, Findings& expect) { tour(comm, expect, {1, 1025, 70001}); });
  CHECK(Watched::traffic.largest_payload <= static_cast<std::size_t>(chunk));
  CHECK(Watched::traffic.largest_payload > static_cast<std::size_t>(chunk) / 4);
}

TEST_CASE("elements of odd and of large sizes are never cut, under every algorithm") {
  const Algorithm algorithm = GENERATE(from_range(all_algorithms));
  for (const int size : {2, 6, 8}) {
    CAPTURE(algorithm, size);
    const auto small = [](Comm& comm, Findings& expect) {
      for (const std::size_t count : {0U, 1U, 70U}) {
        check_elements_of<3>(comm, expect, 11 * count);
        check_elements_of<63>(comm, expect, count);
        check_elements_of<1000>(comm, expect, count / 8);
      }
    };
    check_on_ranks(size, small, {.algo = algorithm, .host_chunk_size = 4 << 10});
    const auto large = [](Comm& comm, Findings& expect) {
      check_elements_of<65536>(comm, expect, 2);
    };
    check_on_ranks(size, large, {.algo = algorithm});
    check_on_ranks(size, large, {.algo = algorithm, .host_chunk_size = 256 << 10});
  }
}

TEST_CASE("a short call that is repeated takes its own buffers, root and factor") {
  const Algorithm algorithm = GENERATE(from_range(all_algorithms));
  CAPTURE(algorithm);
  const auto body = [](Comm& comm, Findings& expect) {
    // The kinds of call grow from a few to more than the plan cache holds.
    for (int turn = 0; turn < 120; ++turn) {
      const std::size_t count = 1 + static_cast<std::size_t>(turn % (1 + turn / 20));
      std::vector<int> in(count, comm.rank() + turn);
      std::vector<int> apart(count);
      std::vector<int>& out = turn % 2 == 0 ? in : apart;
      comm.all_reduce(in, out, ccl::scaled_sum(turn));
      expect(out == std::vector<int>(count, (3 + 3 * turn) * turn));
      std::ranges::fill(in, comm.rank() + turn);
      comm.broadcast(in, out, turn % 3);
      expect(out == std::vector<int>(count, turn % 3 + turn));
    }
  };
  check_on_ranks(3, body, {.algo = algorithm});
}

TEST_CASE("ranks that each repeat a call of their own disagree") {
  check_on_ranks(2, [](Comm& comm, Findings& expect) {
    std::vector<int> one{1};
    std::vector<int> two{1, 1};
    comm.all_reduce(one, ccl::sum);
    comm.all_reduce(two, ccl::sum);
    const auto code =
        code_thrown_by([&] { comm.all_reduce(comm.rank() == 0 ? one : two, ccl::sum); });
    expect(code == Errc::mismatch && one[0] == 2 && two[0] == 2);
  });
}

TEST_CASE("ranks that disagree, and so choose different algorithms, name the odd rank") {
  // With this many ranks, the small calls take algorithms of few hops and the large ones do not.
  constexpr int size = 18;
  const int odd_call = GENERATE(0, 1, 2, 3);
  const auto body = [odd_call](auto& comm, Findings& expect) {
    std::vector<int> values(odd_call == 0 && comm.rank() == 7 ? 1 << 21 : 1024 * size);
    const Ints few = Ints{values}.first(size);
    try {
      if (comm.rank() != 7) {
        comm.all_reduce(few, ccl::sum);
      } else if (odd_call < 2) {
        comm.all_reduce(values, ccl::sum);
      } else if (odd_call == 2) {
        comm.all_gather(few.subspan(7, 1), few);
      } else {
        comm.reduce_scatter(few, few.subspan(7, 1), ccl::sum);
      }
      expect(false, "the call succeeded");
    } catch (const ccl::Error& error) {
      expect(error.code() == Errc::mismatch && error.culprit() == 7, error.what());
    }
  };
  CAPTURE(odd_call);
  check_on_ranks(size, body);
  check_on_ranks<ccl::Tcp>(size, body);
}

TEST_CASE("under every algorithm, a timeout names the rank that never came") {
  const Algorithm algorithm = GENERATE(from_range(all_algorithms));
  CAPTURE(algorithm);
  const auto body = [algorithm](Comm& comm, Findings& expect) {
    std::vector<int> values(6);
    if (comm.rank() == 3) {
      while (!comm.status()) std::this_thread::sleep_for(std::chrono::milliseconds{10});
      return;
    }
    const auto call = [&] {
      // Bruck's algorithm has no all-reduce.
      if (algorithm != ccl::detail::AlgorithmValue::parse("bruck"))
        return comm.all_reduce(values, ccl::sum);
      comm.all_gather(Ints{values}.subspan(static_cast<std::size_t>(comm.rank()), 1), values);
    };
    expect(throws(call, Errc::timeout, {"rank 3"}));
  };
  check_on_ranks(6, body, {.timeout = std::chrono::seconds{1}, .algo = algorithm});
}

TEST_CASE("outputs that outgrow the cache are right, at odd addresses too") {
  const std::size_t count =
      std::max<std::size_t>(ccl::detail::cache_bytes() / 4, 4 << 20) / sizeof(int) + 2;
  const Algorithm algorithm = GENERATE(Algorithm::direct, Algorithm::ring);
  CAPTURE(algorithm);
  const auto body = [count](Comm& comm, Findings& expect) {
    const std::vector<int> in = counting(count, 0);
    std::vector<int> memory(count + 2, -1);
    const Ints out = Ints{memory}.subspan(1, count);
    const auto is_input = [&] { return std::memcmp(out.data(), in.data(), out.size_bytes()) == 0; };
    comm.all_reduce(in, out, ccl::max);
    expect(is_input());
    std::memset(out.data(), 0, out.size_bytes());
    comm.broadcast(in, out, 1);
    expect(is_input() && memory.front() == -1 && memory.back() == -1);
  };
  check_on_ranks(2, body, {.algo = algorithm});
}

TEST_CASE("in gather_v and scatter_v, only the root's counts and whole buffer are looked at") {
  check_on_ranks(3, [](Comm& comm, Findings& expect) {
    const bool is_root = comm.rank() == 1;
    const std::vector<int> counts = is_root ? std::vector{2, 0, 3} : std::vector{-1};
    const std::vector<int> own =
        counting(std::array{2U, 0U, 3U}[static_cast<std::size_t>(comm.rank())], comm.rank());
    std::vector<int> all(is_root ? 5 : 1, -1);
    comm.gather_v(own, all, counts, 1, ccl::async).wait();
    expect(all == (is_root ? std::vector{0, 1, 2, 3, 4} : std::vector{-1}));
    std::vector<int> back(own.size());
    is_root ? comm.scatter_v(all, back, {2, 0, 3}, 1) : comm.scatter_v(all, back, {}, 1);
    expect(back == own);
    if (!is_root) return;
    const auto refuses = [&](Ints in, const std::vector<int>& wrong, const char* words) {
      return throws([&] { comm.gather_v(in, all, wrong, 1); }, Errc::invalid_argument, {words});
    };
    expect(refuses({}, {}, "gather_v: there are 0 counts for 3 ranks"));
    expect(refuses({}, {2, 0, 2}, "must have the sum of the counts: 4"));
    expect(refuses({}, {2, 1, 2}, "must have this rank's count: 1"));
    expect(refuses(Ints{all}.first(1), {2, 1, 2}, "overlap"));
  });
}

TEST_CASE("a part of another size than the root expects is a mismatch, and overruns nothing") {
  const bool gathers = GENERATE(false, true);
  const std::size_t actual = GENERATE(std::size_t{0}, std::size_t{3}, large_count);
  CAPTURE(gathers, actual);
  check_on_ranks(3, [&](Comm& comm, Findings& expect) {
    GuardedMemory memory;
    const Ints all = memory.take(6);
    const Ints own = memory.take(comm.rank() == 1 ? actual : 2);
    const auto call = [&] {
      gathers ? comm.gather_v(own, all, {2, 2, 2}, 2) : comm.scatter_v(all, own, {2, 2, 2}, 2);
      comm.barrier();
    };
    expect(throws(call, Errc::mismatch,
                  {"disagree: rank 1", "_v(2 x int32, root 2)", "calls_test.cpp:"}));
  });
}
