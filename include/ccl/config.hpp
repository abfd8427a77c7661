#pragma once

#include <chrono>
#include <optional>
#include <string>

#include "order.hpp"

namespace ccl::inline v1 {

/// The values of `Config::algo`. With `automatic`, each call takes the one predicted to be fastest.
enum class Algorithm { automatic, ring, tree, direct };

/// Each level includes those before it.
enum class LogLevel { none, version, warn, info, trace };

enum class SocketFamily { ipv4, ipv6 };

/// The kinds of path between two devices, nearest first. They have NCCL's names.
enum class PathLevel { loc, nvl, nvb, c2c, pix, pxb, p2c, pxn, phb, sys };

/// The TCP ports from `first` to `last`, both included.
struct PortRange {
  int first = 0;
  int last = 0;
};

/// A field left unset is looked up in the environment and the settings files, under its name in
/// upper case after `CCL_`. docs/settings.md describes each.
struct Config {
  std::optional<std::string> comm_id{};
  std::optional<std::string> secret{};
  std::optional<int> rank{};
  std::optional<int> size{};
  std::optional<int> local_rank{};
  std::optional<std::chrono::milliseconds> timeout{};
  std::optional<std::string> socket_ifname{};
  std::optional<std::string> ib_hca{};
  std::optional<int> ib_gid_index{};
  std::optional<std::string> net_plugin{};
  std::optional<std::string> topo_file{};
  std::optional<std::string> topo_dump_file{};
  std::optional<int> max_ctas{};
  std::optional<LogLevel> debug{};
  std::optional<std::string> debug_file{};
  std::optional<bool> p2p_disable{};
  std::optional<bool> shm_disable{};
  std::optional<bool> ib_disable{};
  std::optional<std::string> hostid{};
  std::optional<Algorithm> algo{};
  std::optional<bool> zero_copy{};
  std::optional<bool> reproducible{};
  /// Tells apart communicators that are made at once from one `comm_id`. It has no variable.
  std::optional<std::string> name{};
  std::optional<std::string> sysfs_root{};
  std::optional<bool> take_turns{};
  std::optional<bool> hold_on_failure{};
  std::optional<bool> graph_mixing_support{};
  std::optional<int> host_chunk_size{};
  std::optional<int> device_chunk_size{};
  /// Any value of CCL_ALGO, such as "^tree". It counts only if `algo` is unset.
  std::optional<std::string> algo_list{};
  std::optional<PortRange> port_range{};
  std::optional<SocketFamily> socket_family{};
  std::optional<std::string> net{};
  std::optional<PathLevel> p2p_level{};
  std::optional<PathLevel> net_gdr_level{};
  std::optional<int> cross_nic{};
  std::optional<int> ib_tc{};
  std::optional<int> ib_sl{};
  std::optional<int> ib_pkey{};
  std::optional<int> ib_timeout{};
  std::optional<int> ib_retry_cnt{};
  std::optional<int> ib_qps_per_connection{};
  std::optional<bool> cumem_enable{};
  std::optional<int> ib_pci_relaxed_ordering{};
  std::optional<int> traffic_class{};
  std::optional<int> host_threads{};
  /// The order of `reproducible`, which it turns on unless that is false.
  std::optional<Order> reproducible_order{};
  std::optional<std::string> trace_file{};
};

}  // namespace ccl::inline v1
