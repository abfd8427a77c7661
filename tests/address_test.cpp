#include <fcntl.h>

#include <array>
#include <ccl/detail/os/address.hpp>
#include <ccl/detail/os/socket.hpp>
#include <random>
#include <string>
#include <vector>

#include "support/catch.hpp"
#include "support/sockets.hpp"

namespace {

using namespace ccl;
using namespace ccl::detail;
using namespace ccl::testing;

Bytes encoded(const SocketAddress& address) {
  Encoder out;
  address.encode(out);
  return out.take();
}

bool lists_the_forms(const Error& error) {
  return error.code() == Errc::invalid_argument &&
         mentions(error, "ipv4:port, [ipv6]:port and host:port");
}

}  // namespace

TEST_CASE("numeric addresses print as they were written", "[address]") {
  const std::string written = GENERATE("127.0.0.1:1", "192.0.2.7:65535", "[::1]:29500",
                                       "[2001:db8::5]:80", "[fe80::1%lo]:7", "[fe80::1%987654]:7");
  CHECK(value_of(parse_address(written)).to_string() == written);
}

TEST_CASE("addresses know their kind", "[address]") {
  CHECK(value_of(parse_address("localhost:80")) == SocketAddress::loopback().with_port(80));
  CHECK(SocketAddress::loopback().is_loopback());
  CHECK(value_of(parse_address("127.0.1.1:1")).is_loopback());
  CHECK(value_of(parse_address("[::1]:1")).is_loopback());
  CHECK_FALSE(value_of(parse_address("192.0.2.7:1")).is_loopback());
  CHECK(value_of(parse_address("169.254.3.4:1")).is_link_local());
  CHECK(value_of(parse_address("[fe80::1]:1")).is_link_local());
  CHECK_FALSE(value_of(parse_address("[fd00::1]:1")).is_link_local());
  CHECK(value_of(parse_address("[::1]:9")).on_any_interface().to_string() == "[::]:9");
  CHECK(SocketAddress::unix_name("name").is_unix());
  CHECK(SocketAddress::unix_name("name").to_string() == "@name");
  CHECK(SocketAddress{}.empty());
}

TEST_CASE("a malformed address is refused with the accepted forms", "[address]") {
  const std::string written = GENERATE(
      "", "127.0.0.1", "localhost", "127.0.0.1:", "127.0.0.1:0", "127.0.0.1:70000", "127.0.0.1:-1",
      "127.0.0.1:80x", "127.0.0.1:4294967377", ":80", "::1", "::1:80", "2001:db8::5", "[::1]",
      "[::1:80", "[]:80", "[127.0.0.1]:80", "[fe80::1%]:80", "[fe80::1%no-such-if]:80", "127.1:80",
      "256.0.0.1:80", "two words:80", "a..b:80", "tcp://localhost:80", "nowhere.invalid:80");
  CAPTURE(written);
  const Result<SocketAddress> address = parse_address(written);
  REQUIRE_FALSE(address);
  CHECK(lists_the_forms(address.error()));
}

// Through read_address, so that a mutant that happens to be a name is not looked up.
TEST_CASE("mutated addresses are read faithfully or refused", "[address]") {
  const std::array<std::string, 4> seeds{"10.1.2.3:500", "[2001:db8::5]:80", "[fe80::1%1]:7",
                                         "node-3.example:29500"};
  const std::string alphabet{"0123456789abf.:[]%- \0\xff", 22};
  std::mt19937 random{1};
  int accepted = 0;
  int refused = 0;
  for (int round = 0; round < 5000; ++round) {
    std::string written = seeds[random() % seeds.size()];
    for (auto edits = 1 + random() % 3; edits > 0; --edits) {
      const std::size_t at = random() % written.size();
      const std::size_t removed = random() % 2;
      const std::size_t added = random() % 2;
      written.replace(at, removed, added, alphabet[random() % alphabet.size()]);
    }
    CAPTURE(written);
    const Result<HostPort> parts = parse_host_port(written);
    ++(parts ? accepted : refused);
    if (!parts) {
      REQUIRE(lists_the_forms(parts.error()));
      continue;
    }
    REQUIRE(parts->port == std::stoi(written.substr(written.rfind(':') + 1)));
    REQUIRE(parts->name.empty() != parts->numeric.empty());
    if (!parts->name.empty()) continue;
    const SocketAddress address = value_of(resolve_address(*parts));
    REQUIRE(value_of(parse_host_port(address.to_string())).numeric == parts->numeric);
  }
  CHECK(accepted > 500);
  CHECK(refused > 500);
}

TEST_CASE("addresses cross the wire, and damaged ones fail the decoder", "[address]") {
  const std::vector<SocketAddress> addresses{{},
                                             value_of(parse_address("192.0.2.7:80")),
                                             value_of(parse_address("[fe80::1%3]:7")),
                                             SocketAddress::unix_name("some name")};
  std::mt19937 random{2};
  for (const SocketAddress& address : addresses) {
    const Bytes wire = encoded(address);
    Decoder whole{wire};
    CHECK(SocketAddress::decode(whole) == address);
    CHECK(whole.finished());

    for (int round = 0; round < 500; ++round) {
      Bytes damaged = wire;
      damaged[random() % damaged.size()] = static_cast<std::byte>(random() % 18);
      if (round % 4 == 0) damaged.resize(random() % damaged.size());
      Decoder in{damaged};
      const SocketAddress read = SocketAddress::decode(in);
      if (!in.ok()) REQUIRE(read.empty());
      if (in.finished()) REQUIRE(encoded(read) == damaged);
      REQUIRE_FALSE(read.to_string().empty());
    }
  }
}

TEST_CASE("a listener reports its address, and holds it alone", "[socket]") {
  const SocketAddress any = GENERATE(from_range(local_addresses()));
  const Listener listener = value_of(listen_on(any));
  CHECK(listener.address != any);
  CHECK((::fcntl(listener.socket.get(), F_GETFD) & FD_CLOEXEC) != 0);
  CHECK(accept_from(listener.socket.get()).failure == EAGAIN);

  const Result<Listener> second = listen_on(listener.address);
  REQUIRE_FALSE(second);
  CHECK(second.error().code() == Errc::system);
  CHECK(mentions(second.error(), listener.address.to_string()));
}

TEST_CASE("a unix name that is too long is refused, not cut", "[socket]") {
  CHECK_FALSE(listen_on(SocketAddress::unix_name(std::string(108, 'x'))));
  CHECK_FALSE(listen_on(SocketAddress::unix_name(std::string(500, 'x'))));
}

TEST_CASE("a descriptor crosses a unix socket", "[socket]") {
  const Listener listener = value_of(listen_on(SocketAddress::unix_name("")));
  Descriptor sender = connect_plainly(listener.address);
  const Descriptor receiver = accept_from(listener.socket.get()).socket;
  CHECK_FALSE(value_of(receive_descriptor(receiver.get())));

  REQUIRE(*try_send_descriptor(sender.get(), listener.socket.get()));
  const Descriptor copy = value_of(receive_descriptor(receiver.get()));
  CHECK(local_address(copy.get()) == listener.address);
  CHECK((::fcntl(copy.get(), F_GETFD) & FD_CLOEXEC) != 0);

  send_some(sender.get(), bytes_of("x"));
  CHECK_FALSE(receive_descriptor(receiver.get()));

  sender = {};
  CHECK(receive_descriptor(receiver.get()).error().code() == Errc::peer_lost);
  CHECK(try_send_descriptor(receiver.get(), copy.get()).error().code() == Errc::peer_lost);
}
