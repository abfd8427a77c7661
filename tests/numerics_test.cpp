#include <algorithm>
#include <array>
#include <bit>
#include <cfenv>
#include <cmath>
#include <complex>
#include <cstdint>

#include <functional>
#include <limits>
#include <memory>

#include <span>
#include <string>
#include <vector>

#include <ccl/ccl.hpp>

#include "support/catch.hpp"
#include "support/findings.hpp"
#include "support/tour.hpp"

namespace {

using ccl::Algorithm;
using namespace ccl::testing;
using Comm = ccl::Communicator<>;

template <class T>
using Limits = std::numeric_limits<T>;

/// Long enough for every rank to own a part, and for the trees to split it.
template <class T, class Op>
bool reduces_to(Comm& comm, T own, Op op, T expected) {
  std::vector<T> values(4200 / sizeof(T), own);
  std::span<T> view{values};
  comm.all_reduce(view, op);
  return std::all_of(values.begin(), values.end(), [&](T value) { return value == expected; });
}

struct Best {
  float score;
  int rank;
};

struct ArgMax {
  Best operator()(const Best& a, const Best& b) const {
    return b.score > a.score || (b.score == a.score && b.rank < a.rank) ? b : a;
  }
};

/// Its size divides neither a vector nor a cache line.
class Residues {
 public:
  explicit Residues(int value) : values_{value, value + 1, value + 2} {}
  bool operator==(const Residues&) const = default;

  [[nodiscard]] Residues plus(const Residues& other, int modulus) const {
    Residues total = *this;
    for (std::size_t i = 0; i < values_.size(); ++i) {
      total.values_[i] = (values_[i] + other.values_[i]) % modulus;
    }
    return total;
  }

 private:
  std::array<int, 3> values_;
};

class ModularSum {
 public:
  explicit ModularSum(int modulus) : modulus_{modulus} {}
  Residues operator()(const Residues& a, const Residues& b) const { return a.plus(b, modulus_); }

 private:
  int modulus_;
};

template <class T, class Op>
constexpr bool fits = ccl::reducible<T, Op>;

}  // namespace

TEST_CASE("narrow floats are rounded once under direct and CCL_REPRODUCIBLE") {
  // Rounded at each hop, the large value would swallow every 1.
  const auto body = [](Comm& comm, Findings& expect) {
    const bool first = comm.rank() == 0;
    expect(reduces_to<ccl::float16>(comm, first ? 2048.0F : 1.0F, ccl::sum, 2052.0F));
    expect(reduces_to<ccl::bfloat16>(comm, first ? 256.0F : 1.0F, ccl::sum, 260.0F));
    expect(reduces_to<ccl::float8_e4m3>(comm, first ? 16.0F : 1.0F, ccl::sum, 20.0F));
    expect(reduces_to<ccl::float8_e5m2>(comm, first ? 8.0F : 1.0F, ccl::sum, 12.0F));
  };
  check_on_ranks(5, body, {.algo = Algorithm::direct});
  check_on_ranks(5, body, {.algo = Algorithm::ring, .reproducible = true});
}

TEST_CASE("avg does not overflow where the mean fits") {
  const auto body = [](Comm& comm, Findings& expect) {
    const auto keeps = [&](auto value) { return reduces_to(comm, value, ccl::avg, value); };
    expect(keeps(Limits<std::int8_t>::min()));
    expect(keeps(Limits<std::uint8_t>::max()));
    expect(keeps(Limits<std::int32_t>::max()));
    expect(keeps(Limits<std::int64_t>::min()));
    expect(keeps(Limits<std::uint64_t>::max()));
    // A mean of floats may be rounded, but must stay near and finite.
    const auto stays_near = [&](auto largest, double tolerance) {
      return std::abs(static_cast<double>(comm.all_reduce(largest, ccl::avg)) / largest - 1) <=
             tolerance;
    };
    expect(stays_near(Limits<float>::max(), 0x1p-22));
    expect(stays_near(Limits<double>::lowest(), 0x1p-51));
    expect(stays_near(ccl::float16{65504.0F}, 0x1p-9));
    expect(stays_near(ccl::bfloat16{0x1.fep127F}, 0x1p-6));
    expect(stays_near(ccl::float8_e4m3{448.0F}, 0x1p-2));
    expect(std::isinf(comm.all_reduce(comm.rank() == 0 ? HUGE_VALF : 1.0F, ccl::avg)));
  };
  for (const Algorithm algorithm : all_algorithms) {
    for (const int size : {1, 2, 3, 7, 8}) {
      CAPTURE(algorithm, size);
      check_on_ranks(size, body, {.algo = algorithm});
    }
  }
}

