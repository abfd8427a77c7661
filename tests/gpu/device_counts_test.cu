#include <numeric>
#include <random>

#include "../support/catch.hpp"
#include "../support/skip.hpp"
#include "floats.cuh"

using namespace ccl::testing;

namespace {

constexpr int untouched = -1;

/// One rank's buffers. The counts are of two types, as they may be.
struct Exchange {
  Exchange(const GpuCommunicator& comm, const Workbench& own, std::size_t capacity)
      : rank{comm.rank()},
        ranks{comm.size()},
        bench{own},
        out_counts{bench.span<std::int64_t>(static_cast<std::size_t>(ranks))},
        in_counts{bench.span<int>(out_counts.size(), 2 * out_counts.size())},
        in{bench.span<float>(capacity, 3 * out_counts.size())},
        out{bench.span<float>(capacity, 3 * out_counts.size() + capacity)} {}

  static std::size_t bytes_for(int ranks, std::size_t capacity) {
    return (3 * static_cast<std::size_t>(ranks) + 2 * capacity) * sizeof(float);
  }

  void call(GpuCommunicator& comm) const {
    comm.all_to_all_v(in, ccl::on_device(in_counts), out, ccl::on_device(out_counts),
                      bench.stream());
  }

  /// `count(from, to)` says how much one rank sends another.
  template <class Count>
  void prepare(const Count& count) const {
    std::vector<int> counts;
    std::vector<float> data;
    for (int to = 0; to < ranks; ++to) append(data, rank, to, counts.emplace_back(count(rank, to)));
    bench.upload(counts, 2 * counts.size());
    data.resize(in.size());
    data.resize(2 * in.size(), untouched);
    bench.upload(data, 3 * counts.size());
  }

  template <class Count>
  void check(const Count& count) const {
    std::vector<std::int64_t> counts;
    std::vector<float> data;
    for (int from = 0; from < ranks; ++from) {
      counts.push_back(count(from, rank));
      append(data, from, rank, count(from, rank));
    }
    data.resize(out.size(), untouched);
    expect(bench.download(out_counts) == counts, "the senders' counts");
    expect(bench.download(out) == data, "the senders' parts, and nothing after them");
  }

  static void append(std::vector<float>& data, int from, int to, int count) {
    data.resize(data.size() + static_cast<std::size_t>(std::max(count, 0)));
    std::iota(data.end() - std::max(count, 0), data.end(), static_cast<float>(from * 41 + to));
  }

  int rank;
  int ranks;
  const Workbench& bench;
  std::span<std::int64_t> out_counts;
  std::span<int> in_counts;
  std::span<float> in;
  std::span<float> out;
};

/// A quarter of the parts are empty, and the others have up to `most` elements.
auto random_counts(int most) {
  return [most](int from, int to) {
    std::mt19937 random{static_cast<unsigned>(most + from * 1000 + to)};
    return random() % 4 == 0 ? 0 : static_cast<int>(random() % static_cast<unsigned>(most + 1));
  };
}

void replay_with_new_counts(int ranks, int most, const ccl::Config& config, int hosts = 1) {
  const auto capacity = static_cast<std::size_t>(ranks) * static_cast<std::size_t>(most);
  const auto body = [&](GpuCommunicator& comm, const Workbench& bench) {
    const Exchange exchange{comm, bench, capacity};
    const Replay replay = bench.instantiate(bench.capture([&] { exchange.call(comm); }));
    const auto run = [&](const auto& count) {
      exchange.prepare(count);
      comm.barrier();
      bench.launch(replay);
      exchange.check(count);
    };
    for (const int limit : {most, 0, 7}) run(random_counts(limit));
    // Only one pair needs many rounds.
    run([&](int from, int to) { return from == 0 && to == ranks - 1 ? 2 * most : 0; });
    comm.synchronize();
  };
  CAPTURE(ranks, hosts);
  CHECK_NOTHROW(run_on_gpus(ranks, Exchange::bytes_for(ranks, capacity), body, config, hosts));
}

/// Rank 1 makes the mistake, in a call with five elements for each pair.
template <class Mistake>
void expect_mismatch(std::string_view words, const Mistake& mistake) {
  const auto body = [&](GpuCommunicator& comm, const Workbench& bench) {
    Exchange exchange{comm, bench, 20};
    exchange.prepare([](int, int) { return 5; });
    const std::span<float> whole = exchange.out;
    exchange.out = whole.first(15);
    comm.barrier();
    const ccl::Error error = error_of(
        comm, bench, [&] { comm.rank() == 1 ? mistake(comm, exchange) : exchange.call(comm); });
    expect_error(error, ccl::Errc::mismatch, words);
    expect_error(error, ccl::Errc::mismatch, "device_counts_test.cu:");
    expect(error.culprit() == 1, "rank 1 to be named");
    expect_poison(bench, exchange.out);
    expect_all(bench, whole.subspan(exchange.out.size()), untouched);
  };
  CHECK_NOTHROW(run_on_gpus(3, Exchange::bytes_for(3, 20), body, {.max_ctas = 2}));
}

}  // namespace

