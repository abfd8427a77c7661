#pragma once

#include <ccl/ccl.hpp>
#include <cstdint>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "../common/pattern.hpp"
#include "calls.hpp"
#include "options.hpp"

namespace bench {

struct ElementInfo {
  std::string_view name;
  /// See `Pattern::digits`.
  int digits;
};

/// The op of the collectives that only move data.
inline constexpr std::string_view no_op = "none";

/// One type with one op. The sweep sees bytes; only these functions know types.
template <class Rank>
struct Case {
  std::string_view type;
  std::string_view op;
  std::size_t element_size;
  /// Its `ranks` and `seed` are left for the sweep to set.
  Pattern pattern;
  void (*fill)(Rank&, RawSpan in, const Pattern::Input&);
  void (*call)(Rank&, const Call&);
  std::uint64_t (*count_wrong)(Rank&, RawSpan out, const Pattern::Part&);
};

template <Reduction Op>
constexpr auto library_op() {
  return std::get<static_cast<std::size_t>(Op)>(
      std::tuple{ccl::sum, ccl::prod, ccl::min, ccl::max, ccl::avg});
}

constexpr std::string_view name_of(Reduction reduction) {
  constexpr std::string_view names[]{"sum", "prod", "min", "max", "avg"};
  return names[static_cast<std::size_t>(reduction)];
}

template <class Rank, class T>
Case<Rank> moving_case(ElementInfo element) {
  return {
      .type = element.name,
      .op = no_op,
      .element_size = sizeof(T),
      .pattern = {.digits = element.digits, .integral = std::is_integral_v<T>},
      .fill = [](Rank& rank, RawSpan in,
                 const Pattern::Input& input) { rank.data().fill(view_as<T>(in), input); },
      .call = [](Rank& rank, const Call& call) { rank.template move<T>(call); },
      .count_wrong =
          [](Rank& rank, RawSpan out, const Pattern::Part& expected) {
            return rank.data().count_wrong(view_as<T>(out), expected);
          },
  };
}

template <class T, Reduction Op, class Rank>
Case<Rank> with_op(Case<Rank> one) {
  one.op = name_of(Op);
  one.pattern.reduction = Op;
  one.call = [](Rank& rank, const Call& call) { rank.template reduce<T>(call, library_op<Op>()); };
  return one;
}

/// The cases that are compiled in for one kind of rank.
template <class Rank>
class Catalogue {
 public:
  /// Adds `T` to the collectives that move data, and with each of the ops to those that reduce.
  template <class T, Reduction... Ops>
  void add(ElementInfo element) {
    const Case<Rank> moving = moving_case<Rank, T>(element);
    cases_.insert(cases_.end(), {moving, with_op<T, Ops>(moving)...});
  }

  [[nodiscard]] std::vector<Case<Rank>> select(const Options& options) const {
    const bool reduces = options.collective.reduces;
    std::vector<Case<Rank>> chosen;
    for (const Case<Rank>& one : cases_) {
      const bool op_fits =
          one.op == no_op ? !reduces : reduces && (options.op == "all" || one.op == options.op);
      if (op_fits && (options.type == "all" || one.type == options.type)) chosen.push_back(one);
    }
    if (chosen.empty()) {
      std::string message = "no -d ";
      message += options.type;
      if (reduces) message.append(" -o ").append(options.op);
      throw UsageError{message + " on this device, which has\n" + describe()};
    }
    return chosen;
  }

  [[nodiscard]] std::string describe() const {
    std::string out;
    for (const Case<Rank>& one : cases_) {
      if (one.op == no_op) {
        out.append(out.empty() ? "  -d " : "\n  -d ").append(one.type).append(" with -o");
      } else {
        out.append(" ").append(one.op);
      }
    }
    return out + '\n';
  }

 private:
  std::vector<Case<Rank>> cases_;
};

/// Returns the bytes that either buffer needs for the largest call on any type.
inline std::size_t buffer_capacity(const Options& options) {
  return options.max_bytes + (options.unalign + 1) * sizeof(std::uint64_t);
}

}  // namespace bench
