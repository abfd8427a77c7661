#include <cmath>
#include <cstring>
#include <map>
#include <mutex>
#include <random>
#include <thread>

#include "../support/catch.hpp"
#include "../support/own_ranks.hpp"
#include "../support/skip.hpp"
#include "floats.cuh"

using namespace ccl::testing;
using namespace std::chrono_literals;
using ccl::Errc;
using ccl::detail::text;

namespace {

constexpr float epsilon = 1e-5F;
constexpr std::size_t norm_room = is_emulated ? 1 << 20 : 40 << 20;

struct Shape {
  std::size_t rows;
  std::size_t length;
  /// The buffers begin this many elements past an aligned address.
  std::size_t shift = 0;
  bool in_place = false;
};

/// A row's values depend only on its number, so that shapes of one length can be compared.
template <class T>
std::vector<T> random_rows(int stream, Shape shape) {
  std::vector<T> values(shape.rows * shape.length);
  for (std::size_t row = 0; row < shape.rows; ++row) {
    std::minstd_rand random{static_cast<unsigned>(1000 * row + static_cast<unsigned>(stream) + 1)};
    random.discard(2);
    // Rows of different scales show a sum of squares that went to the wrong row.
    const float scale = static_cast<float>(1 + row % 5) * 0x1p-30F;
    for (std::size_t i = 0; i < shape.length; ++i)
      values[row * shape.length + i] = T{(static_cast<float>(random()) - 0x1p30F) * scale};
  }
  return values;
}

/// One rank's buffers of a call, each followed by a guard.
template <class T>
class NormCall {
 public:
  NormCall(GpuCommunicator& comm, const Workbench& bench, Shape shape)
      : comm_{comm}, bench_{bench}, shape_{shape} {
    in = place(random_rows<T>(comm.rank(), shape));
    residual = place(old_residual_);
    weight = place(weights_);
    out = shape.in_place ? in : place(std::vector<T>(in.size(), T{guard}));
  }

  void run() const {
    comm_.all_reduce_rms_norm(in, residual, weight, out, epsilon, bench_.stream());
  }

  /// Checks both results against doubles, and returns the bytes of each row's.
  [[nodiscard]] std::vector<ccl::Bytes> checked_rows() const {
    const std::vector<T> residuals = download(residual);
    const std::vector<T> outputs = download(out);
    std::vector<double> sums(residuals.size());
    std::vector<double> magnitudes(residuals.size());
    for (int rank = 0; rank <= comm_.size(); ++rank) {
      const std::vector<T> terms =
          rank < comm_.size() ? random_rows<T>(rank, shape_) : old_residual_;
      for (std::size_t i = 0; i < terms.size(); ++i) {
        sums[i] += wide(terms[i]);
        magnitudes[i] += std::abs(wide(terms[i]));
      }
    }
    std::vector<ccl::Bytes> rows;
    for (std::size_t first = 0; first < residuals.size(); first += shape_.length) {
      double squares = 0;
      for (std::size_t i = 0; i < shape_.length; ++i)
        squares += std::pow(wide(residuals[first + i]), 2);
      const double scale = 1 / std::sqrt(squares / static_cast<double>(shape_.length) + epsilon);
      for (std::size_t i = first; i < first + shape_.length; ++i) {
        // The sum and the residual are each rounded to `T`, after a float addition for each rank.
        expect_near("residual", i, residuals[i], sums[i],
                    magnitudes[i] * (2 * rounding + comm_.size() * 0x1p-24));
        const double normed = wide(residuals[i]) * scale * wide(weights_[i - first]);
        expect_near("output", i, outputs[i], normed, std::abs(normed) * (rounding + 0x1p-20));
      }
      ccl::Bytes& bytes = rows.emplace_back(2 * shape_.length * sizeof(T));
      std::memcpy(bytes.data(), &residuals[first], bytes.size() / 2);
      std::memcpy(bytes.data() + bytes.size() / 2, &outputs[first], bytes.size() / 2);
    }
    return rows;
  }

  std::span<T> in, residual, weight, out;

