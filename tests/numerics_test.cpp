#include <algorithm>
#include <array>
#include <bit>
#include <cfenv>
#include <cmath>
#include <complex>
#include <cstdint>
#include <cstring>
#include <functional>
#include <limits>
#include <memory>
#include <random>
#include <span>
#include <string>
#include <vector>

#include <ccl/ccl.hpp>

#include "support/catch.hpp"
#include "support/findings.hpp"

namespace {

using ccl::Algorithm;
using ccl::Bytes;
using ccl::detail::OpCode;
using ccl::detail::VectorLevel;
using ccl::testing::check_on_ranks;
using ccl::testing::Findings;
using Comm = ccl::Communicator<>;

template <class T>
using Limits = std::numeric_limits<T>;

constexpr std::array all_algorithms{Algorithm::automatic, Algorithm::direct, Algorithm::ring,
                                    Algorithm::tree};

/// A narrow float as its specification gives it. Codes below `finite_codes` ascend in value.
struct Format {
  int mantissa_bits;
  int bias;
  unsigned finite_codes;
  unsigned sign;
  bool has_infinity;
  bool saturates;

  [[nodiscard]] double value_of(unsigned code) const {
    const unsigned one = 1U << mantissa_bits;
    const int exponent = static_cast<int>(code >> mantissa_bits);
    const unsigned mantissa = code % one + (exponent == 0 ? 0 : one);
    return std::ldexp(mantissa, std::max(exponent, 1) - bias - mantissa_bits);
  }
};

/// Every code widens rightly. Every value, every tie and the floats on both sides of each tie
/// narrow rightly, which settles a rounding that is monotonic.
template <class T>
void check_conversions(const Format& format) {
  using Bits = ccl::detail::UnsignedOfSize<sizeof(T)>;
  const auto decode = [](unsigned code) -> float {
    return std::bit_cast<T>(static_cast<Bits>(code));
  };
  const float infinity = Limits<float>::infinity();
  const unsigned overflow = format.finite_codes - (format.saturates ? 1 : 0);
  std::vector<unsigned> wrong;
  const auto expect_narrow = [&](float value, unsigned code) {
    code = std::min(code, overflow);
    const bool right = std::bit_cast<Bits>(T{value}) == code &&
                       std::bit_cast<Bits>(T{-value}) == (code | format.sign);
    if (!right) wrong.push_back(code);
  };
  const auto expect_wide = [&](unsigned code, float value) {
    const float negative = decode(code | format.sign);
    if (decode(code) != value || negative != -value || !std::signbit(negative)) {
      wrong.push_back(code);
    }
  };
  for (unsigned code = 0; code < format.finite_codes; ++code) {
    const auto value = static_cast<float>(format.value_of(code));
    const auto tie = static_cast<float>((format.value_of(code) + format.value_of(code + 1)) / 2);
    expect_wide(code, value);
    expect_narrow(value, code);
    expect_narrow(std::nextafter(tie, 0.0F), code);
    expect_narrow(tie, code + code % 2);
    expect_narrow(std::nextafter(tie, infinity), code + 1);
  }
  if (format.has_infinity) expect_wide(format.finite_codes, infinity);
  for (unsigned code = format.finite_codes + (format.has_infinity ? 1 : 0); code < format.sign;
       ++code) {
    if (!std::isnan(decode(code)) || !std::isnan(decode(code | format.sign))) wrong.push_back(code);
  }
  expect_narrow(Limits<float>::denorm_min(), 0);
  expect_narrow(Limits<float>::max(), overflow);
  expect_narrow(infinity, overflow);
  wrong.resize(std::min<std::size_t>(wrong.size(), 8));
  CAPTURE(wrong);
  CHECK(wrong.empty());
  for (const std::uint32_t nan : {0x7f800001U, 0x7fc00000U, 0xffffffffU}) {
    CHECK(std::bit_cast<Bits>(T{std::bit_cast<float>(nan)}) == format.sign - 1);
  }
}

// The table of every type and op. Only the two calls into the library are compiled for each pair.

constexpr int table_ranks = 3;
/// Two of the widest vectors of bytes, and a remainder.
constexpr std::size_t table_count = 131;

template <class T>
constexpr bool is_complex = ccl::detail::ComplexElement<T>;

/// Stored, so that the compiler cannot fuse it with a sum.
template <class Real>
Real product(Real a, Real b) {
  const volatile Real stored = a * b;
  return stored;
}

template <class T>
T integer_reference(OpCode op, const std::array<T, table_ranks>& values) {
  const auto [a, b, c] = values;
  const auto wide = [](T value) { return static_cast<std::uint64_t>(value); };
  switch (op) {
    case OpCode::sum:
      return static_cast<T>(wide(a) + wide(b) + wide(c));
    case OpCode::scaled_sum:
      return static_cast<T>(wide(a) + 2 * wide(b) + 3 * wide(c));
    case OpCode::prod: {
      const std::uint64_t all = wide(a) * wide(b) * wide(c);
      return static_cast<T>(all);
    }
    case OpCode::min:
      return std::min({a, b, c});
    case OpCode::max:
      return std::max({a, b, c});
    case OpCode::avg:
      return static_cast<T>((ccl::detail::Int128{a} + b + c) / table_ranks);
    case OpCode::bit_and:
      return static_cast<T>(a & b & c);
    case OpCode::bit_or:
      return static_cast<T>(a | b | c);
    case OpCode::bit_xor:
      return static_cast<T>(a ^ b ^ c);
    case OpCode::logical_and:
      return static_cast<T>(a != 0 && b != 0 && c != 0);
    default:
      return static_cast<T>(a != 0 || b != 0 || c != 0);
  }
}

template <class Real>
Real canonical(Real value) {
  using Bits = ccl::detail::UnsignedOfSize<sizeof(Real)>;
  return std::isnan(value) ? std::bit_cast<Real>(Limits<Bits>::max() >> 1) : value;
}

template <class Real>
Real real_reference(OpCode op, Real a, Real b, Real c) {
  if (std::isnan(a) || std::isnan(b) || std::isnan(c)) return canonical(Limits<Real>::quiet_NaN());
  switch (op) {
    case OpCode::sum:
      return canonical(a + b + c);
    case OpCode::scaled_sum:
      return canonical(a + product<Real>(b, 2) + product<Real>(c, 3));
    case OpCode::prod:
      return canonical(a * b * c);
    case OpCode::min:
      return std::min({a, b, c});
    case OpCode::max:
      return std::max({a, b, c});
    default:
      const Real quarter = 0.25;
      return canonical((product(a, quarter) + product(b, quarter) + product(c, quarter)) /
                       (table_ranks * quarter));
  }
}

template <class T>
T reference(OpCode op, const std::array<T, table_ranks>& values) {
  const auto [a, b, c] = values;
  if constexpr (std::integral<T>) {
    return integer_reference(op, values);
  } else if constexpr (is_complex<T>) {
    if (op != OpCode::prod) {
      return {real_reference(op, a.real(), b.real(), c.real()),
              real_reference(op, a.imag(), b.imag(), c.imag())};
    }
    const auto times = [](T x, T y) {
      return T{canonical(product(x.real(), y.real()) - product(x.imag(), y.imag())),
               canonical(product(x.real(), y.imag()) + product(x.imag(), y.real()))};
    };
    return times(times(a, b), c);
  } else {
    return real_reference<std::conditional_t<sizeof(T) == 8, double, float>>(op, a, b, c);
  }
}

/// `exact` floats give the same result in any order, and with a rounding at every hop.
template <class T>
T draw(std::mt19937_64& random, bool exact) {
  if constexpr (std::same_as<T, bool>) {
    return random() % 2 == 0;
  } else if constexpr (std::integral<T>) {
    const std::array<T, 4> choices{0, Limits<T>::min(), Limits<T>::max(), static_cast<T>(random())};
    return choices[std::min<std::size_t>(random() % 8, 3)];
  } else if constexpr (is_complex<T>) {
    using Real = typename T::value_type;
    return {draw<Real>(random, exact), draw<Real>(random, exact)};
  } else {
    if (exact) return T(std::array{-2.0F, -1.0F, 1.0F, 2.0F}[random() % 4]);
    const float infinity = Limits<float>::infinity();
    const std::array special{infinity, -infinity, -Limits<float>::quiet_NaN(), 0.0F, -0.0F};
    const std::size_t kind = random() % 32;
    if (kind < special.size()) return T(special[kind]);
    if (kind < 20) return T(std::uniform_real_distribution<float>{-4, 4}(random));
    return std::bit_cast<T>(static_cast<ccl::detail::UnsignedOfSize<sizeof(T)>>(random()));
  }
}

struct Sample {
  std::array<Bytes, table_ranks> inputs;
  Bytes expected;
};

template <class T>
Sample sample_of(OpCode op, bool exact) {
  const auto append = [](Bytes& bytes, const T& value) {
    bytes.resize(bytes.size() + sizeof value);
    std::memcpy(bytes.data() + bytes.size() - sizeof value, &value, sizeof value);
  };
  std::mt19937_64 random{static_cast<unsigned>(op)};
  Sample sample;
  for (std::size_t i = 0; i < table_count; ++i) {
    std::array<T, table_ranks> values{};
    for (std::size_t rank = 0; rank < values.size(); ++rank) {
      values[rank] = draw<T>(random, exact);
      append(sample.inputs[rank], values[rank]);
    }
    append(sample.expected, reference(op, values));
  }
  return sample;
}

template <OpCode Code>
auto op_of([[maybe_unused]] int rank) {
  if constexpr (Code == OpCode::scaled_sum) {
    return ccl::scaled_sum(rank + 1);
  } else {
    return ccl::detail::BuiltinOp<Code>{};
  }
}

template <class T, OpCode Code>
void all_reduce_as(Comm& comm, Bytes& bytes) {
  std::span<T> values{reinterpret_cast<T*>(bytes.data()), table_count};
  comm.all_reduce(values, op_of<Code>(comm.rank()));
}

template <class T, OpCode Code>
void fold_as(VectorLevel level, std::span<ccl::detail::Operand> operands, Bytes& result) {
  int rank = 0;
  for (ccl::detail::Operand& operand : operands) {
    operand.weight = ccl::detail::bind_fold<T>(op_of<Code>(rank++), table_ranks).weight;
  }
  const auto bound = ccl::detail::bind_fold<T>(op_of<Code>(0), table_ranks);
  const ccl::detail::Reducer reducer = make_reducer(bound.fold, level);
  reducer.run(reducer.fold, {operands, result.data(), result.size(), true});
}

struct Row {
  std::string name;
  OpCode op;
  Sample (*sample)(OpCode, bool);
  void (*all_reduce)(Comm&, Bytes&);
  void (*fold)(VectorLevel, std::span<ccl::detail::Operand>, Bytes&);
};

template <class T, OpCode Code = OpCode::sum>
void add_rows(std::vector<Row>& rows) {
  if constexpr (ccl::reducible<T, decltype(op_of<Code>(0))>) {
    const ccl::detail::Signature call{.count = table_count,
                                      .element_size = sizeof(T),
                                      .element = ccl::detail::Element<T>::kind,
                                      .op = Code};
    rows.push_back({describe(call), Code, sample_of<T>, all_reduce_as<T, Code>, fold_as<T, Code>});
  }
  if constexpr (Code != OpCode::scaled_sum) {
    add_rows<T, static_cast<OpCode>(static_cast<int>(Code) + 1)>(rows);
  }
}

std::vector<Row> every_type_and_op() {
  std::vector<Row> rows;
  for (int type = 0; type <= static_cast<int>(ccl::DataType::boolean); ++type) {
    ccl::visit(static_cast<ccl::DataType>(type),
               [&]<class T>(std::type_identity<T>) { add_rows<T>(rows); });
  }
  add_rows<std::complex<float>>(rows);
  add_rows<std::complex<double>>(rows);
  // Integers, reals, bool and complex numbers.
  REQUIRE(rows.size() == 8 * 11 + 6 * 6 + 9 + 2 * 4);
  return rows;
}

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

/// Values whose sum depends on the order. They repeat, so that each is seen at many offsets.
float awkward(int rank, std::size_t index) {
  const auto seed = static_cast<unsigned>(index % 251 * 31) + static_cast<unsigned>(rank) * 7919;
  const unsigned bits = seed * seed * 2654435761U;
  return std::ldexp(static_cast<float>(bits >> 8) - 8e6F, static_cast<int>(bits % 13) - 26);
}

float sum_in_rank_order(int size, std::size_t index) {
  float total = awkward(0, index);
  for (int rank = 1; rank < size; ++rank) total += awkward(rank, index);
  return total;
}

template <class T>
void check_rank_order(ccl::Communicator<T>& comm, Findings& expect) {
  const auto size = static_cast<std::size_t>(comm.size());
  const auto rank = static_cast<std::size_t>(comm.rank());
  std::vector<float> sums(251);
  for (std::size_t i = 0; i < sums.size(); ++i) sums[i] = sum_in_rank_order(comm.size(), i);
  const auto matches = [&](std::span<const float> results, std::size_t first) {
    return std::all_of(results.begin(), results.end(),
                       [&](float result) { return result == sums[first++ % sums.size()]; });
  };
  for (const std::size_t part : {1U, 67U, 17000U}) {
    // Each rank's buffers start at another offset.
    std::vector<float> storage(2 * (rank + size * part));
    std::span<float> in = std::span{storage}.subspan(rank, size * part);
    std::span<float> out = std::span{storage}.last(size * part);
    std::span<float> own = out.first(part);
    for (std::size_t i = 0; i < in.size(); ++i) in[i] = awkward(comm.rank(), part + i);
    comm.reduce_scatter(in, own, ccl::sum);
    expect(matches(own, part + rank * part));
    comm.reduce(in, out, ccl::sum, 2);
    expect(rank != 2 || matches(out, part));
    comm.all_reduce(in, ccl::sum);
    expect(matches(in, part));
  }
}

}  // namespace