TEST_CASE("avg does not underflow, whatever stands beside the tiny values") {
  const auto body = [](Comm& comm, Findings& expect) {
    const auto keeps = [&]<class T>(T tiny, T huge) {
      std::vector<T> values(4200 / sizeof(T), tiny);
      values[1] = huge;
      const std::vector<T> before = values;
      comm.all_reduce(values, ccl::avg);
      return values == before;
    };
    expect(keeps(Limits<float>::denorm_min(), 0x1p127F));
    expect(keeps(-3 * Limits<double>::denorm_min(), -0x1p1023));
    expect(keeps(std::complex{Limits<float>::denorm_min(), 1.0F}, std::complex{0x1p127F, 0x1p64F}));
    expect(keeps(ccl::bfloat16{0x1p-133F}, ccl::bfloat16{0x1p127F}));
    expect(keeps(ccl::float16{0x1p-24F}, ccl::float16{65504.0F}));
    expect(keeps(ccl::float16{0x3ffp-24F}, ccl::float16{1.0F}));
    expect(keeps(ccl::float8_e4m3{0x1p-9F}, ccl::float8_e4m3{448.0F}));
    expect(keeps(ccl::float8_e5m2{0x1p-16F}, ccl::float8_e5m2{57344.0F}));
  };
  for (const Algorithm algorithm : all_algorithms) {
    for (const int size : {3, 4, 8}) {
      CAPTURE(algorithm, size);
      check_on_ranks(size, body, {.algo = algorithm});
    }
  }
}

TEST_CASE("avg is right at every magnitude, where partial sums travel") {
  const auto body = [](Comm& comm, Findings& expect) {
    const auto check = [&]<class T>(T) {
      std::vector<T> means{64 * Limits<T>::denorm_min()};
      while (std::abs(means.back()) < Limits<T>::max() / 3)
        means.push_back(means.back() * T{-1.25});
      std::vector<T> values = means;
      for (T& value : values) value += value / 4 * static_cast<T>(comm.rank() - 2);
      comm.all_reduce(values, ccl::avg);
      return std::ranges::equal(values, means, [](T value, T mean) {
        return std::abs(value - mean) <= 4 * Limits<T>::epsilon() * std::abs(mean);
      });
    };
    expect(check(float{}));
    expect(check(double{}));
  };
  check_on_ranks(5, body, {.algo = Algorithm::ring});
  check_on_ranks(5, body, {.algo = Algorithm::tree});
}

TEST_CASE("reduce and reduce_scatter weight, average and finish as all_reduce does") {
  const auto body = [](Comm& comm, Findings& expect) {
    const int size = comm.size();
    const auto check = [&](auto own, auto op, decltype(own) expected) {
      using Values = std::vector<decltype(own)>;
      const Values in(1500 * static_cast<std::size_t>(size), own);
      Values part(1500);
      Values whole(in.size());
      comm.reduce_scatter(in, part, op);
      comm.reduce(in, whole, op, size - 1);
      return part == Values(part.size(), expected) &&
             (comm.rank() != size - 1 || whole == Values(whole.size(), expected));
    };
    const auto own = static_cast<float>(comm.rank() + 1);
    const auto n = static_cast<float>(size);
    expect(check(own, ccl::scaled_sum(own / 2), n * (n + 1) * (2 * n + 1) / 12));
    expect(check(own, ccl::avg, (n + 1) / 2));
    expect(check(Limits<int>::max() - 2 * comm.rank(), ccl::avg, Limits<int>::max() - size + 1));
    expect(check(comm.rank() + 5, ccl::logical_and, 1));
  };
  for (const Algorithm algorithm : all_algorithms) {
    for (const int size : {1, 2, 5}) {
      CAPTURE(algorithm, size);
      check_on_ranks(size, body, {.algo = algorithm});
    }
  }
}

TEST_CASE("min and max propagate a NaN from any rank, and signed integers wrap") {
  const auto body = [](Comm& comm, Findings& expect) {
    for (int source = 0; source < comm.size(); ++source) {
      const float own = comm.rank() == source ? Limits<float>::quiet_NaN() : 1.0F;
      expect(std::isnan(comm.all_reduce(own, ccl::min)));
      expect(std::isnan(comm.all_reduce(static_cast<double>(own), ccl::max)));
      expect(std::isnan(static_cast<float>(comm.all_reduce(ccl::float16{own}, ccl::max))));
    }
    expect(reduces_to(comm, Limits<int>::max(), ccl::sum, -4));
    expect(reduces_to(comm, Limits<std::int64_t>::max(), ccl::prod, std::int64_t{1}));
  };
  for (const Algorithm algorithm : all_algorithms) {
    CAPTURE(algorithm);
    check_on_ranks(4, body, {.algo = algorithm});
  }
}

