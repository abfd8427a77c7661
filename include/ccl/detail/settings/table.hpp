#pragma once

#include "algorithm_lists.hpp"

namespace ccl::inline v1::detail {

/// Whether NCCL has a variable of the same name and meaning.
enum class InNccl : bool { no, yes };

/// Converts one kind of value from and to text. The pointers lead to a `std::optional` of it.
struct SettingType {
  std::string_view accepted;
  bool (*parse)(void* field, std::string_view input);
  std::optional<std::string> (*show)(const void* field);
};

template <class Value, class Field = decltype(Value::parse({}))>
inline constexpr SettingType setting_type{
    Value::accepted,
    [](void* field, std::string_view input) {
      return (*static_cast<Field*>(field) = Value::parse(input)).has_value();
    },
    [](const void* field) -> std::optional<std::string> {
      const Field& value = *static_cast<const Field*>(field);
      if constexpr (std::is_base_of_v<TextValue, Value>) {
        if (value && trimmed(*value).empty()) return std::nullopt;
      }
      return value ? std::optional{Value::show(*value)} : std::nullopt;
    }};

/// CCL_ALGO fills `algo` if it is one word, and `algo_list` otherwise. Its pointers lead to the
/// whole Config.
inline constexpr SettingType algorithm_setting_type{
    AlgorithmValue::accepted,
    [](void* field, std::string_view input) {
      Config& config = *static_cast<Config*>(field);
      config.algo = AlgorithmValue::parse(input);
      config.algo_list.reset();
      if (!config.algo && AlgorithmRules{}.read(input)) {
        // Ranks compare this text, so it has one spelling.
        config.algo_list.emplace();
        for (const char letter : input) {
          const bool is_upper = letter >= 'A' && letter <= 'Z';
          if (is_blank(letter)) continue;
          *config.algo_list += is_upper ? static_cast<char>(letter - 'A' + 'a') : letter;
        }
      }
      return config.algo || config.algo_list;
    },
    [](const void* field) -> std::optional<std::string> {
      const Config& config = *static_cast<const Config*>(field);
      if (!config.algo && trimmed(config.algo_list.value_or("")).empty()) return std::nullopt;
      return AlgorithmRules::text_of(config);
    }};

/// CCL_REPRODUCIBLE fills `reproducible`, and `reproducible_order` if it is pairwise. Its pointers
/// lead to the whole Config.
inline constexpr SettingType reproducible_setting_type{
    "0 or 1 (also false or true, no or yes, off or on), rank or pairwise",
    [](void* field, std::string_view input) {
      Config& config = *static_cast<Config*>(field);
      const std::string word = upper_case(input);
      config.reproducible_order.reset();
      if (word == "PAIRWISE") config.reproducible_order = Order::pairwise;
      config.reproducible = SwitchValue::parse(word == "RANK" || word == "PAIRWISE" ? "1" : input);
      return config.reproducible.has_value();
    },
    [](const void* field) -> std::optional<std::string> {
      const Config& config = *static_cast<const Config*>(field);
      if (!config.reproducible && !config.reproducible_order) return std::nullopt;
      if (!config.reproducible.value_or(true)) return "0";
      return config.reproducible_order == Order::pairwise ? "pairwise" : "1";
    }};

struct Setting {
  std::string_view field;  ///< The field of Config.
  InNccl in_nccl;
  const SettingType* type;
  void* (*locate)(Config&);