TEST_CASE("float16 converts as IEEE 754 says") {
  check_conversions<ccl::float16>({10, 15, 0x7c00, 0x8000, true, false});
}

TEST_CASE("bfloat16 rounds to nearest even") {
  check_conversions<ccl::bfloat16>({7, 127, 0x7f80, 0x8000, true, false});
}

TEST_CASE("the 8-bit floats round to nearest even and saturate") {
  check_conversions<ccl::float8_e4m3>({3, 7, 0x7f, 0x80, false, true});
  check_conversions<ccl::float8_e5m2>({2, 15, 0x7c, 0x80, true, true});
}

TEST_CASE("every type and op gives the reference's bits under every algorithm") {
  const std::vector<Row> rows = every_type_and_op();
  for (const Algorithm algorithm : all_algorithms) {
    CAPTURE(algorithm);
    std::vector<Sample> samples;
    samples.reserve(rows.size());
    for (const Row& row : rows)
      samples.push_back(row.sample(row.op, algorithm != Algorithm::direct));
    const auto body = [&](Comm& comm, Findings& expect) {
      for (std::size_t i = 0; i < rows.size(); ++i) {
        Bytes values = samples[i].inputs[static_cast<std::size_t>(comm.rank())];
        rows[i].all_reduce(comm, values);
        expect(values == samples[i].expected, rows[i].name);
      }
    };
    check_on_ranks(table_ranks, body, {.algo = algorithm});
  }
}

