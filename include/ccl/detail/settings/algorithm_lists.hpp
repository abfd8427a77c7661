#pragma once

#include "values.hpp"

// CCL_ALGO has NCCL's syntax. Entries are separated by semicolons. An entry is a list of
// algorithms, or of those to avoid if it starts with ^, and may start with a call and a colon.

namespace ccl::inline v1::detail {

/// What CCL_ALGO says about one collective. By default it avoids nothing.
struct AlgorithmRule {
  /// Has a bit for each of `algorithm_words` that is listed.
  std::uint32_t listed = 0;
  /// Only the listed algorithms may run. Otherwise they are the ones to avoid.
  bool forces = false;

  [[nodiscard]] bool restricts() const { return listed != 0; }

  /// `name` is that of a row in the table of algorithms.
  [[nodiscard]] bool allows(std::string_view name) const {
    std::size_t index = 0;
    while (algorithm_words[index] != name) ++index;
    return (((listed >> index) & 1U) != 0) == forces;
  }
};

class AlgorithmRules {
 public:
  AlgorithmRules() = default;

  /// Takes the rules from a Config that has been checked.
  [[gnu::cold]] explicit AlgorithmRules(const Config& config) { read(text_of(config)); }

  [[nodiscard]] const AlgorithmRule& of(Collective collective) const {
    const auto index = static_cast<std::size_t>(base_collective(collective));
    return rules_[index < calls.size() ? index : calls.size()];
  }

  /// Returns the value of CCL_ALGO.
  static std::string text_of(const Config& config) {
    return config.algo ? AlgorithmValue::show(*config.algo) : config.algo_list.value_or("auto");
  }

  /// Returns false if the text is malformed, or has nothing but algorithms that ccl lacks.
  [[gnu::cold]] bool read(std::string_view words) {
    bool has_effect = false;
    for (bool is_first = true; !words.empty();) {
      std::string_view list = trimmed(take_until(words, ';'));
      if (list.empty()) continue;
      const bool has_call = list.find(':') != std::string_view::npos;
      // An entry for all calls would undo those before it.
      if (!has_call && !is_first) return false;
      is_first = false;
      const std::string call = has_call ? folded(take_until(list, ':')) : "";
      const std::optional<AlgorithmRule> rule = read_list(trimmed(list));
      if (!rule) return false;
      bool is_known = false;
      for (std::size_t index = 0; index < rules_.size(); ++index) {
        if (has_call && (index == calls.size() || call != calls[index])) continue;
        is_known = true;
        rules_[index] = *rule;
        // Such a call chooses for itself.
        if (!rule->restricts()) rules_[index].forces = false;
      }
      if (!is_known) return false;
      const bool is_empty = rule->forces && !rule->restricts();
      has_empty_list_ = has_empty_list_ || is_empty;
      has_effect = has_effect || !is_empty;
    }
    return has_effect;
  }

  /// Returns whether some call was given only algorithms that ccl lacks.
  [[nodiscard]] bool has_empty_list() const { return has_empty_list_; }

 private:
  /// The calls are in the order of `Collective`.
  static constexpr std::array<std::string_view, 8> calls{"ALLREDUCE", "REDUCE",        "BROADCAST",
                                                         "ALLGATHER", "REDUCESCATTER", "ALLTOALL",
                                                         "GATHER",    "SCATTER"};
  static_assert(static_cast<std::size_t>(Collective::scatter) + 1 == calls.size());

  /// NCCL writes AllReduce where ccl writes all_reduce.
  static std::string folded(std::string_view word) {
    std::string out;
    for (word = trimmed(word); !word.empty();) out += upper_case(take_until(word, '_'));
    return out;
  }

  static std::optional<AlgorithmRule> read_list(std::string_view list) {
    AlgorithmRule rule{.forces = !list.starts_with('^')};
    if (!rule.forces) list.remove_prefix(1);
    bool has_word = false;
    while (!list.empty()) {
      const std::string_view word = trimmed(take_until(list, ','));
      if (word.empty()) continue;
      const std::optional<Algorithm> algorithm = AlgorithmValue::parse(word);
      if (algorithm == Algorithm::automatic) {
        if (has_word || !list.empty() || !rule.forces) return std::nullopt;
        return AlgorithmRule{};
      }
      has_word = true;
      if (algorithm) {
        rule.listed |= 1U << static_cast<unsigned>(*algorithm);
      } else if (!is_nccl_only(folded(word))) {
        return std::nullopt;
      }
    }
    return has_word ? std::optional{rule} : std::nullopt;
  }

  static bool is_nccl_only(std::string_view word) {
    return word == "NVLS" || word == "NVLSTREE" || word == "PAT" || word == "COLLNET" ||
           word == "COLLNETCHAIN" || word == "COLLNETDIRECT";
  }

  /// The last rule serves the calls that have no name above.
  std::array<AlgorithmRule, calls.size() + 1> rules_{};
  bool has_empty_list_ = false;
};

}  // namespace ccl::inline v1::detail
