#include <algorithm>
#include <array>
#include <ccl/detail/os/archive.hpp>
#include <ccl/detail/socket/acceptor.hpp>
#include <ccl/detail/socket/connection.hpp>
#include <ccl/detail/socket/dial.hpp>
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

/// An acceptor, and a loop that the test turns by hand.
struct Server {
  explicit Server(const SocketAddress& any = SocketAddress::loopback(),
                  AcceptorLimits limits = {}) {
    Listener listener = value_of(listen_on(any));
    address = listener.address;
    acceptor = std::make_unique<Acceptor>(
        *loop, std::move(listener), job_key,
        [this](Descriptor& socket, SocketHeader sent) {
          accepted.push_back(std::move(socket));
          header = sent;
        },
        [](const Error&) {}, limits);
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
                          SocketHeader sent = {}) const {
    std::optional<Result<Descriptor>> outcome;
    std::unique_ptr<ClientHandshake> call;
    call = std::make_unique<ClientHandshake>(*loop, target, key, sent, [&](Dialed& dialed) {
      call.reset();
      outcome.emplace(std::move(dialed.socket));
    });
    if (!run_until([&] { return outcome.has_value(); })) throw Error{Errc::aborted, "no outcome"};
    return std::move(*outcome);
  }

  /// Both ends of an accepted connection.
  std::pair<Descriptor, Descriptor> connect() {
    Descriptor near = value_of(dial(address, job_key));
    return {std::move(near), std::move(accepted.back())};
  }

  /// Reads one handshake message from a plain socket.
  template <class Message>
  Message receive(const Descriptor& socket) const {
    PartialMessage<Message> partial;
    run_until([&] { return partial.read(socket.get()).ended || partial.complete(); });
    REQUIRE(partial.complete());
    return partial.message;
  }

  std::unique_ptr<EventLoop> loop = value_of(EventLoop::create());
  SocketAddress address;
  std::unique_ptr<Acceptor> acceptor;
  std::vector<Descriptor> accepted;
  SocketHeader header;
};

