#pragma once

#include "../../peer.hpp"
#include "../../result.hpp"
#include "../util/search.hpp"
#include "../util/text.hpp"

// Errors and texts that name ranks.

namespace ccl::inline v1::detail {

[[gnu::cold, gnu::noinline]] inline Error make_rank_error(Errc code, int culprit,
                                                          const std::string& message) {
  return {code, message, culprit < 0 ? std::nullopt : std::optional{culprit}};
}

/// Formats an error that blames the rank `culprit`, or no rank if that is negative.
template <class... Args>
Error rank_error(Errc code, int culprit, Format<Args...> format, const Args&... args) {
  return make_rank_error(code, culprit, text<Args...>(format, args...));
}

/// Appends to a comma-separated list.
[[gnu::cold]] inline void append_rank(std::string& list, int rank) {
  list += text("{}{}", list.empty() ? "" : ", ", rank);
}

[[gnu::cold]] inline std::string describe_rank(const Peer& peer, int rank) {
  return text("rank {} (process {} on {}{}{})", rank, peer.pid, peer.host_name,
              peer.pci_bus_id.empty() ? "" : ", GPU ", peer.pci_bus_id);
}

[[gnu::cold]] inline Error could_not_join(int rank, const Error& cause,
                                          Errc code = Errc::peer_lost) {
  return rank_error(code, rank, "rank {} could not join: {}", rank, cause.what());
}

/// Names the rank in an error that the other ranks will see.
[[gnu::cold]] inline Error own_failure(int rank, const Error& cause) {
  return rank_error(cause.code(), rank, "rank {}: {}", rank, cause.what());
}

inline MaybeError check_size(int size) {
  if (size >= 1) return {};
  return invalid_argument("the size is {}; it must be at least 1", size);
}

inline MaybeError check_rank(int rank, int size) {
  if (rank >= 0 && rank < size) return {};
  return invalid_argument("the rank is {}; it must be from 0 to {}", rank, size - 1);
}

}  // namespace ccl::inline v1::detail
