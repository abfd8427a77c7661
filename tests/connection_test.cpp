#include <algorithm>
#include <array>
#include <ccl/detail/socket/acceptor.hpp>
#include <ccl/detail/socket/connection.hpp>
#include <chrono>
#include <ctime>
#include <functional>
#include <memory>
#include <optional>
#include <random>
#include <utility>
#include <vector>

#include "support/catch.hpp"
#include "support/sockets.hpp"

namespace {

using namespace ccl;
using namespace ccl::detail;
using namespace ccl::testing;
using namespace std::literals;

constexpr Key job_key{1, 2};

/// A gate, and a loop that the test turns by hand.
struct Door {
  explicit Door(const SocketAddress& any = SocketAddress::loopback(), AcceptorLimits limits = {}) {
    Listener listener = value_of(listen_on(any));
    address = listener.address;
    gate = std::make_unique<Acceptor>(
        *loop, std::move(listener), job_key,
        [this](Descriptor socket, Bytes words) {
          admitted.push_back(std::move(socket));
          greeting = std::move(words);
        },
        limits);
  }

  void run_for(std::chrono::milliseconds duration) const {
    const Timer end = loop->after(duration, [this] { loop->stop(); });
    loop->run();
  }

  bool run_until(const std::function<bool()>& condition) const {
    const Clock::time_point deadline = Clock::now() + 20s;
    while (!condition()) {
      if (Clock::now() > deadline) return false;
      run_for(0ms);
    }
    return true;
  }

  Result<Descriptor> dial(const SocketAddress& target, const Key& key,
                          const Bytes& words = {}) const {
    std::optional<Result<Descriptor>> outcome;
    std::unique_ptr<ClientHandshake> call;
    call = std::make_unique<ClientHandshake>(*loop, target, key, words,
                                             [&](Result<Descriptor> socket) {
                                               call.reset();
                                               outcome.emplace(std::move(socket));
                                             });
    if (!run_until([&] { return outcome.has_value(); })) throw Error{Errc::aborted, "no outcome"};
    return std::move(*outcome);
  }

  /// Both ends of an admitted connection.
  std::pair<Descriptor, Descriptor> connect() {
    Descriptor near = value_of(dial(address, job_key));
    return {std::move(near), std::move(admitted.back())};
  }

  /// Reads one handshake message from a plain socket.
  template <class Message>
  Message receive(const Descriptor& socket) const {
    Arriving<Message> arriving;
    run_until([&] { return arriving.read(socket.get()).ended || arriving.whole(); });
    REQUIRE(arriving.whole());
    return arriving.message;
  }

  std::unique_ptr<EventLoop> loop = value_of(EventLoop::create());
  SocketAddress address;
  std::unique_ptr<Acceptor> gate;
  std::vector<Descriptor> admitted;
  Bytes greeting;
};

/// A connection and all that it reported.
struct End {
  End(const Door& door, Descriptor socket, std::size_t max_frame = 1 << 24)
      : connection{*door.loop, std::move(socket), max_frame,
                   [this](ByteView frame) { frames.emplace_back(frame.begin(), frame.end()); },
                   [this] { ++closings; }} {}

  std::vector<Bytes> frames;
  int closings = 0;
  Connection connection;
};

bool was_hung_up_on(const Descriptor& socket) {
  std::array<std::byte, 512> discarded{};
  while (true) {
    const SocketTransfer received = receive_some(socket.get(), discarded);
    if (received.bytes == 0) return received.ended;
  }
}

HandshakeClaim claim_for(const HandshakeChallenge& challenge, Prover prover = Prover::dial) {
  HandshakeClaim claim;
  claim.mac = handshake_mac(job_key, prover, challenge, claim);
  return claim;
}

/// A listener that is no gate: it hands each caller to `treat`, then keeps it open or not.
struct Impostor {
  Impostor(const Door& door, const std::function<bool(int)>& treat)
      : watch{door.loop->watch(listener.socket.get(), EPOLLIN, [this, treat](std::uint32_t) {
          ++calls;
          caller = accept_from(listener.socket.get()).socket;
          if (!treat(caller.get())) caller = {};
        })} {}

  Listener listener = value_of(listen_on(SocketAddress::loopback()));
  Descriptor caller;
  int calls = 0;
  Watch watch;
};

}  // namespace

