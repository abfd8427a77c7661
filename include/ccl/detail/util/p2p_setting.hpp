#pragma once

#include "../../config.hpp"

namespace ccl::inline v1::detail {

/// As in NCCL, CCL_P2P_LEVEL=LOC means the same as CCL_P2P_DISABLE=1.
inline bool is_p2p_off(const Config& config) {
  return config.p2p_disable.value_or(false) || config.p2p_level == PathLevel::loc;
}

/// Returns whether the GPUs of a node may reach each other without a proxy.
inline bool may_join_node(const Config& config) {
  return !is_p2p_off(config) || !config.shm_disable.value_or(false);
}

}  // namespace ccl::inline v1::detail
