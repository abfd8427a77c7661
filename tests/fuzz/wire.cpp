#include <ccl/detail/bootstrap/rendezvous_wire.hpp>
#include <ccl/detail/membership/membership.hpp>
#include <ccl/detail/socket/connection.hpp>

#include "fuzz.hpp"

using namespace ccl::detail;
using namespace ccl::testing;

static void check_join_request(ccl::ByteView bytes) {
  Decoder in{bytes};
  JoinRequest request;
  if (!unpack(in, request)) return;
  const ccl::Bytes written = pack(request);
  Decoder again{written};
  JoinRequest copy;
  insist(request.rank < request.size && unpack(again, copy));
}

static void check_peer_info(ccl::ByteView bytes) {
  const auto peer_info = decode_peer_info(bytes, 1);
  if (!peer_info) return;
  insist(encode_peer_info(*decode_peer_info(encode_peer_info(*peer_info), 1)) ==
         encode_peer_info(*peer_info));
  (void)compare_shared_settings({PeerInfo{}, *peer_info});
}

/// Feeds the bytes as frames to the control plane of a rank that waits in a call, or shrinks.
static void check_control_plane(ccl::ByteView bytes, bool shrinks) {
  constexpr int size = 4;
  std::vector<std::shared_ptr<Mailbox>> mailboxes(size);
  Membership rank{0, size, {}, {}, *Family::create(), false};
  ControlThread& thread = rank.family->thread;
  for (auto& mailbox : mailboxes) mailbox = std::make_shared<Mailbox>(thread.loop());
  mailboxes[0] = rank.mailbox;
  rank.peer_infos.resize(size);
  rank.diagnosis.report(WaitKind::host_collective,
                        Wait{{Activity::host, {}, true}, 1, Clock::now() - std::chrono::hours{1}});
  if (shrinks) insist(rank.recovery.begin({}));

  std::array<int, 2> ends{};
  insist(::socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends.data()) == 0);
  (void)send_some(Descriptor{ends[1]}.get(), bytes);
  Latch closed;
  const Connection connection{rank.control.loop(), Descriptor{ends[0]}, 1024,
                              [&](ccl::ByteView frame) { rank.control.receive(frame); },
                              [&] { closed.open(); }};
  rank.control.start(thread, mailboxes, [] { return std::unique_ptr<ControlChannel>{}; });
  insist(!thread.start());
  closed.wait();
  rank.control.leave({});
}

static void check(FuzzInput input) {
  if (input.size == 0) return;
  const ccl::ByteView rest = input.bytes().subspan(1);
  if (input.data[0] % 4 == 0) return check_join_request(rest);
  if (input.data[0] % 4 == 1) return check_peer_info(rest);
  check_control_plane(rest, input.data[0] % 4 == 3);
}

CCL_FUZZ_WITH(check)