TEST_CASE("a gate admits a holder of the key, with its greeting", "[gate]") {
  Door door{GENERATE(from_range(local_addresses()))};
  std::mt19937 random{3};
  for (const std::size_t size : {std::size_t{0}, std::size_t{5}, max_greeting}) {
    const Bytes words = random_bytes(random, size);
    CHECK(door.dial(door.address, job_key, words));
    CHECK(door.greeting == words);
  }
  CHECK(door.dial(door.address, job_key, Bytes(max_greeting + 1)).error().code() ==
        Errc::invalid_argument);
  CHECK(door.dial(door.address, {1, 3}).error().code() == Errc::mismatch);
  CHECK(door.admitted.size() == 3);

  door.gate.reset();
  CHECK(door.dial(door.address, job_key).error().code() == Errc::peer_lost);
}

TEST_CASE("a gate takes a claim in pieces and reads nothing past it", "[gate]") {
  Door door;
  const Descriptor socket = connect_plainly(door.address);
  const Bytes wire =
      Encoder{}.value(claim_for(door.receive<HandshakeChallenge>(socket))).value('!').take();
  send_some(socket.get(), ByteView{wire}.first(3));
  door.run_for(5ms);
  send_some(socket.get(), ByteView{wire}.subspan(3));
  REQUIRE(door.run_until([&] { return !door.admitted.empty(); }));
  CHECK(door.receive<char>(door.admitted[0]) == '!');
}

TEST_CASE("a gate refuses a claim that is not for this challenge", "[gate]") {
  Door door;
  const Descriptor earlier = connect_plainly(door.address);
  const auto old_challenge = door.receive<HandshakeChallenge>(earlier);
  const Descriptor socket = connect_plainly(door.address);
  const auto challenge = door.receive<HandshakeChallenge>(socket);
  HandshakeClaim claim = claim_for(challenge);
  SECTION("replayed") { claim = claim_for(old_challenge); }
  SECTION("made for the other direction") { claim = claim_for(challenge, Prover::gate); }
  SECTION("with a changed greeting") { claim.greeting[9] = std::byte{1}; }
  SECTION("with a greeting that is too long") {
    claim.greeting_size = max_greeting + 1;
    claim.mac = handshake_mac(job_key, Prover::dial, challenge, claim);
  }
  send_whole(socket.get(), claim);
  CHECK(door.receive<Key>(socket) == Key{});
  CHECK(door.admitted.empty());
}

TEST_CASE("a gate drops callers that speak something else", "[gate]") {
  Door door{GENERATE(from_range(local_addresses()))};
  std::mt19937 random{4};
  for (int round = 0; round < 50; ++round) {
    const Descriptor stranger = connect_plainly(door.address);
    send_some(stranger.get(), round == 0 ? to_bytes("GET /health HTTP/1.1\r\n\r\n")
                                         : random_bytes(random, 8 + random() % 1000));
    REQUIRE(door.run_until([&] { return was_hung_up_on(stranger); }));
  }
  CHECK(door.admitted.empty());
  CHECK(door.dial(door.address, job_key));
}

TEST_CASE("silent callers are evicted oldest first, time out, and delay no member", "[gate]") {
  Door door{GENERATE(from_range(local_addresses())), {.pending = 4, .patience = 500ms}};
  std::vector<Descriptor> silent(20);
  for (Descriptor& socket : silent) socket = connect_plainly(door.address);
  CHECK(door.dial(door.address, job_key));
  for (std::size_t i = 0; i < silent.size(); ++i) CHECK(was_hung_up_on(silent[i]) == (i < 17));
  CHECK(door.run_until([&] { return was_hung_up_on(silent.back()); }));
}

TEST_CASE("a gate out of descriptors neither spins nor gives up", "[gate]") {
  REQUIRE(eventually(no_root_runs));
  CHECK(ForkedChild{[] {
          Door door;
          const Descriptor waiting = connect_plainly(door.address);
          // A first turn, while a sanitizer can still open what it needs.
          if (!door.dial(door.address, job_key) || !limit_descriptors(64)) return false;
          const Descriptor first = connect_plainly(door.address);
          const Descriptor second = connect_plainly(door.address);
          std::vector<Descriptor> ballast;
          while (ballast.emplace_back(::dup(first.get()))) continue;
          const std::clock_t before = std::clock();
          door.run_for(300ms);
          const bool slept = std::clock() - before < CLOCKS_PER_SEC / 10;
          ballast.clear();
          return slept && was_hung_up_on(waiting) && door.dial(door.address, job_key);
        }}.succeeded());
}

TEST_CASE("a gate may be destroyed by its own callback", "[gate]") {
  Door door;
  Listener listener = value_of(listen_on(SocketAddress::loopback()));
  const SocketAddress address = listener.address;
  door.gate = std::make_unique<Acceptor>(*door.loop, std::move(listener), job_key,
                                         [&](Descriptor socket, const Bytes&) {
                                           door.gate.reset();
                                           door.admitted.push_back(std::move(socket));
                                         });
  CHECK(door.dial(address, job_key));
  CHECK(door.admitted.size() == 1);
}