/// A connection and all that it reported.
struct End {
  End(const Server& server, Descriptor socket, std::size_t max_frame = 1 << 24)
      : connection{*server.loop, std::move(socket), max_frame,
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

HandshakeResponse response_for(const HandshakeChallenge& challenge,
                               HandshakeRole role = HandshakeRole::client) {
  HandshakeResponse response;
  response.mac = handshake_mac(job_key, role, challenge, response);
  return response;
}

/// A listener that is no acceptor: it hands each client to `treat`, then keeps it open or not.
struct Impostor {
  Impostor(const Server& server, const std::function<bool(int)>& treat)
      : watch{server.loop->watch(listener.socket.get(), EPOLLIN, [this, treat](std::uint32_t) {
          ++calls;
          client = accept_from(listener.socket.get()).socket;
          if (!treat(client.get())) client = {};
        })} {}

  Listener listener = value_of(listen_on(SocketAddress::loopback()));
  Descriptor client;
  int calls = 0;
  Watch watch;
};

}  // namespace

TEST_CASE("an acceptor accepts a holder of the key, with its header", "[acceptor]") {
  Server server{GENERATE(from_range(local_addresses()))};
  for (const SocketHeader sent :
       {SocketHeader{}, SocketHeader{1, 2, 3}, SocketHeader{-1, 7, UINT64_MAX}}) {
    CHECK(server.dial(server.address, job_key, sent));
    CHECK(pack(server.header) == pack(sent));
  }
  CHECK(server.dial(server.address, {1, 3}).error().code() == Errc::mismatch);
  CHECK(server.accepted.size() == 3);

  server.acceptor.reset();
  CHECK(server.dial(server.address, job_key).error().code() == Errc::peer_lost);
}

TEST_CASE("an acceptor takes a response in pieces and reads nothing past it", "[acceptor]") {
  Server server;
  const Descriptor socket = connect_plainly(server.address);
  const Bytes wire =
      Encoder{}.value(response_for(server.receive<HandshakeChallenge>(socket))).value('!').take();
  send_some(socket.get(), ByteView{wire}.first(3));
  server.run_for(5ms);
  send_some(socket.get(), ByteView{wire}.subspan(3));
  REQUIRE(server.run_until([&] { return !server.accepted.empty(); }));
  CHECK(server.receive<char>(server.accepted[0]) == '!');
}

TEST_CASE("an acceptor refuses a response that is not for this challenge", "[acceptor]") {
  Server server;
  const Descriptor earlier = connect_plainly(server.address);
  const auto old_challenge = server.receive<HandshakeChallenge>(earlier);
  const Descriptor socket = connect_plainly(server.address);
  const auto challenge = server.receive<HandshakeChallenge>(socket);
  HandshakeResponse response = response_for(challenge);
  SECTION("replayed") { response = response_for(old_challenge); }
  SECTION("made for the other direction") {
    response = response_for(challenge, HandshakeRole::server);
  }
  SECTION("with a changed header") { response.header.topic = 1; }
  send_whole(socket.get(), response);
  CHECK(server.receive<Key>(socket) == Key{});
  CHECK(server.accepted.empty());
}

TEST_CASE("an acceptor drops clients that speak something else", "[acceptor]") {
  Server server{GENERATE(from_range(local_addresses()))};
  std::mt19937 random{4};
  for (int round = 0; round < 50; ++round) {
    const Descriptor stranger = connect_plainly(server.address);
    send_some(stranger.get(), round == 0 ? to_bytes("GET /health HTTP/1.1\r\n\r\n")
                                         : random_bytes(random, 8 + random() % 1000));
    REQUIRE(server.run_until([&] { return was_hung_up_on(stranger); }));
  }
  CHECK(server.accepted.empty());
  CHECK(server.dial(server.address, job_key));
}

TEST_CASE("silent clients are evicted oldest first, time out, and delay no member", "[acceptor]") {
  Server server{GENERATE(from_range(local_addresses())), {.max_pending = 4, .timeout = 500ms}};
  std::vector<Descriptor> silent(20);
  for (Descriptor& socket : silent) socket = connect_plainly(server.address);
  CHECK(server.dial(server.address, job_key));
  for (std::size_t i = 0; i < silent.size(); ++i) CHECK(was_hung_up_on(silent[i]) == (i < 17));
  CHECK(server.run_until([&] { return was_hung_up_on(silent.back()); }));
}

TEST_CASE("an acceptor out of descriptors neither spins nor gives up", "[acceptor]") {
  REQUIRE(eventually(no_root_runs));
  CHECK(ForkedChild{[] {
          Server server;
          const Descriptor waiting = connect_plainly(server.address);
          // A first turn, while a sanitizer can still open what it needs.
          if (!server.dial(server.address, job_key) || !limit_descriptors(64)) return false;
          const Descriptor first = connect_plainly(server.address);
          const Descriptor second = connect_plainly(server.address);
          std::vector<Descriptor> ballast;
          while (ballast.emplace_back(::dup(first.get()))) continue;
          const std::clock_t before = std::clock();
          server.run_for(300ms);
          const bool slept = std::clock() - before < CLOCKS_PER_SEC / 10;
          ballast.clear();
          return slept && was_hung_up_on(waiting) && server.dial(server.address, job_key);
        }}.succeeded());
}

TEST_CASE("an acceptor may be destroyed by its own callback", "[acceptor]") {
  Server server;
  Listener listener = value_of(listen_on(SocketAddress::loopback()));
  const SocketAddress address = listener.address;
  server.acceptor = std::make_unique<Acceptor>(
      *server.loop, std::move(listener), job_key,
      [&](Descriptor& socket, SocketHeader) {
        server.acceptor.reset();
        server.accepted.push_back(std::move(socket));
      },
      [](const Error&) {});
  CHECK(server.dial(address, job_key));
  CHECK(server.accepted.size() == 1);
}

TEST_CASE("a forked child neither breaks an acceptor nor keeps it open", "[acceptor]") {
  REQUIRE(eventually(no_root_runs));
  Server server;
  CHECK(ForkedChild{[&] {
          server.acceptor.reset();
          return true;
        }}.succeeded());
  CHECK(server.dial(server.address, job_key));

  const ForkedChild holder{[] { return ::pause() == 0; }};
  server.acceptor.reset();
  CHECK(server.dial(server.address, job_key).error().code() == Errc::peer_lost);
}

TEST_CASE("a client says what is wrong with a listener that is no acceptor of its job",
          "[acceptor]") {
  const Server server;
  const auto error_from = [&](const std::function<bool(int)>& treat) {
    const Impostor impostor{server, treat};
    return Error{server.dial(impostor.listener.address, job_key).error()};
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

TEST_CASE("a client that is hung up on tries again, but not for ever", "[acceptor]") {
  const Server server;
  const Impostor impostor{server, [](int) { return false; }};
  CHECK(server.dial(impostor.listener.address, job_key).error().code() == Errc::timeout);
  CHECK(impostor.calls > 3);
}

TEST_CASE("frames arrive whole and in order, also when both ends close", "[connection]") {
  Server server{GENERATE(from_range(local_addresses()))};
  auto [near, far] = server.connect();
  End left{server, std::move(near)};
  End right{server, std::move(far)};
  std::mt19937 random{5};
  std::vector<Bytes> frames{Bytes{}, Bytes(8 << 20, std::byte{7})};
  for (int i = 0; i < 100; ++i) frames.push_back(random_bytes(random, random() % 3000));

  for (const Bytes& frame : frames) left.connection.send(frame);
  CHECK_FALSE(left.connection.flushed());
  left.connection.close_after_sending();
  left.connection.send(bytes_of("too late"));
  right.connection.send(bytes_of("short"));
  right.connection.close_after_sending();
  REQUIRE(server.run_until([&] { return left.closings == 1 && right.closings == 1; }));
  CHECK((right.frames == frames));
  CHECK(left.frames == std::vector<Bytes>{to_bytes("short")});
}

TEST_CASE("frames that came before a reset are delivered first", "[connection]") {
  Server server{GENERATE(from_range(local_addresses()))};
  auto [near, far] = server.connect();
  End end{server, std::move(near)};
  end.connection.send(bytes_of("never read, so that closing resets"));
  send_some(far.get(), Encoder{}.string("last words").value(100).take());
  far = {};
  for (int i = 0; i < 3; ++i) end.connection.send(bytes_of("raises no SIGPIPE"));
  CHECK(end.closings == 0);
  REQUIRE(server.run_until([&] { return end.closings > 0; }));
  CHECK(end.frames == std::vector<Bytes>{to_bytes("last words")});
  server.run_for(2ms);
  CHECK(end.closings == 1);
}

TEST_CASE("a frame over the limit closes the connection", "[connection]") {
  Server server;
  auto [near, far] = server.connect();
  const End end{server, std::move(near), 4};
  send_some(far.get(), Encoder{}.string("four").value(5).take());
  REQUIRE(server.run_until([&] { return end.closings == 1; }));
  CHECK(end.frames == std::vector<Bytes>{to_bytes("four")});
  CHECK(server.run_until([&, &peer = far] { return was_hung_up_on(peer); }));
}

TEST_CASE("a connection may be destroyed by its own callbacks", "[connection]") {
  Server server;
  auto [near, far] = server.connect();
  std::vector<Bytes> frames;
  std::unique_ptr<Connection> receiver;
  std::unique_ptr<Connection> sender;
  receiver = std::make_unique<Connection>(
      *server.loop, std::move(near), 100,
      [&](ByteView frame) {
        receiver.reset();
        frames.emplace_back(frame.begin(), frame.end());
      },
      [] {});
  sender = std::make_unique<Connection>(
      *server.loop, std::move(far), 100, [](ByteView) {}, [&] { sender.reset(); });
  sender->send(bytes_of("one"));
  sender->send(bytes_of("two"));
  REQUIRE(server.run_until([&] { return !sender; }));
  CHECK(frames == std::vector<Bytes>{to_bytes("one")});
}

TEST_CASE("an archive reads back what it wrote, and refuses any part of it", "[archive]") {
  const std::list<std::string> names{"one", "", "three"};
  const Bytes wire = pack(true, names, std::optional{7}, std::optional<int>{},
                          MaybeError{Error{Errc::timeout, "late", 1, 5}});
  for (std::size_t size = 0; size <= wire.size(); ++size) {
    Decoder in{ByteView{wire}.first(size)};
    bool flag = false;
    std::list<std::string> read;
    std::optional<int> present;
    std::optional<int> absent;
    MaybeError error;
    REQUIRE(unpack(in, flag, read, present, absent, error) == (size == wire.size()));
    if (size < wire.size()) continue;
    CHECK((flag && read == names && present == 7 && !absent));
    CHECK((error->code() == Errc::timeout && error->what() == "late"sv));
    CHECK((error->culprit() == 1 && error->culprit_in_job() == 5));
  }
}

TEST_CASE("an archive does not trust the length of a list", "[archive]") {
  const Bytes wire = pack(UINT32_MAX, 1, 2);
  Decoder in{wire};
  std::vector<int> items;
  CHECK_FALSE(unpack(in, items));
  CHECK(items.size() <= 3);
}

TEST_CASE("an archive takes a long list only of what each rank has one of", "[archive]") {
  const auto is_accepted = [](const auto& list) {
    const Bytes wire = pack(list);
    Decoder in{wire};
    std::remove_cvref_t<decltype(list)> copy;
    return unpack(in, copy);
  };
  CHECK(is_accepted(std::vector<int>(20000)));
  CHECK(is_accepted(std::vector<Bytes>(20000)));
  CHECK(is_accepted(std::list<std::string>(255)));
  CHECK_FALSE(is_accepted(std::list<std::string>(256)));
  CHECK_FALSE(is_accepted(Routes(256, SocketAddress::loopback())));
}