TEST_CASE("a user's own types and functors reduce under every algorithm") {
  const auto body = [](Comm& comm, Findings& expect) {
    std::vector<Best> best(1000);
    for (int i = 0; Best & element : best) {
      element = {i++ % comm.size() == comm.rank() ? 2.0F : 1.0F, comm.rank()};
    }
    comm.all_reduce(best, ArgMax{});
    int index = 0;
    expect(std::all_of(best.begin(), best.end(), [&](const Best& element) {
      return element.score == 2 && element.rank == index++ % comm.size();
    }));

    // Several slices, none of which may cut an element.
    std::vector<Residues> residues(30001, Residues{comm.rank()});
    comm.all_reduce(residues, ModularSum{7});
    Residues total{0};
    for (int rank = 1; rank < comm.size(); ++rank) total = total.plus(Residues{rank}, 7);
    expect(residues == std::vector<Residues>(residues.size(), total));
  };
  for (const Algorithm algorithm : all_algorithms) {
    CAPTURE(algorithm);
    check_on_ranks(5, body, {.algo = algorithm});
  }
}

TEST_CASE("reducible says which ops fit a type") {
  const auto twice = [](int a, int b) { return 2 * a * b; };
  const auto owning = [factor = std::make_unique<int>(2)](int a, int b) { return *factor * a * b; };
  STATIC_REQUIRE(fits<char, decltype(ccl::bit_xor)>);
  STATIC_REQUIRE(fits<long long, decltype(ccl::avg)>);
  STATIC_REQUIRE(fits<const double, decltype(ccl::scaled_sum(0.5F))>);
  STATIC_REQUIRE(fits<int, decltype(twice)>);
  STATIC_REQUIRE(fits<int, int(int, int)>);
  STATIC_REQUIRE(fits<Best, ArgMax>);
  STATIC_REQUIRE_FALSE(fits<int, decltype(owning)>);
  STATIC_REQUIRE_FALSE(fits<int, decltype(ccl::scaled_sum(0.5))>);
  STATIC_REQUIRE_FALSE(fits<float, decltype(ccl::bit_and)>);
  STATIC_REQUIRE_FALSE(fits<bool, decltype(ccl::avg)>);
  STATIC_REQUIRE_FALSE(fits<std::complex<float>, decltype(ccl::min)>);
  STATIC_REQUIRE_FALSE(fits<Best, decltype(ccl::sum)>);
  STATIC_REQUIRE_FALSE(fits<int, ArgMax>);
  STATIC_REQUIRE_FALSE(fits<std::string, std::plus<>>);
}

TEST_CASE("visit gives the type that a DataType names") {
  const auto name_of = [](int type) {
    return ccl::visit(static_cast<ccl::DataType>(type), []<class T>(std::type_identity<T>) {
      return ccl::detail::element_name(
          {.element_size = sizeof(T), .element = ccl::detail::Element<T>::kind});
    });
  };
  std::string names;
  for (int type = 0; type < 15; ++type) names += name_of(type) + " ";
  CHECK(names ==
        "int8 uint8 int32 uint32 int64 uint64 float16 float32 float64 bfloat16 float8_e4m3 "
        "float8_e5m2 int16 uint16 bool ");
  CHECK(ccl::testing::code_thrown_by([&] { (void)name_of(15); }) == ccl::Errc::invalid_argument);
}

TEST_CASE("a rank's own rounding mode and flushing to zero change no result") {
  check_on_ranks(2, [](Comm& comm, Findings& expect) {
    const int rounding = comm.rank() == 0 ? FE_TONEAREST : FE_UPWARD;
    std::fesetround(rounding);
#if defined(__x86_64__)
    // What linking with -ffast-math does to a process.
    if (comm.rank() == 1) __builtin_ia32_ldmxcsr(__builtin_ia32_stmxcsr() | 0x8040U);
    const unsigned mode = __builtin_ia32_stmxcsr() & ~0x3fU;
#endif
    const auto bits_of_sum = [&](float own) {
      return std::bit_cast<std::uint32_t>(comm.all_reduce(own, ccl::sum));
    };
    expect(bits_of_sum(Limits<float>::denorm_min()) == 2);
    expect(bits_of_sum(comm.rank() == 0 ? 1.0F : 0x1p-30F) == 0x3f800000U);
    expect(std::fegetround() == rounding);
#if defined(__x86_64__)
    expect((__builtin_ia32_stmxcsr() & ~0x3fU) == mode);
#endif
  });
}