 private:
  static constexpr float guard = 77;
  static constexpr bool is_half = std::is_same_v<T, ccl::float16>;
  static constexpr double rounding = sizeof(T) == 4 ? 0x1p-24 : (is_half ? 0x1p-11 : 0x1p-8);

  static double wide(T value) { return static_cast<float>(value); }

  std::span<T> place(std::vector<T> values) {
    values.push_back(T{guard});
    const std::span<T> placed = bench_.upload(values, used_ + shape_.shift);
    used_ += (values.size() + shape_.shift + 7) / 8 * 8;
    return placed.first(values.size() - 1);
  }

  [[nodiscard]] std::vector<T> download(std::span<T> buffer) const {
    std::vector<T> values = bench_.download(std::span{buffer.data(), buffer.size() + 1});
    expect(wide(values.back()) == guard, "nothing to be written past a buffer");
    values.pop_back();
    return values;
  }

  void expect_near(const char* name, std::size_t index, T got, double wanted, double error) const {
    // The smallest float16 are spaced evenly.
    if (std::abs(wide(got) - wanted) <= error + (is_half ? 0x1p-24 : 0)) return;
    expect(false, text("{} {} of {} x {} on rank {} to be {}, not {}", name, index, shape_.rows,
                       shape_.length, comm_.rank(), wanted, wide(got)));
  }

  GpuCommunicator& comm_;
  const Workbench& bench_;
  Shape shape_;
  std::vector<T> old_residual_ = random_rows<T>(100, shape_);
  std::vector<T> weights_ = random_rows<T>(200, {1, shape_.length});
  std::size_t used_ = 0;
};

/// Remembers the first result of each row, and expects the same bits of all later ones.
class KnownRows {
 public:
  template <class T>
  void run(GpuCommunicator& comm, const Workbench& bench, Shape shape) {
    const NormCall<T> call{comm, bench, shape};
    call.run();
    const std::vector<ccl::Bytes> rows = call.checked_rows();
    const std::lock_guard lock{mutex_};
    for (std::size_t row = 0; row < rows.size(); ++row) {
      const std::string name =
          text("row {} of length {} in {}", row, shape.length, typeid(T).name());
      expect(known_.emplace(name, rows[row]).first->second == rows[row],
             text("the same bits of {} among {} rows", name, shape.rows));
    }
  }

 private:
  std::mutex mutex_;
  std::map<std::string, ccl::Bytes> known_;
};

void expect_kernels(const GpuCommunicator& comm, bool fused) {
  const std::string part = fused ? "rms_norm: one kernel" : "rms_norm: two kernels";
  expect(comm.describe().find(part) != std::string::npos, part + " in\n" + comm.describe());
}

}  // namespace

TEST_CASE(
    "all_reduce_rms_norm is accurate, and gives a row the same bits in any batch and by any "
    "route") {
  CCL_NEEDS_GPU();
  const int ranks = GENERATE(2, 3, 8);
  KnownRows known;
  const auto run = [&](bool fused, const ccl::Config& config, int hosts) {
    const auto body = [&](GpuCommunicator& comm, const Workbench& bench) {
      expect_kernels(comm, fused);
      for (const Shape shape : {Shape{19, 264}, {1, 264}, {4, 264, 1, true}, {0, 264}, {3, 1}})
        known.run<ccl::bfloat16>(comm, bench, shape);
      for (const Shape shape : {Shape{2, 77}, {11, 77, 0, true}})
        known.run<ccl::float16>(comm, bench, shape);
      for (const Shape shape : {Shape{9, 130}, {1, 130, 3}}) known.run<float>(comm, bench, shape);
    };
    run_on_gpus(ranks, norm_room, body, config, hosts);
  };
  ccl::Config pairwise{.p2p_disable = true};
  pairwise.reproducible = true;
  pairwise.reproducible_order = ccl::Order::pairwise;
  CAPTURE(ranks);
  REQUIRE_NOTHROW(run(true, {}, 1));
  if (ranks == 2) REQUIRE_NOTHROW(run(false, {.p2p_disable = true}, 1));
  if (ranks == 3) REQUIRE_NOTHROW(run(false, {.algo = ccl::Algorithm::ring}, 2));
  if (ranks == 8) REQUIRE_NOTHROW(run(false, pairwise, 1));
}

