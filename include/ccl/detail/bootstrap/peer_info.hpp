#pragma once

#include "../os/archive.hpp"
#include "../os/interfaces.hpp"
#include "../util/siphash.hpp"
#include "rank_errors.hpp"

namespace ccl::inline v1::detail {

/// Rises with any change to what ranks send each other, from the PeerInfo on.
inline constexpr std::uint32_t protocol_version = 6;

/// The addresses at which a rank listens.
struct Endpoints {
  Routes network;
  SocketAddress local;
};

/// What each rank tells all the others through the bootstrap, like NCCL's `ncclPeerInfo`.
struct PeerInfo {
  Peer peer{};
  /// Lines of "name=value" on which all ranks must agree.
  std::string shared_settings{};
  /// The communicator's key is derived from rank 0's nonce.
  Key nonce{};
  /// Leads the ranks of the same process to this rank's mailbox.
  std::uint64_t mailbox_handle = 0;
  Endpoints endpoints{};
  Bytes cpus{};
  Bytes transport_address{};
  /// The path of the rank's topology file and a digest of its contents, or empty and 0.
  std::string topology_file{};
  std::uint64_t topology_digest = 0;

  [[gnu::cold]] void serialize(Archive& archive) {
    archive(peer.host_name, peer.pid, peer.host, peer.process, peer.network, peer.pci_bus_id,
            peer.gpu_uuid, shared_settings, nonce, mailbox_handle, endpoints.network,
            endpoints.local, cpus, transport_address, topology_file, topology_digest);
  }
};

inline Bytes encode_peer_info(const PeerInfo& peer_info) {
  return pack(protocol_version, MaybeError{}, peer_info);
}

/// A rank that cannot join sends the reason in place of its PeerInfo.
inline Bytes encode_peer_info(const Error& cause) {
  return pack(protocol_version, MaybeError{cause});
}

[[gnu::cold]] inline Result<PeerInfo> decode_peer_info(ByteView bytes, int rank) {
  Decoder in{bytes};
  if (const auto version = in.value<std::uint32_t>(); in.ok() && version != protocol_version) {
    return rank_error(
        Errc::mismatch, rank,
        "rank {} speaks version {} of ccl's protocol, but this rank speaks version {}", rank,
        version, protocol_version);
  }
  MaybeError cause;
  if (unpack(in, cause) && cause) return could_not_join(rank, *cause);
  PeerInfo peer_info;
  if (!cause && unpack(in, peer_info)) return peer_info;
  return rank_error(Errc::system, rank, "the bootstrap damaged what rank {} sent", rank);
}

/// Returns the first lines in which two texts differ, or two equal lines if there are none.
[[gnu::cold]] inline std::array<std::string_view, 2> first_difference(std::string_view one,
                                                                      std::string_view other) {
  std::array<std::string_view, 2> lines;
  while (lines[0] == lines[1] && !(one.empty() && other.empty()))
    lines = {take_until(one, '\n'), take_until(other, '\n')};
  return lines;
}

/// Names the first setting on which a rank differs from rank 0, so all ranks give the same error.
[[gnu::cold]] inline MaybeError compare_shared_settings(const std::vector<PeerInfo>& peer_infos) {
  for (int rank = 1; rank < count_of(peer_infos); ++rank) {
    const std::string_view expected = peer_infos[0].shared_settings;
    const std::string_view actual = item(peer_infos, rank).shared_settings;
    if (expected == actual) continue;
    const auto [expected_line, actual_line] = first_difference(expected, actual);
    return rank_error(Errc::mismatch, rank, "ranks disagree: rank 0 has {}, but rank {} has {}",
                      expected_line, rank, actual_line);
  }
  return {};
}

}  // namespace ccl::inline v1::detail