TEST_CASE("a graph replays all_to_all_v with the counts that are on the device then") {
  CCL_NEEDS_GPU();
  replay_with_new_counts(4, is_emulated ? 20'000 : 1'000'000, {});
  replay_with_new_counts(3, 20'000, {.max_ctas = 2}, 2);
}

TEST_CASE("counts on the device serve more ranks than a warp has threads") {
  CCL_NEEDS_GPU();
  const auto body = [](GpuCommunicator& comm, const Workbench& bench) {
    const Exchange exchange{comm, bench, 300};
    exchange.prepare(random_counts(8));
    comm.barrier();
    exchange.call(comm);
    comm.barrier();
    exchange.check(random_counts(8));
  };
  if (!is_emulated) CCL_SKIP("so many ranks on one GPU would share its hardware queues");
  CHECK_NOTHROW(run_on_gpus(33, Exchange::bytes_for(33, 300), body, {.max_ctas = 2}));
}

TEST_CASE("counts on the device that do not fit name their rank") {
  CCL_NEEDS_GPU();
  expect_mismatch("is sent 15 elements, but its output holds only 14", [](GpuCommunicator& comm,
                                                                          Exchange& exchange) {
    exchange.out = exchange.out.first(14);
    exchange.call(comm);
    expect(exchange.bench.download(exchange.out_counts) == std::vector<std::int64_t>(3),
           "counts of 0");
  });
  for (const int wrong : {-1, 11}) {
    expect_mismatch("the 20 elements of its input", [&](GpuCommunicator& comm, Exchange& exchange) {
      exchange.prepare([&](int, int to) { return to == 2 ? wrong : 5; });
      exchange.call(comm);
    });
  }
  expect_mismatch("counts on the device", [](GpuCommunicator& comm, Exchange& exchange) {
    const std::vector<int> counts(3, 5);
    comm.all_to_all_v(exchange.in.first(15), counts, exchange.out, counts, exchange.bench.stream());
  });
}

TEST_CASE("wrong buffers for counts on the device are refused, and a group takes right ones") {
  CCL_NEEDS_GPU();
  const auto body = [](GpuCommunicator& comm, const Workbench& bench) {
    const Exchange right{comm, bench, 20};
    const auto expect_refusal = [&](std::string_view words, const auto& spoil) {
      Exchange wrong = right;
      spoil(wrong);
      expect_error(error_of(comm, bench, [&] { wrong.call(comm); }), ccl::Errc::invalid_argument,
                   words);
    };
    std::vector<int> on_host(1);
    expect_refusal("2 counts for 1 ranks", [&](Exchange& e) { e.in_counts = bench.span<int>(2); });
    expect_refusal("on the host and not pinned", [&](Exchange& e) { e.in_counts = on_host; });
    expect_refusal("its counts overlap", [&](Exchange& e) { e.in_counts = bench.span<int>(1); });
    expect_refusal("cannot work in place", [](Exchange& e) { e.out = e.in; });
    for (int* counts : {right.in_counts.data(), reinterpret_cast<int*>(right.out_counts.data())}) {
      const auto calls = [&] {
        right.call(comm);
        comm.send(bench.span<int>(1, 3), 0, bench.stream());
        comm.recv(std::span{counts, 1}, 0, bench.stream());
      };
      expect_error(error_of(comm, bench, [&] { ccl::group(calls); }), ccl::Errc::invalid_argument,
                   "two calls in a group overlap");
    }
    const auto five = [](int, int) { return 5; };
    right.prepare(five);
    ccl::group([&] {
      for (int call = 0; call < 4; ++call) right.call(comm);
    });
    right.check(five);
  };
  CHECK_NOTHROW(run_on_gpus(1, Exchange::bytes_for(1, 20), body));
}
