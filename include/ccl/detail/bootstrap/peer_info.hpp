#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "../../peer.hpp"
#include "../../result.hpp"
#include "../os/interfaces.hpp"
#include "../util/codec.hpp"
#include "../util/siphash.hpp"

namespace ccl::inline v1::detail {

/// Rises with any change to what ranks send each other once they have met.
inline constexpr std::uint32_t protocol_version = 2;

struct Endpoints {
  Routes network;
  SocketAddress local;
};

/// What a rank tells all others through the bootstrap.
struct PeerInfo {
  Peer peer{};
  /// Lines of "name=value" on which all ranks must agree.
  std::string terms{};
  /// Rank 0's makes the communicator's key.
  Key nonce{};
  std::uint64_t beacon = 0;
  Endpoints endpoints{};
  Bytes cpus{};
  Bytes transport_address{};
  /// The path of its topology file and a digest of what that says, or empty and 0.
  std::string topology_file{};
  std::uint64_t topology_digest = 0;
};

inline std::string describe_rank(const Peer& peer, int rank) {
  return text("rank {} (process {} on {}{}{})", rank, peer.pid, peer.host_name,
              peer.pci_bus_id.empty() ? "" : ", GPU ", peer.pci_bus_id);
}

/// Whether unix sockets join the two.
inline bool are_near(const Peer& a, const Peer& b) {
  return a.host == b.host && a.network == b.network;
}

/// A rank that cannot join sends the reason in place of its card.
inline Bytes encode_peer_info(const Result<PeerInfo>& peer_info) {
  Encoder out;
  out.value(protocol_version).value(static_cast<std::uint8_t>(peer_info ? 1 : 0));
  if (!peer_info) return out.error(peer_info.error()).take();
  const Peer& peer = peer_info->peer;
  out.string(peer.host_name).value(peer.pid).value(peer.host).value(peer.process);
  out.value(peer.network).string(peer.pci_bus_id);
  out.string(peer_info->topology_file).value(peer_info->topology_digest);
  out.string(peer_info->terms).value(peer_info->nonce).value(peer_info->beacon);
  out.value(static_cast<std::uint8_t>(peer_info->endpoints.network.size()));
  for (const SocketAddress& route : peer_info->endpoints.network) route.encode(out);
  peer_info->endpoints.local.encode(out);
  return out.bytes(peer_info->cpus).bytes(peer_info->transport_address).take();
}

[[gnu::cold]] inline Error could_not_join(int rank, const Error& cause,
                                          Errc code = Errc::peer_lost) {
  return {code, text("rank {} could not join: {}", rank, cause.what()), rank};
}

inline Result<PeerInfo> decode_peer_info(ByteView bytes, int rank) {
  Decoder in{bytes};
  if (const auto version = in.value<std::uint32_t>(); in.ok() && version != protocol_version) {
    return Error{
        Errc::mismatch,
        text("rank {} speaks version {} of ccl's protocol, but this rank speaks version {}", rank,
             version, protocol_version),
        rank};
  }
  PeerInfo peer_info;
  if (in.value<std::uint8_t>() == 0) {
    const Error cause = in.error();
    if (in.finished()) return could_not_join(rank, cause);
  }
  peer_info.peer = {in.string(),
                    in.value<int>(),
                    in.value<std::uint64_t>(),
                    in.value<std::uint64_t>(),
                    in.value<std::uint64_t>(),
                    in.string()};
  peer_info.topology_file = in.string();
  peer_info.topology_digest = in.value<std::uint64_t>();
  peer_info.terms = in.string();
  peer_info.nonce = in.value<Key>();
  peer_info.beacon = in.value<std::uint64_t>();
  for (auto routes = in.value<std::uint8_t>(); routes > 0 && in.ok(); --routes) {
    peer_info.endpoints.network.push_back(SocketAddress::decode(in));
  }
  peer_info.endpoints.local = SocketAddress::decode(in);
  for (Bytes* field : {&peer_info.cpus, &peer_info.transport_address}) {
    const ByteView value = in.bytes();
    field->assign(value.begin(), value.end());
  }
  if (in.finished()) return peer_info;
  return Error{Errc::system, text("the bootstrap damaged what rank {} sent", rank), rank};
}

/// Names the first term on which a rank differs from rank 0, so every rank gives the same error.
inline MaybeError compare_terms(const std::vector<PeerInfo>& peer_infos) {
  for (std::size_t rank = 1; rank < peer_infos.size(); ++rank) {
    const std::string& first = peer_infos[0].terms;
    const std::string& other = peer_infos[rank].terms;
    if (first == other) continue;
    std::size_t start = 0;
    for (std::size_t i = 0; i < first.size() && i < other.size() && first[i] == other[i]; ++i) {
      if (first[i] == '\n') start = i + 1;
    }
    const auto line = [start](const std::string& terms) {
      return terms.substr(start, terms.find('\n', start) - start);
    };
    return Error{
        Errc::mismatch,
        text("ranks disagree: rank 0 has {}, but rank {} has {}", line(first), rank, line(other)),
        static_cast<int>(rank)};
  }
  return {};
}

}  // namespace ccl::inline v1::detail