TEST_CASE("a forked child neither breaks a gate nor keeps it open", "[gate]") {
  REQUIRE(eventually(no_root_runs));
  Door door;
  CHECK(ForkedChild{[&] {
          door.gate.reset();
          return true;
        }}.succeeded());
  CHECK(door.dial(door.address, job_key));

  const ForkedChild holder{[] { return ::pause() == 0; }};
  door.gate.reset();
  CHECK(door.dial(door.address, job_key).error().code() == Errc::peer_lost);
}

TEST_CASE("a dial says what is wrong with a listener that is no gate of its job", "[gate]") {
  const Door door;
  const auto error_from = [&](const std::function<bool(int)>& treat) {
    const Impostor impostor{door, treat};
    return Error{door.dial(impostor.listener.address, job_key).error()};
  };
  CHECK(mentions(
      error_from([](int socket) { return send_some(socket, bytes_of("220 ready\r\n")).bytes > 0; }),
      "is not ccl's"));
  CHECK(mentions(
      error_from([](int socket) { return send_whole(socket, HandshakeChallenge{.version = 99}); }),
      "version 99"));
  CHECK(mentions(error_from([](int socket) {
                   return send_whole(socket, HandshakeChallenge{}) && send_whole(socket, Key{5, 6});
                 }),
                 "another job"));
}

TEST_CASE("a dial that is hung up on tries again, but not for ever", "[gate]") {
  const Door door;
  const Impostor impostor{door, [](int) { return false; }};
  CHECK(door.dial(impostor.listener.address, job_key).error().code() == Errc::timeout);
  CHECK(impostor.calls > 3);
}

TEST_CASE("frames arrive whole and in order, also when both ends close", "[connection]") {
  Door door{GENERATE(from_range(local_addresses()))};
  auto [near, far] = door.connect();
  End left{door, std::move(near)};
  End right{door, std::move(far)};
  std::mt19937 random{5};
  std::vector<Bytes> frames{Bytes{}, Bytes(8 << 20, std::byte{7})};
  for (int i = 0; i < 100; ++i) frames.push_back(random_bytes(random, random() % 3000));

  for (const Bytes& frame : frames) left.connection.send(frame);
  CHECK_FALSE(left.connection.flushed());
  left.connection.close_after_sending();
  left.connection.send(bytes_of("too late"));
  right.connection.send(bytes_of("short"));
  right.connection.close_after_sending();
  REQUIRE(door.run_until([&] { return left.closings == 1 && right.closings == 1; }));
  CHECK((right.frames == frames));
  CHECK(left.frames == std::vector<Bytes>{to_bytes("short")});
}

TEST_CASE("frames that came before a reset are delivered first", "[connection]") {
  Door door{GENERATE(from_range(local_addresses()))};
  auto [near, far] = door.connect();
  End end{door, std::move(near)};
  end.connection.send(bytes_of("never read, so that closing resets"));
  send_some(far.get(), Encoder{}.string("last words").value(100).take());
  far = {};
  for (int i = 0; i < 3; ++i) end.connection.send(bytes_of("raises no SIGPIPE"));
  CHECK(end.closings == 0);
  REQUIRE(door.run_until([&] { return end.closings > 0; }));
  CHECK(end.frames == std::vector<Bytes>{to_bytes("last words")});
  door.run_for(2ms);
  CHECK(end.closings == 1);
}

TEST_CASE("a frame over the limit closes the connection", "[connection]") {
  Door door;
  auto [near, far] = door.connect();
  const End end{door, std::move(near), 4};
  send_some(far.get(), Encoder{}.string("four").value(5).take());
  REQUIRE(door.run_until([&] { return end.closings == 1; }));
  CHECK(end.frames == std::vector<Bytes>{to_bytes("four")});
  CHECK(door.run_until([&, &peer = far] { return was_hung_up_on(peer); }));
}

TEST_CASE("a connection may be destroyed by its own callbacks", "[connection]") {
  Door door;
  auto [near, far] = door.connect();
  std::vector<Bytes> frames;
  std::unique_ptr<Connection> receiver;
  std::unique_ptr<Connection> sender;
  receiver = std::make_unique<Connection>(
      *door.loop, std::move(near), 100,
      [&](ByteView frame) {
        receiver.reset();
        frames.emplace_back(frame.begin(), frame.end());
      },
      [] {});
  sender = std::make_unique<Connection>(
      *door.loop, std::move(far), 100, [](ByteView) {}, [&] { sender.reset(); });
  sender->send(bytes_of("one"));
  sender->send(bytes_of("two"));
  REQUIRE(door.run_until([&] { return !sender; }));
  CHECK(frames == std::vector<Bytes>{to_bytes("one")});
}
