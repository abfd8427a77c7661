#include <bit>
#include <ccl/bootstrap/socket.hpp>
#include <ccl/unique_id.hpp>
#include <random>
#include <string>

#include "support/catch.hpp"
#include "support/environment.hpp"
#include "support/ids.hpp"
#include "support/sockets.hpp"

namespace {

using namespace ccl;
using namespace ccl::detail;
using namespace ccl::testing;

UniqueId id_at(const std::string& comm_id, const std::string& secret = "secret") {
  return UniqueId::generate({.comm_id = comm_id, .secret = secret, .socket_ifname = "lo"});
}

Key token_of(const UniqueId& id) { return contact_in(id).token; }
SocketAddress root_of(const UniqueId& id) { return contact_in(id).address; }

/// The message of the `invalid_argument` that `call` throws.
template <class Call>
std::string refusal(Call call) {
  try {
    call();
  } catch (const Error& error) {
    CHECK(error.code() == Errc::invalid_argument);
    return error.what();
  }
  return "accepted";
}

bool parse_says(const std::string& word, std::string_view expected) {
  return refusal([&] { UniqueId::parse(word); }).find(expected) != std::string::npos;
}

Error exchange_error(const IdBytes& bytes) {
  return SocketBootstrap{std::bit_cast<UniqueId>(bytes), 0, 1}.exchange({}, {}).error();
}

}  // namespace

TEST_CASE("generated IDs differ, and survive being text", "[unique_id]") {
  const UniqueId first = UniqueId::generate({.socket_ifname = "lo"});
  const UniqueId second = UniqueId::generate({.socket_ifname = "lo"});
  CHECK(static_cast<bool>(first));
  CHECK(first != second);
  CHECK((first < second) != (second < first));
  CHECK(token_of(first) != token_of(second));
  CHECK(root_of(first).is_loopback());

  const std::string word = first.to_string();
  CHECK(word.find_first_not_of("0123456789abcdefl-") == std::string::npos);
  CHECK(UniqueId::parse(" " + word + "\r\n") == first);

  for (const UniqueId& id : {first, second}) CHECK(SocketBootstrap{id, 0, 1}.exchange({}, {}));
}

TEST_CASE("a fixed address gives everyone the same ID and starts nothing", "[unique_id]") {
  REQUIRE(eventually(no_root_runs));
  const auto before = open_descriptors();
  const UniqueId id = id_at("127.0.0.1:29500");
  CHECK(open_descriptors() == before);
  CHECK(id == id_at("127.0.0.1:29500"));
  CHECK(root_of(id).to_string() == "127.0.0.1:29500");
  CHECK(root_of(id_at("[fe80::1%lo]:29500")).to_string() == "[fe80::1%lo]:29500");

  CHECK(token_of(id) == token_of(id_at("[::1]:29500")));
  CHECK(token_of(id) == token_of(id_at("localhost:29500")));
  CHECK(token_of(id) == token_of(id_at("127.0.0.1:29501")));
  CHECK(token_of(id) != token_of(id_at("127.0.0.1:29500", "another")));

  const ScopedVariable variable{GENERATE("CCL_COMM_ID", "NCCL_COMM_ID"), "127.0.0.1:29500"};
  CHECK(UniqueId::generate({.secret = "secret", .socket_ifname = "lo"}) == id);
}

TEST_CASE("generate names the setting that is wrong", "[unique_id]") {
  const std::string comm_id = GENERATE("127.0.0.1", "127.0.0.1:70000", "::1", "nowhere.invalid:1");
  const std::string message = refusal([&] { id_at(comm_id); });
  CHECK(message.starts_with("CCL_COMM_ID"));
  CHECK(message.ends_with("ipv4:port, [ipv6]:port and host:port"));
  CHECK(refusal([] {
          UniqueId::generate({.socket_ifname = "=no-such-if"});
        }).find("CCL_SOCKET_IFNAME") != std::string::npos);
}

TEST_CASE("an ID keeps the root's name if that fits", "[unique_id]") {
  for (std::size_t length = 1; length < 254; ++length) {
    const std::string name(length, 'n');
    const RootContact contact = contact_in(value_of(launch_id(name + ":77", "", {})));
    REQUIRE(contact.name == (length <= 68 ? name : ""));
    REQUIRE(contact.address.port() == 77);
  }
}

TEST_CASE("a launched job's ID depends on the job only where there is no address", "[unique_id]") {
  const UniqueId id = value_of(launch_id("", "job", {}));
  CHECK(root_of(id).is_unix());
  CHECK(id == value_of(launch_id("", "job", {})));
  for (const UniqueId& other :
       {value_of(launch_id("", "job2", {})), value_of(launch_id("", "job", {.secret = "s"}))}) {
    CHECK(root_of(other) != root_of(id));
    CHECK(token_of(other) != token_of(id));
  }
  CHECK(value_of(launch_id("127.0.0.1:5", "job", {.secret = "secret"})) == id_at("127.0.0.1:5"));
  CHECK_FALSE(launch_id("127.0.0.1", "job", {}));
}

TEST_CASE("text that is no ID is refused, saying how", "[unique_id]") {
  const std::string word = id_at("127.0.0.1:29500").to_string();
  CHECK(parse_says("", "empty"));
  CHECK(parse_says(" \n", "empty"));
  CHECK(parse_says(UniqueId{}.to_string(), "empty"));
  CHECK(parse_says("127.0.0.1:29500", "accepted is"));
  CHECK(parse_says(word + "00", "too long"));
  for (std::size_t size = 1; size < word.size(); ++size) {
    REQUIRE(parse_says(word.substr(0, size), "cut short"));
  }
  std::mt19937 random{6};
  for (int round = 0; round < 1000; ++round) {
    std::string damaged = word;
    char& place = damaged[random() % word.size()];
    place = round % 2 == 0 ? id_digits[random() % 16] : static_cast<char>(33 + random() % 223);
    if (damaged != word) REQUIRE(parse_says(damaged, "corrupted"));
  }
}

TEST_CASE("bytes that are no ID are refused, saying how", "[unique_id]") {
  CHECK(UniqueId{}.empty());
  CHECK(mentions(exchange_error({}), "empty"));

  const auto good = std::bit_cast<IdBytes>(id_at("127.0.0.1:29500"));
  IdBytes cut{};
  std::copy_n(good.begin(), 64, cut.begin());
  CHECK(mentions(exchange_error(cut), "cut short"));
  for (std::size_t bit = 0; bit < 8 * good.size(); ++bit) {
    IdBytes damaged = good;
    damaged[bit / 8] ^= std::byte{1} << (bit % 8);
    REQUIRE(mentions(RootContact::from_id(damaged).error(), "corrupted"));
  }
  CHECK(mentions(exchange_error(encode_id(bytes_of("no contact"))), "corrupted"));

  const Error newer = exchange_error(encode_id({}, 7));
  CHECK(newer.code() == Errc::mismatch);
  CHECK(mentions(newer, "version 7"));
}