TEST_CASE("all_reduce_rms_norm takes rows of several pieces, and rows longer than a round") {
  CCL_NEEDS_GPU();
  const int ranks = GENERATE(2, 3);
  KnownRows known;
  const auto body = [&](GpuCommunicator& comm, const Workbench& bench) {
    for (const Shape shape : {Shape{5, 2052}, {1, 2052}, {1, 4101}, {3, 8196, 0, true}})
      known.run<float>(comm, bench, shape);
  };
  CAPTURE(ranks);
  REQUIRE_NOTHROW(run_on_gpus(ranks, norm_room, body));
  if (ranks == 2) REQUIRE_NOTHROW(run_on_gpus(ranks, norm_room, body, {.p2p_disable = true}));
}

TEST_CASE("all_reduce_rms_norm is right for random ranks, blocks and shapes") {
  CCL_NEEDS_GPU();
  const char* const given = std::getenv("TEST_SEED");
  const unsigned long seed = given != nullptr ? std::stoul(given) : 0;
  std::mt19937_64 random{seed};
  const int ranks = 2 + static_cast<int>((seed + 5) % 7);
  const int blocks = 1 + static_cast<int>(random() % 5);
  std::vector<Shape> shapes;
  for (const std::size_t longest : {40U, 400U, is_emulated ? 3000U : 20'000U}) {
    const std::size_t length = 1 + random() % longest;
    for (const std::size_t most_rows : {2U, longest > 1000 ? 7U : 30U})
      shapes.push_back({1 + random() % most_rows, length, random() % 2, random() % 2 == 0});
  }
  KnownRows known;
  const auto body = [&](GpuCommunicator& comm, const Workbench& bench) {
    for (const Shape& shape : shapes) known.run<float>(comm, bench, shape);
  };
  CAPTURE(seed, ranks, blocks);
  REQUIRE_NOTHROW(run_on_gpus(ranks, norm_room, body, {.max_ctas = blocks}));
}

TEST_CASE("all_reduce_rms_norm gives the rows of a model the same bits in any batch") {
  CCL_NEEDS_GPU();
  if (is_emulated) CCL_SKIP("the rows are too many for the emulator");
  const int ranks = GENERATE(2, 4, 8);
  KnownRows known;
  const auto body = [&](GpuCommunicator& comm, const Workbench& bench) {
    for (const Shape shape : {Shape{1, 8192}, {1, 4096}, {67, 4096}, {35, 8192}})
      known.run<ccl::bfloat16>(comm, bench, shape);
  };
  CAPTURE(ranks);
  REQUIRE_NOTHROW(run_on_gpus(ranks, norm_room, body, {.max_ctas = 4}));
}

TEST_CASE("all_reduce_rms_norm runs back to back with other calls, in a group and in a graph") {
  CCL_NEEDS_GPU();
  const int ranks = GENERATE(1, 2, 4);
  const auto body = [](GpuCommunicator& comm, const Workbench& bench) {
    constexpr std::size_t length = 40;
    constexpr std::size_t count = 10 * length;
    const std::span<float> in = filled(bench, count, comm.rank() + 1);
    const std::span<float> residual = filled(bench, count, 0, count);
    const std::span<float> out = filled(bench, count, 0, 2 * count);
    const std::span<float> weight = filled(bench, length, 3, 3 * count);
    const std::span<float> other = filled(bench, small, 1, 4 * count);
    const auto calls = [&] {
      comm.all_reduce_rms_norm(in.first(length), residual.first(length), weight, out.first(length),
                               0, bench.stream());
      comm.all_reduce(other, ccl::max, bench.stream());
      comm.all_reduce_rms_norm(in.subspan(length), residual.subspan(length), weight,
                               out.subspan(length), 0, bench.stream());
      comm.barrier(bench.stream());
    };
    const Replay replay = bench.instantiate(bench.capture(calls));
    comm.barrier();
    bench.launch(replay);
    calls();
    ccl::group(calls);
    bench.launch(replay);
    expect_all(bench, residual, 4 * comm.size() * (comm.size() + 1) / 2);
    for (const float value : bench.download(out))
      expect(std::abs(value - 3) < 1e-5F, "3 in the output");
    comm.check();
    comm.barrier();
  };
  CAPTURE(ranks);
  REQUIRE_NOTHROW(run_on_gpus(ranks, norm_room, body));
}

TEST_CASE("no value of all_reduce_rms_norm is mistaken for one that has not arrived") {
  CCL_NEEDS_GPU();
  const auto body = [](GpuCommunicator& comm, const Workbench& bench) {
    constexpr std::size_t length = 8;
    const std::array<std::uint32_t, 3> patterns{0xffffffff, 0x80000000, 0};
    std::vector<float> values(6 * length);
    for (std::size_t i = 0; i < values.size(); ++i)
      values[i] = std::bit_cast<float>(patterns[i / length % 3]);
    for (const std::size_t count : {length, values.size()}) {
      const std::span<float> in = bench.upload(values).first(count);
      const std::span<float> residual = bench.upload(values, 64).first(count);
      comm.all_reduce_rms_norm(in, residual, filled(bench, length, 1, 128), in, 1, bench.stream());
      const std::vector<float> got = bench.download(in);
      for (std::size_t i = 0; i < count; ++i) {
        const std::uint32_t pattern = patterns[i / length % 3];
        expect(i / length % 3 == 0 ? std::isnan(got[i])
                                   : std::bit_cast<std::uint32_t>(got[i]) == pattern,
               text("element {} to keep its kind, not to be {}", i, got[i]));
      }
    }
    comm.check();
  };
  REQUIRE_NOTHROW(run_on_gpus(3, norm_room, body));
}

TEST_CASE("all_reduce_rms_norm refuses wrong arguments, and the communicator stays usable") {
  CCL_NEEDS_GPU();
  REQUIRE_NOTHROW(run_on_gpus(1, norm_room, [](GpuCommunicator& comm, const Workbench& bench) {
    const NormCall<float> good{comm, bench, {3, 8}};
    const auto refused = [&](const char* words, const auto& spoil, float added = epsilon) {
      NormCall<float> call = good;
      spoil(call);
      const ccl::Error error = error_of(comm, bench, [&] {
        comm.all_reduce_rms_norm(call.in, call.residual, call.weight, call.out, added,
                                 bench.stream());
      });
      expect_error(error, Errc::invalid_argument, words);
      expect_error(error, Errc::invalid_argument, "all_reduce_rms_norm: ");
    };
    std::vector<float> on_host(8);
    refused("the weight has 0 elements", [](auto& call) { call.weight = {}; });
    refused("whole rows of 7", [](auto& call) { call.weight = call.weight.first(7); });
    refused("the residual has 8", [](auto& call) { call.residual = call.residual.first(8); });
    refused("the output has 8", [](auto& call) { call.out = call.out.first(8); });
    refused("may share memory", [](auto& call) { call.out = call.residual; });
    refused("may share memory", [](auto& call) { call.weight = call.out.first(8); });
    refused("overlap", [&](auto& call) { call.out = bench.span<float>(24, 1); });
    refused("not pinned", [&](auto& call) { call.weight = on_host; });
    refused("epsilon", [](auto&) {}, -1);
    refused("epsilon", [](auto&) {}, NAN);
    good.run();
    (void)good.checked_rows();
  }));
}

TEST_CASE("a group's transfers may not race with the residual or the weight of a norm") {
  CCL_NEEDS_GPU();
  REQUIRE_NOTHROW(run_on_gpus(1, norm_room, [](GpuCommunicator& comm, const Workbench& bench) {
    const NormCall<float> call{comm, bench, {1, 8}};
    const std::span<float> other = bench.span<float>(8, 1000);
    const auto beside = [&](std::span<float> sent, std::span<float> received) {
      ccl::group([&] {
        call.run();
        comm.send(sent, 0, bench.stream());
        comm.recv(received, 0, bench.stream());
      });
    };
    const auto refused = [&](std::span<float> sent, std::span<float> received) {
      expect_error(error_of(comm, bench, [&] { beside(sent, received); }), Errc::invalid_argument,
                   "two calls in a group overlap");
    };
    refused(call.residual, other);
    refused(other, call.residual);
    refused(other, call.weight);
    beside(call.weight, other);
    (void)call.checked_rows();
  }));
}

TEST_CASE("ranks that disagree on an all_reduce_rms_norm get a mismatch, and no plausible values") {
  CCL_NEEDS_GPU();
  const auto [odd_call, p2p_disable] = GENERATE(
      table<std::string, bool>({{"all_reduce_rms_norm(2 x 32 x float32, epsilon 1e-05)", false},
                                {"all_reduce_rms_norm(4 x 16 x float32, epsilon 0.5)", false},
                                {"all_reduce(64 x float32, sum)", false},
                                {"all_reduce(64 x float32, sum)", true}}));
  const auto body = [&](GpuCommunicator& comm, const Workbench& bench) {
    const auto has = [&](const char* part) {
      return comm.rank() == 1 && odd_call.find(part) != odd_call.npos;
    };
    const NormCall<float> call{comm, bench, has("2 x") ? Shape{2, 32} : Shape{4, 16}};
    comm.barrier();
    const ccl::Error error = error_of(comm, bench, [&] {
      if (has("sum")) return comm.all_reduce(call.in, call.out, ccl::sum, bench.stream());
      comm.all_reduce_rms_norm(call.in, call.residual, call.weight, call.out,
                               has("0.5") ? 0.5F : epsilon, bench.stream());
    });
    expect_error(error, Errc::mismatch, "rank 1 is in device call 1, " + odd_call + " at ");
    expect_error(error, Errc::mismatch, "all_reduce_rms_norm(4 x 16 x float32, epsilon 1e-05) at ");
    expect_poison(bench, call.out);
    if (!has("sum")) expect_poison(bench, call.residual);
  };
  CAPTURE(odd_call, p2p_disable);
  REQUIRE_NOTHROW(run_on_gpus(3, norm_room, body, {.p2p_disable = p2p_disable}));
}

TEST_CASE(
    "an all_reduce_rms_norm that waits ends on a timeout or a departure, and names the rank") {
  CCL_NEEDS_GPU();
  const Errc ending = GENERATE(Errc::timeout, Errc::peer_lost);
  const auto body = [&](GpuCommunicator& comm, const Workbench& bench) {
    const NormCall<float> call{comm, bench, {10, 16}};
    call.run();
    bench.wait();
    comm.barrier();
    if (comm.rank() == 2) {
      while (ending == Errc::timeout && !comm.status()) std::this_thread::sleep_for(10ms);
      return;
    }
    if (ending == Errc::timeout) comm.set_timeout(500ms);
    const ccl::Error error = error_of(comm, bench, [&] {
      for (int i = 0; i < 2; ++i) call.run();
    });
    // Any block may be the first to report, and only the first knows the number of the call.
    expect_error(error, ending, "all_reduce_rms_norm(10 x 16 x float32, epsilon 1e-05) at ");
    expect(error.culprit() == 2, std::string{"rank 2 to be the culprit: "} + error.what());
    expect_poison(bench, call.out);
    expect_poison(bench, call.residual);
  };
  CAPTURE(ending);
  REQUIRE_NOTHROW(run_on_gpus(3, norm_room, body));
}

TEST_CASE("a rank of the test of the norm between processes", "[.][norm_rank]") {
  select_gpu();
  const Workbench bench{norm_room};
  auto comm = GpuCommunicator::from_environment();
  KnownRows known;
  for (const Shape shape : {Shape{1, 264}, {19, 264}})
    REQUIRE_NOTHROW(known.run<ccl::bfloat16>(comm, bench, shape));
  comm.check();
}

TEST_CASE("all_reduce_rms_norm works between processes, also if they take turns on a GPU") {
  CCL_NEEDS_GPU();
  const std::string turns = GENERATE("0", "1");
  for (Process& rank :
       start_ranks("[norm_rank]", 2,
                   {{"CCL_TAKE_TURNS", turns}, {"CUDA_VISIBLE_DEVICES", first_visible_gpu()}})) {
    const auto status = rank.wait();
    CAPTURE(turns, rank.output());
    CHECK(status == 0);
  }
}
