#pragma once

#include "../../membership/membership.hpp"
#include "../../util/host_device.hpp"
#include "../link_errors.hpp"

// A TCP link carries a stream of bytes each way. It starts with one connection, the main flow. An
// end that sends much then opens subflows, through every interface that leads to the peer.
//
// A stream is cut into segments. Each names the flow of the next one, so the receiver reads only
// one socket at a time and reorders nothing, while the kernel fills the other sockets' buffers.

namespace ccl::inline v1::detail {

/// Stands for the main flow where a subflow's number could be.
inline constexpr int main_flow = -1;

/// A subflow starts with this much padding, and is used once a jumbo frame's worth has arrived. A
/// network whose MTU is set wrongly lets the handshake through, but would stall the link.
inline constexpr std::size_t padding_bytes = 16 << 10;
inline constexpr std::size_t proof_bytes = 9216;

struct SegmentHeader {
  std::uint32_t bytes = 0;
  int next_flow = main_flow;
};

/// One end of one of a link's connections.
struct TcpFlow {
  [[gnu::cold]] void attach(Socket&& connected, int own_number, bool crosses_network) {
    socket = std::move(connected);
    number = own_number;
    // The kernel forgets the peer's address when the connection breaks.
    if (!crosses_network) return;
    ends = text("from {} to {}", local_address(socket.get()).unmapped().to_string(),
                remote_address(socket.get()).unmapped().to_string());
  }

  Socket socket;
  int number = main_flow;
  std::string ends;  ///< The addresses, unless no network lies between them.
  // Only the sender uses these.
  std::string interface;
  int reported_speed = 0;
  bool is_proven = false;
  // Only the receiver uses these. `ahead` is the part of `buffer` that is still unused.
  std::size_t padding_left = 0;
  Bytes buffer;
  std::span<std::byte> ahead;
};

/// Returns the flow with that number, or null.
[[gnu::noinline]] inline TcpFlow* find_flow(TcpFlow& main, std::list<TcpFlow>& subflows,
                                            int number) {
  if (number == main_flow) return &main;
  return find_in(subflows, [number](const TcpFlow& flow) { return flow.number == number; });
}

}  // namespace ccl::inline v1::detail