TEST_CASE("every vector level of this CPU gives the reference's bits") {
  for (const Row& row : every_type_and_op()) {
    const Sample sample = row.sample(row.op, false);
    std::array<ccl::detail::Operand, table_ranks> operands;
    for (std::size_t i = 0; i < operands.size(); ++i) operands[i].data = sample.inputs[i].data();
    for (const VectorLevel level :
         {VectorLevel::baseline, VectorLevel::avx2, VectorLevel::avx512}) {
      if (level > ccl::detail::best_vector_level()) break;
      Bytes result(sample.expected.size());
      row.fold(level, operands, result);
      const bool same_bits = result == sample.expected;
      CAPTURE(row.name, level);
      CHECK(same_bits);
    }
  }
}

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

TEST_CASE("CCL_REPRODUCIBLE folds in rank order whatever the size, offset and algorithm") {
  // The values would show another order.
  int differences = 0;
  for (std::size_t i = 0; i < 251; ++i) {
    const float backwards = awkward(4, i) + awkward(3, i) + awkward(2, i) + awkward(1, i);
    differences += backwards + awkward(0, i) != sum_in_rank_order(5, i) ? 1 : 0;
  }
  REQUIRE(differences > 50);
  for (const Algorithm algorithm : all_algorithms) {
    CAPTURE(algorithm);
    check_on_ranks(5, check_rank_order<ccl::HostStack>, {.algo = algorithm, .reproducible = true});
  }
}

TEST_CASE("CCL_REPRODUCIBLE folds in rank order whatever the transport") {
  const ccl::Config config{.reproducible = true};
  check_on_ranks<ccl::Shm>(5, check_rank_order<ccl::Shm>, config);
  check_on_ranks<ccl::Tcp>(5, check_rank_order<ccl::Tcp>, config);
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
