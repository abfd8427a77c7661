#include <algorithm>
#include <array>
#include <bit>
#include <ccl/ccl.hpp>
#include <cmath>
#include <complex>
#include <cstdint>
#include <cstring>
#include <limits>
#include <random>
#include <span>
#include <string>
#include <vector>

#include "support/catch.hpp"
#include "support/findings.hpp"
#include "support/tour.hpp"

namespace {

using ccl::Algorithm;
using namespace ccl::testing;
using ccl::Bytes;
using ccl::detail::OpCode;
using ccl::detail::VectorLevel;
using Comm = ccl::Communicator<>;

template <class T>
using Limits = std::numeric_limits<T>;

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
      if (std::isfinite(a + b + c)) return (a + b + c) / table_ranks;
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
void reduce_as(VectorLevel level, std::span<ccl::detail::Operand> operands, Bytes& result) {
  int rank = 0;
  for (ccl::detail::Operand& operand : operands) {
    operand.weight = ccl::detail::bind_reduction<T>(op_of<Code>(rank++), table_ranks).weight;
  }
  const auto bound = ccl::detail::bind_reduction<T>(op_of<Code>(0), table_ranks);
  const ccl::detail::Reducer reducer = make_reducer(bound.reduction, level);
  reducer.run(reducer.reduction, {operands, result.data(), result.size(), true});
}

struct Row {
  std::string name;
  OpCode op;
  Sample (*sample)(OpCode, bool);
  void (*all_reduce)(Comm&, Bytes&);
  void (*reduction)(VectorLevel, std::span<ccl::detail::Operand>, Bytes&);
};

template <class T, OpCode Code = OpCode::sum>
void add_rows(std::vector<Row>& rows) {
  if constexpr (ccl::reducible<T, decltype(op_of<Code>(0))>) {
    const ccl::detail::Signature call{.count = table_count,
                                      .element_size = sizeof(T),
                                      .element = ccl::detail::Element<T>::kind,
                                      .op = Code};
    rows.push_back(
        {describe(call), Code, sample_of<T>, all_reduce_as<T, Code>, reduce_as<T, Code>});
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

}  // namespace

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
      row.reduction(level, operands, result);
      const bool same_bits = result == sample.expected;
      CAPTURE(row.name, level);
      CHECK(same_bits);
    }
  }
}

TEST_CASE("the vector loops for the short floats give the scalar loop's bits for every code") {
  // These hold every 16-bit float, and every pair of float8.
  constexpr std::size_t bytes = 1 << 17;
  std::array<Bytes, 2> inputs{Bytes(bytes), Bytes(bytes)};
  for (std::size_t i = 0; i < bytes; ++i) {
    inputs[0][i] = static_cast<std::byte>(i % 2 == 0 ? i >> 1 : i >> 9);
    inputs[1][i] = static_cast<std::byte>(i % 2 == 0 ? i >> 9 : i >> 1);
  }
  std::vector<Row> rows;
  add_rows<ccl::float16>(rows);
  add_rows<ccl::bfloat16>(rows);
  add_rows<ccl::float8_e4m3>(rows);
  add_rows<ccl::float8_e5m2>(rows);
  for (const Row& row : rows) {
    const auto reduce = [&](VectorLevel level, std::size_t offset, std::size_t size) {
      std::array<ccl::detail::Operand, 2> operands{{{&inputs[0][offset]}, {&inputs[1][offset]}}};
      Bytes result(size);
      row.reduction(level, operands, result);
      return result;
    };
    const Bytes whole = reduce(ccl::detail::best_vector_level(), 0, bytes);
    // A piece this short fills no vector.
    constexpr std::size_t piece = 16;
    std::size_t equal_bytes = 0;
    while (equal_bytes < bytes &&
           std::memcmp(reduce(VectorLevel::baseline, equal_bytes, piece).data(),
                       &whole[equal_bytes], piece) == 0) {
      equal_bytes += piece;
    }
    CAPTURE(row.name);
    CHECK(equal_bytes == bytes);
  }
}

TEST_CASE("a fold takes any number of operands at any length, and may overwrite one") {
  const ccl::detail::PlainReduction<int, OpCode::sum> reduction;
  const ccl::detail::Reducer reducer = make_reducer(reduction);
  for (const int count : {1, 2, 3, 4, 7}) {
    for (const std::size_t length : {1U, 8U, 17U, 64U, 129U, 1000U}) {
      std::vector<std::vector<int>> inputs;
      std::vector<ccl::detail::Operand> operands;
      for (int i = 0; i < count; ++i) {
        inputs.push_back(counting(length + 1, 1000 * i));
        operands.push_back({std::as_bytes(std::span{inputs.back()}).data()});
      }
      std::vector<int>& result = inputs[length % inputs.size()];
      std::vector<int> expected = result;
      for (std::size_t i = 0; i < length; ++i)
        expected[i] = count * (500 * (count - 1) + static_cast<int>(i));
      reducer.run(reducer.reduction, {operands, reinterpret_cast<std::byte*>(result.data()),
                                      length * sizeof(int), true});
      CAPTURE(count, length);
      CHECK(result == expected);
    }
  }
}
