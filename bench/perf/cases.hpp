#pragma once

#include <ccl/ccl.hpp>
#include <cstdint>
#include <span>
#include <sstream>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "collectives.hpp"
#include "options.hpp"

namespace bench {

struct ElementInfo {
  std::string_view name;
  /// As `Pattern::digits`.
  int digits;
};

using RawSpan = std::span<std::byte>;

/// A collective on one type with one op. The sweep sees bytes; only these functions know types.
template <class Rank>
struct Case {
  std::string_view collective;
  std::string_view type;
  std::string_view op;
  std::size_t element_size;
  bool rooted;
  /// Its `ranks` and `seed` are left for the sweep to set.
  Pattern pattern;
  Layout (*layout)(std::size_t count, Place);
  double (*bus_factor)(int ranks);
  void (*fill)(Rank&, RawSpan in, const Pattern::Input&);
  void (*call)(Rank&, RawSpan in, RawSpan out, int root);
  std::uint64_t (*count_wrong)(Rank&, RawSpan out, const Pattern&, Place);
};

template <class T>
std::span<T> view_as(RawSpan bytes) {
  return {reinterpret_cast<T*>(bytes.data()), bytes.size() / sizeof(T)};
}

template <Reduction Kind>
constexpr auto library_op() {
  return std::get<static_cast<std::size_t>(Kind)>(
      std::tuple{ccl::sum, ccl::prod, ccl::min, ccl::max, ccl::avg});
}

constexpr std::string_view name_of(Reduction reduction) {
  constexpr std::string_view names[]{"sum", "prod", "min", "max", "avg"};
  return names[static_cast<std::size_t>(reduction)];
}

template <class Rank, class Collective, class T, Reduction Kind>
Case<Rank> make_case(ElementInfo element) {
  return {
      .collective = Collective::name,
      .type = element.name,
      .op = name_of(Kind),
      .element_size = sizeof(T),
      .rooted = Collective::rooted,
      .pattern = {.reduction = Kind, .digits = element.digits, .integral = std::is_integral_v<T>},
      .layout = Collective::layout,
      .bus_factor = Collective::bus_factor,
      .fill = [](Rank& rank, RawSpan in,
                 const Pattern::Input& input) { rank.data().fill(view_as<T>(in), input); },
      .call =
          [](Rank& rank, RawSpan in, RawSpan out, int root) {
            rank.template call<Collective>(view_as<T>(in), view_as<T>(out), library_op<Kind>(),
                                           root);
          },
      .count_wrong =
          [](Rank& rank, RawSpan out, const Pattern& pattern, Place place) {
            return rank.data().count_wrong(view_as<T>(out), Collective::expected(pattern, place));
          },
  };
}

/// The cases that are compiled in for one kind of rank.
template <class Rank>
class Catalogue {
 public:
  /// Adds every collective on `T` with each of the ops.
  template <class T, Reduction... Kinds>
  void add(ElementInfo element) {
    (add_op<T, Kinds>(element, Collectives{}), ...);
  }

  [[nodiscard]] std::vector<Case<Rank>> select(const Options& options) const {
    std::vector<Case<Rank>> chosen;
    for (const Case<Rank>& one : cases_) {
      if (one.collective == options.collective &&
          (options.type == "all" || one.type == options.type) &&
          (options.op == "all" || one.op == options.op)) {
        chosen.push_back(one);
      }
    }
    if (chosen.empty()) {
      std::ostringstream message;
      message << "no " << options.collective << " -d " << options.type << " -o " << options.op
              << " on this device, which has\n"
              << describe();
      throw UsageError{message.str()};
    }
    return chosen;
  }

  [[nodiscard]] std::string describe() const {
    std::ostringstream out;
    out << "  collectives:";
    std::apply([&](auto... each) { ((out << ' ' << each.name), ...); }, Collectives{});
    std::string_view type;
    for (const Case<Rank>& one : cases_) {
      if (one.collective != cases_.front().collective) continue;
      if (one.type != type) out << "\n  -d " << one.type << " with -o";
      type = one.type;
      out << ' ' << one.op;
    }
    out << '\n';
    return out.str();
  }

 private:
  template <class T, Reduction Kind, class... Each>
  void add_op(ElementInfo element, std::tuple<Each...> /*collectives*/) {
    (cases_.push_back(make_case<Rank, Each, T, Kind>(element)), ...);
  }

  std::vector<Case<Rank>> cases_;
};

/// Bytes for either buffer of the largest call, on any type.
inline std::size_t buffer_capacity(const Options& options) {
  return options.max_bytes + (options.unalign + 1) * sizeof(std::uint64_t);
}

}  // namespace bench
