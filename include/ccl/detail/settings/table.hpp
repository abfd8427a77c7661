#pragma once

#include <array>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>

#include "../../config.hpp"
#include "values.hpp"

namespace ccl::inline v1::detail {

/// Whether NCCL has a variable of the same name and meaning.
enum class InNccl : bool { no, yes };

struct Setting {
  /// The field of Config. In upper case after `CCL_`, it is the variable.
  std::string_view field;
  InNccl in_nccl;
  std::string_view accepted;
  /// Sets the field, or unsets it and returns false if the words are empty or not accepted.
  bool (*assign)(Config&, std::string_view);
  /// The field as a user would write it, if it is set. Never the secret.
  std::optional<std::string> (*show)(const Config&);
};

template <auto Field, class Value>
bool assign_field(Config& config, std::string_view words) {
  config.*Field = Value::parse(words);
  return (config.*Field).has_value();
}

template <auto Field, class Value>
std::optional<std::string> show_field(const Config& config) {
  const auto& value = config.*Field;
  if (!value) return std::nullopt;
  if constexpr (std::is_base_of_v<TextValue, Value>) {
    if (trimmed(*value).empty()) return std::nullopt;
  }
  return Value::show(*value);
}

template <auto Field, class Value>
constexpr Setting setting(std::string_view field, InNccl in_nccl) {
  return {field, in_nccl, Value::accepted, assign_field<Field, Value>, show_field<Field, Value>};
}

/// A new setting is a field of Config, a row here and a row in docs/settings.md.
inline constexpr std::array settings_table{
    setting<&Config::comm_id, TextValue>("comm_id", InNccl::yes),
    setting<&Config::secret, SecretValue>("secret", InNccl::no),
    setting<&Config::rank, IndexValue>("rank", InNccl::no),
    setting<&Config::size, CountValue>("size", InNccl::no),
    setting<&Config::local_rank, IndexValue>("local_rank", InNccl::no),
    setting<&Config::timeout, DurationValue>("timeout", InNccl::no),
    setting<&Config::socket_ifname, TextValue>("socket_ifname", InNccl::yes),
    setting<&Config::ib_hca, TextValue>("ib_hca", InNccl::yes),
    setting<&Config::ib_gid_index, IndexOrAutoValue>("ib_gid_index", InNccl::yes),
    setting<&Config::net_plugin, TextValue>("net_plugin", InNccl::yes),
    setting<&Config::topo_file, TextValue>("topo_file", InNccl::yes),
    setting<&Config::topo_dump_file, TextValue>("topo_dump_file", InNccl::yes),
    setting<&Config::max_ctas, CountValue>("max_ctas", InNccl::yes),
    setting<&Config::debug, LogLevelValue>("debug", InNccl::yes),
    setting<&Config::debug_file, TextValue>("debug_file", InNccl::yes),
    setting<&Config::p2p_disable, SwitchValue>("p2p_disable", InNccl::yes),
    setting<&Config::shm_disable, SwitchValue>("shm_disable", InNccl::yes),
    setting<&Config::ib_disable, SwitchValue>("ib_disable", InNccl::yes),
    setting<&Config::hostid, TextValue>("hostid", InNccl::yes),
    setting<&Config::algo, AlgorithmValue>("algo", InNccl::yes),
    setting<&Config::zero_copy, SwitchValue>("zero_copy", InNccl::no),
    setting<&Config::reproducible, SwitchValue>("reproducible", InNccl::no),
    setting<&Config::sysfs_root, TextValue>("sysfs_root", InNccl::no),
    setting<&Config::take_turns, SwitchValue>("take_turns", InNccl::no),
    setting<&Config::hold_on_failure, SwitchValue>("hold_on_failure", InNccl::no),
    setting<&Config::graph_mixing_support, SwitchValue>("graph_mixing_support", InNccl::yes),
    setting<&Config::host_chunk_size, HostChunkValue>("host_chunk_size", InNccl::no),
    setting<&Config::device_chunk_size, DeviceChunkValue>("device_chunk_size", InNccl::no),
};

/// Names that are ccl's but have no field in Config. They are never reported as misspelt.
inline constexpr std::array<std::string_view, 1> reserved_settings{"conf_file"};

}  // namespace ccl::inline v1::detail