  /// Sets the field. If the text is empty or invalid, it unsets the field and returns false.
  bool assign(Config& config, std::string_view input) const {
    return type->parse(locate(config), input);
  }
  /// Returns the field as a user would write it, if it is set. The secret is masked.
  [[nodiscard]] std::optional<std::string> show(const Config& config) const {
    return type->show(locate(const_cast<Config&>(config)));
  }
};

template <auto Field, class Value>
constexpr Setting setting(std::string_view field, InNccl in_nccl) {
  return {field, in_nccl, &setting_type<Value>, [](Config& config) -> void* {
            return static_cast<decltype(Value::parse({}))*>(&(config.*Field));
          }};
}

inline std::string variable_name(std::string_view field) { return "CCL_" + upper_case(field); }

/// A new setting needs a field in Config, a row here and a row in docs/settings.md.
inline constexpr std::array settings_table{
    setting<&Config::comm_id, TextValue>("comm_id", InNccl::yes),
    setting<&Config::secret, SecretValue>("secret", InNccl::no),
    setting<&Config::rank, IntegerValue<0>>("rank", InNccl::no),
    setting<&Config::size, IntegerValue<1>>("size", InNccl::no),
    setting<&Config::local_rank, IntegerValue<0>>("local_rank", InNccl::no),
    setting<&Config::timeout, DurationValue>("timeout", InNccl::no),
    setting<&Config::socket_ifname, TextValue>("socket_ifname", InNccl::yes),
    setting<&Config::ib_hca, TextValue>("ib_hca", InNccl::yes),
    setting<&Config::ib_gid_index, IntegerValue<-1>>("ib_gid_index", InNccl::yes),
    setting<&Config::net_plugin, TextValue>("net_plugin", InNccl::yes),
    setting<&Config::topo_file, TextValue>("topo_file", InNccl::yes),
    setting<&Config::topo_dump_file, TextValue>("topo_dump_file", InNccl::yes),
    setting<&Config::max_ctas, IntegerValue<1>>("max_ctas", InNccl::yes),
    setting<&Config::debug, LogLevelValue>("debug", InNccl::yes),
    setting<&Config::debug_file, TextValue>("debug_file", InNccl::yes),
    setting<&Config::trace_file, TextValue>("trace_file", InNccl::no),
    setting<&Config::p2p_disable, SwitchValue>("p2p_disable", InNccl::yes),
    setting<&Config::shm_disable, SwitchValue>("shm_disable", InNccl::yes),
    setting<&Config::ib_disable, SwitchValue>("ib_disable", InNccl::yes),
    setting<&Config::hostid, TextValue>("hostid", InNccl::yes),
    Setting{"algo", InNccl::yes, &algorithm_setting_type,
            [](Config& config) -> void* { return &config; }},
    setting<&Config::zero_copy, SwitchValue>("zero_copy", InNccl::no),
    Setting{"reproducible", InNccl::no, &reproducible_setting_type,
            [](Config& config) -> void* { return &config; }},
    setting<&Config::sysfs_root, TextValue>("sysfs_root", InNccl::no),
    setting<&Config::take_turns, SwitchValue>("take_turns", InNccl::no),
    setting<&Config::cumem_enable, SwitchValue>("cumem_enable", InNccl::no),
    setting<&Config::hold_on_failure, SwitchValue>("hold_on_failure", InNccl::no),
    setting<&Config::graph_mixing_support, SwitchValue>("graph_mixing_support", InNccl::yes),
    setting<&Config::host_chunk_size, HostChunkValue>("host_chunk_size", InNccl::no),
    setting<&Config::host_threads, IntegerValue<1>>("host_threads", InNccl::no),
    setting<&Config::device_chunk_size, DeviceChunkValue>("device_chunk_size", InNccl::no),
    setting<&Config::port_range, PortRangeValue>("port_range", InNccl::no),
    setting<&Config::socket_family, SocketFamilyValue>("socket_family", InNccl::yes),
    setting<&Config::net, NetValue>("net", InNccl::yes),
    setting<&Config::p2p_level, PathLevelValue>("p2p_level", InNccl::yes),
    setting<&Config::net_gdr_level, PathLevelValue>("net_gdr_level", InNccl::yes),
    setting<&Config::cross_nic, ZeroToTwoValue>("cross_nic", InNccl::yes),
    setting<&Config::ib_tc, TrafficClassValue>("ib_tc", InNccl::yes),
    setting<&Config::ib_sl, ServiceLevelValue>("ib_sl", InNccl::yes),
    setting<&Config::ib_pkey, PartitionIndexValue>("ib_pkey", InNccl::yes),
    setting<&Config::ib_timeout, IntegerValue<0>>("ib_timeout", InNccl::yes),
    setting<&Config::ib_retry_cnt, RetryCountValue>("ib_retry_cnt", InNccl::yes),
    setting<&Config::ib_qps_per_connection, QueuePairCountValue>("ib_qps_per_connection",
                                                                 InNccl::yes),
    setting<&Config::ib_pci_relaxed_ordering, ZeroToTwoValue>("ib_pci_relaxed_ordering",
                                                              InNccl::yes),
    setting<&Config::traffic_class, TrafficClassValue>("traffic_class", InNccl::no),
};

/// Returns a line for each setting that all ranks must agree on, because it changes what a rank
/// sends or expects.
[[gnu::cold]] inline std::string settings_that_must_agree(const Config& config) {
  constexpr std::string_view unset = "(unset)";
  constexpr std::string_view defaults[][2] = {
      {"algo", "auto"},     {"reproducible", "0"},      {"zero_copy", "1"},
      {"p2p_disable", "0"}, {"p2p_level", unset},       {"cross_nic", "2"},
      {"max_ctas", unset},  {"host_chunk_size", unset}, {"device_chunk_size", unset},
      {"net", unset}};
  std::string lines;
  for (const auto& [field, otherwise] : defaults) {
    for (const Setting& row : settings_table) {
      if (row.field != field) continue;
      const std::string value = row.show(config).value_or(std::string{otherwise});
      lines += text("{}={}\n", variable_name(field), value);
    }
  }
  return lines;
}

}  // namespace ccl::inline v1::detail
