#include <algorithm>
#include <array>
#include <ccl/bootstrap/socket.hpp>
#include <chrono>
#include <future>
#include <random>
#include <string>
#include <thread>
#include <vector>

#include "support/catch.hpp"
#include "support/ids.hpp"
#include "support/process.hpp"
#include "support/sockets.hpp"

namespace {

using namespace ccl;
using namespace ccl::detail;
using namespace ccl::testing;
using namespace std::literals;

using Table = Result<std::vector<Bytes>>;

/// Long enough for ranks that were just started to have reached the root.
constexpr auto settling = 200ms;

enum class Where { generated, ipv4, ipv6, unix_name };

/// An ID, and ranks that join by it.
struct Job {
  explicit Job(Where where)
      : port{where == Where::ipv6 ? loopback_addresses().back() : SocketAddress::loopback()} {
    const std::string place = port.address().to_string();
    id = where == Where::generated
             ? UniqueId::generate(config)
             : value_of(launch_id(where == Where::unix_name ? "" : place, place, config));
  }

  /// Starts a root that keeps only so many connections open.
  Job(bool reusable, std::size_t max_connections) {
    Listener listener = value_of(listen_on(port.address()));
    const RootContact contact{reusable ? RootKind::fixed : RootKind::generated,
                              value_of(random_key()), 0, listener.address};
    const MaybeError error =
        Root::start(std::move(listener), contact.token,
                    {.reusable = reusable, .max_connections = max_connections});
    REQUIRE_FALSE(error);
    id = id_of(contact);
  }

  [[nodiscard]] Bytes offer(int rank) const {
    Bytes words = to_bytes(text("{}/{}/{}", config.name.value_or(""), round, rank));
    words.resize(std::max(words.size(), offer_size), static_cast<std::byte>(rank));
    return words;
  }

  [[nodiscard]] bool is_right(const Table& table, int size) const {
    bool right = table && std::ssize(*table) == size;
    for (int rank = 0; right && rank < size; ++rank) {
      right = (*table)[static_cast<std::size_t>(rank)] == offer(rank);
    }
    return right;
  }

  [[nodiscard]] Table join(int rank, int size) const {
    return SocketBootstrap{id, rank, size}.exchange(offer(rank), config);
  }

  [[nodiscard]] std::future<Table> start(int rank, int size) const {
    return std::async(std::launch::async,
                      [bootstrap = SocketBootstrap{id, rank, size}, words = offer(rank),
                       settings = config] { return bootstrap.exchange(words, settings); });
  }

  [[nodiscard]] bool meets(int size) const {
    std::vector<std::future<Table>> ranks;
    ranks.reserve(static_cast<std::size_t>(size));
    for (int rank = 0; rank < size; ++rank) ranks.push_back(start(rank, size));
    return std::all_of(ranks.begin(), ranks.end(),
                       [&](auto& rank) { return is_right(rank.get(), size); });
  }

  [[nodiscard]] SocketAddress root() const { return contact_in(id).address; }

  ReservedPort port;
  Config config{.timeout = 30s, .socket_ifname = "lo"};
  UniqueId id;
  int round = 0;
  std::size_t offer_size = 0;
};

bool is_error(const Table& table, Errc code, std::optional<int> culprit, std::string_view words) {
  return !table && table.error().code() == code && table.error().culprit() == culprit &&
         mentions(table.error(), words);
}

void check_error(const Table& table, Errc code, std::optional<int> culprit,
                 std::string_view words) {
  CAPTURE(code, culprit.value_or(-1), std::string{words});
  INFO((table ? "no error" : table.error().what()));
  CHECK(is_error(table, code, culprit, words));
}

/// For the time that a step takes.
struct Stopwatch {
  [[nodiscard]] std::int64_t milliseconds() const { return (Clock::now() - start) / 1ms; }
  Clock::time_point start = Clock::now();
};

bool meets_as_processes(const Job& job, int size) {
  std::vector<ForkedChild> ranks;
  ranks.reserve(static_cast<std::size_t>(size));
  for (int rank = 0; rank < size; ++rank) {
    ranks.emplace_back([&] { return job.is_right(job.join(rank, size), size); });
  }
  return std::all_of(ranks.begin(), ranks.end(),
                     [](ForkedChild& rank) { return rank.succeeded(); });
}

}  // namespace

TEST_CASE("every rank gets every offer, and the root leaves nothing behind", "[rendezvous]") {
  REQUIRE(eventually(no_root_runs));
  const auto descriptors = open_descriptors();
  const Where where = GENERATE(Where::generated, Where::ipv4, Where::ipv6, Where::unix_name);
  for (const int size : {1, 2, 9}) CHECK(Job{where}.meets(size));
  CHECK(eventually([&] { return no_root_runs() && open_descriptors() == descriptors; }));
}

TEST_CASE("arguments are checked before anything is sent", "[rendezvous]") {
  Job job{Where::generated};
  check_error(job.join(2, 2), Errc::invalid_argument, {}, "from 0 to 1");
  check_error(job.join(-1, 2), Errc::invalid_argument, {}, "the rank is -1");
  check_error(job.join(0, 0), Errc::invalid_argument, {}, "the size is 0");
  check_error(job.join(0, ccl::detail::max_rendezvous_ranks + 1), Errc::invalid_argument, {},
              "16384");
  job.offer_size = ccl::detail::max_rendezvous_offer + 1;
  check_error(job.join(0, 1), Errc::invalid_argument, {}, "8192");
  job.offer_size = ccl::detail::max_rendezvous_offer;
  job.config.name = std::string(257, 'n');
  check_error(job.join(0, 1), Errc::invalid_argument, {}, "Config::name");
  job.config.name->pop_back();
  job.config.timeout = 0ms;
  CHECK(job.meets(3));
}

TEST_CASE("a timeout names the ranks that never came", "[rendezvous]") {
  Job job{GENERATE(Where::generated, Where::ipv4)};
  job.config.timeout = 400ms;
  const Stopwatch watch;
  std::array ranks{job.start(0, 5), job.start(1, 5), job.start(3, 5)};
  for (auto& rank : ranks) check_error(rank.get(), Errc::timeout, 2, "ranks 2, 4 did not join");
  CHECK(watch.milliseconds() >= 400);
  CHECK(watch.milliseconds() < 1400);
  CHECK(eventually(no_root_runs));
}

TEST_CASE("the timeout counts time without progress", "[rendezvous]") {
  Job job{Where::generated};
  job.config.timeout = 600ms;
  constexpr int size = 11;
  std::vector<std::future<Table>> ranks;
  for (int rank = 0; rank < size; ++rank) {
    ranks.push_back(job.start(rank, size));
    std::this_thread::sleep_for(200ms);
  }
  for (auto& rank : ranks) CHECK(job.is_right(rank.get(), size));
}

TEST_CASE("ranks wait for a rank 0 that starts last, until the timeout", "[rendezvous]") {
  Job job{GENERATE(Where::ipv4, Where::ipv6, Where::unix_name)};
  std::array ranks{job.start(1, 3), job.start(2, 3)};
  std::this_thread::sleep_for(settling);
  CHECK(job.is_right(job.join(0, 3), 3));
  for (auto& rank : ranks) CHECK(job.is_right(rank.get(), 3));

  job.config.timeout = 100ms;
  check_error(job.join(1, 3), Errc::timeout, 0, job.root().to_string());
}

TEST_CASE("a rank that withdraws tells the others why", "[rendezvous]") {
  Job job{GENERATE(Where::generated, Where::ipv4)};
  const int leaver = GENERATE(0, 2);
  std::array ranks{job.start(1, 3), job.start(2 - leaver, 3)};
  const Stopwatch watch;
  SocketBootstrap{job.id, leaver, 3}.withdraw({Errc::system, "out of memory"}, job.config);
  for (auto& rank : ranks) check_error(rank.get(), Errc::peer_lost, leaver, "out of memory");
  CHECK(watch.milliseconds() < 1000);
}

TEST_CASE("withdrawing is brief when no one is there", "[rendezvous]") {
  const Job job{Where::ipv4};
  const Stopwatch watch;
  SocketBootstrap{job.id, GENERATE(0, 1), 2}.withdraw({Errc::system, std::string(100'000, 'x')},
                                                      job.config);
  CHECK(watch.milliseconds() < 1500);
  CHECK(eventually(no_root_runs));
}

TEST_CASE("a rank that is killed while waiting is named at once", "[rendezvous]") {
  REQUIRE(eventually(no_root_runs));
  const Job job{GENERATE(Where::ipv4, Where::unix_name)};
  const int victim = GENERATE(0, 2);
  ForkedChild child{[&] { return static_cast<bool>(job.join(victim, 4)); }};
  std::array ranks{job.start(1, 4), job.start(2 - victim, 4)};
  // An emulator has to translate the code in each process first.
  std::this_thread::sleep_for((emulator() == nullptr ? 2 : 10) * settling);
  const Stopwatch watch;
  child.kill();
  for (auto& rank : ranks) check_error(rank.get(), Errc::peer_lost, victim, "was lost");
  CHECK(watch.milliseconds() < 1000);
}

TEST_CASE("a root that is stopped is named after the timeout", "[rendezvous]") {
  REQUIRE(eventually(no_root_runs));
  Job job{Where::ipv4};
  const ForkedChild child{[&] { return static_cast<bool>(job.join(0, 3)); }};
  job.config.timeout = 800ms;
  auto rank = job.start(1, 3);
  std::this_thread::sleep_for(2 * settling);
  child.stop();
  check_error(rank.get(), Errc::timeout, 0, "did not answer");
}

TEST_CASE("disagreeing ranks all get a mismatch, latecomers too", "[rendezvous]") {
  const Job job{GENERATE(Where::generated, Where::ipv4)};
  SECTION("two claim one number") {
    const int twice = GENERATE(0, 1);
    std::array ranks{job.start(0, 3), job.start(1, 3), job.start(twice, 3)};
    std::this_thread::sleep_for(settling);
    check_error(job.join(2, 3), Errc::mismatch, twice, text("rank {} is claimed twice", twice));
    for (auto& rank : ranks) check_error(rank.get(), Errc::mismatch, twice, "claimed twice");
  }
  SECTION("sizes differ") {
    std::array ranks{job.start(0, 2), job.start(2, 3), std::future<Table>{}};
    std::this_thread::sleep_for(settling);
    ranks[2] = job.start(1, 2);
    for (auto& rank : ranks) {
      const Table table = rank.get();
      REQUIRE_FALSE(table);
      CHECK(table.error().code() == Errc::mismatch);
      CHECK(mentions(table.error(), "rank 0 has size 2"));
      CHECK(mentions(table.error(), "rank 2 has size 3"));
    }
  }
}

TEST_CASE("an error reaches the others before the root's process exits", "[rendezvous]") {
  REQUIRE(eventually(no_root_runs));
  const Job job{Where::ipv4};
  ForkedChild host{[&] { return is_error(job.join(0, 3), Errc::mismatch, 1, "size"); }};
  check_error(job.join(1, 2), Errc::mismatch, 1, "size");
  check_error(job.join(2, 3), Errc::mismatch, 1, "size");
  CHECK(host.succeeded());
}

TEST_CASE("ranks may try again at the same address after a failure", "[rendezvous]") {
  const Job job{Where::ipv4};
  auto other = std::async(std::launch::async,
                          [&] { return !job.join(1, 3) && job.is_right(job.join(1, 2), 2); });
  CHECK_FALSE(job.join(0, 2));
  CHECK(job.is_right(job.join(0, 2), 2));
  CHECK(other.get());
}

TEST_CASE("an ID that is used up, or whose job ended, fails at once", "[rendezvous]") {
  REQUIRE(eventually(no_root_runs));
  const Job job{Where::generated};
  REQUIRE(job.meets(2));
  const Stopwatch watch;
  check_error(job.join(0, 2), Errc::invalid_argument, {}, "used up");
  REQUIRE(eventually(no_root_runs));
  CHECK(ForkedChild{[&] {
          return is_error(job.join(1, 2), Errc::peer_lost, {}, "has ended");
        }}.succeeded());
  CHECK(watch.milliseconds() < 1000);
}

TEST_CASE("a root that no one visits ends by itself", "[rendezvous]") {
  Listener listener = value_of(listen_on(SocketAddress::unix_name("")));
  const SocketAddress address = listener.address;
  const MaybeError error = Root::start(std::move(listener), {1, 2}, {.idle_timeout = 50ms});
  REQUIRE_FALSE(error);
  CHECK(eventually([&] { return !connect_to(address).socket; }));
}

TEST_CASE("a port that another program holds is named", "[rendezvous]") {
  const Job job{Where::ipv4};
  const Listener squatter = value_of(listen_on(job.root()));
  const Stopwatch watch;
  check_error(job.join(0, 2), Errc::system, {}, "cannot listen on " + job.root().to_string());
  CHECK(watch.milliseconds() < 3000);
}

TEST_CASE("strangers and other jobs' ranks change nothing", "[rendezvous]") {
  const Job job{Where::ipv4};
  auto first = job.start(0, 2);
  std::this_thread::sleep_for(settling);

  std::vector<Descriptor> strangers(20);
  for (Descriptor& socket : strangers) socket = connect_plainly(job.root());
  send_some(strangers[0].get(), bytes_of("GET /health HTTP/1.1\r\n\r\n"));
  strangers[1] = {};
  const UniqueId other = value_of(launch_id(job.root().to_string(), "", {.secret = "wrong"}));
  check_error(SocketBootstrap{other, 1, 2}.exchange({}, job.config), Errc::mismatch, {},
              "CCL_SECRET");
  check_error(SocketBootstrap{other, 0, 2}.exchange({}, job.config), Errc::system, {},
              job.root().to_string());

  const Stopwatch watch;
  CHECK(job.is_right(job.join(1, 2), 2));
  CHECK(job.is_right(first.get(), 2));
  CHECK(watch.milliseconds() < 1000);
}

TEST_CASE("sessions in a row at one address do not mix", "[rendezvous]") {
  REQUIRE(eventually(no_root_runs));
  Job job{GENERATE(Where::ipv4, Where::unix_name)};
  constexpr int size = 3;
  std::vector<ForkedChild> ranks;
  ranks.reserve(size);
  for (int rank = 0; rank < size; ++rank) {
    ranks.emplace_back([&] {
      while (job.round < 100 && job.is_right(job.join(rank, size), size)) ++job.round;
      return job.round == 100;
    });
  }
  for (ForkedChild& rank : ranks) CHECK(rank.succeeded());
}

TEST_CASE("sessions at once under different names do not mix", "[rendezvous]") {
  Job job{Where::ipv4};
  const std::array names{"data", "model", "pipeline"};
  std::vector<std::future<Table>> ranks;
  for (int rank = 0; rank < 2; ++rank) {
    for (const char* name : names) {
      job.config.name = name;
      ranks.push_back(job.start(rank, 2));
    }
  }
  for (std::size_t i = 0; i < ranks.size(); ++i) {
    job.config.name = names[i % names.size()];
    CHECK(job.is_right(ranks[i].get(), 2));
  }
}

TEST_CASE("a session outlives a root that another session's process took with it", "[rendezvous]") {
  REQUIRE(eventually(no_root_runs));
  Job job{Where::ipv4};
  ForkedChild host{[&] { return job.is_right(job.join(0, 2), 2); }};
  std::this_thread::sleep_for(settling);
  job.config.name = "second";
  std::array ranks{job.start(0, 3), job.start(1, 3)};
  std::this_thread::sleep_for(settling);

  job.config.name.reset();
  CHECK(job.is_right(job.join(1, 2), 2));
  CHECK(host.succeeded());
  job.config.name = "second";
  CHECK(job.is_right(job.join(2, 3), 3));
  for (auto& rank : ranks) CHECK(job.is_right(rank.get(), 3));
}

TEST_CASE("ranks without a connection retry to get the outcome", "[rendezvous]") {
  Job job{GENERATE(false, true), 2};
  SECTION("a table") { CHECK(job.meets(24)); }
  SECTION("a timeout") {
    job.config.timeout = 500ms;
    std::vector<std::future<Table>> ranks(6);
    int next = 0;
    for (auto& rank : ranks) rank = job.start(next++, 7);
    for (auto& rank : ranks) check_error(rank.get(), Errc::timeout, 6, "rank 6 did not join");
  }
  CHECK(eventually(no_root_runs));
}

TEST_CASE("a table larger than the socket buffers reaches every process", "[rendezvous]") {
  REQUIRE(eventually(no_root_runs));
  Job job{Where::unix_name};
  job.offer_size = ccl::detail::max_rendezvous_offer;
  CHECK(meets_as_processes(job, 48));
}

TEST_CASE("many processes meet under a low limit on descriptors", "[rendezvous]") {
  REQUIRE(eventually(no_root_runs));
  const Job job{Where::ipv4};
#if defined(CCL_TEST_SANITIZED)
  // The two sanitized builds run side by side, and together must not start too many processes.
  const int size = 100;
#else
  const int size = GENERATE(256, 100);
#endif
  CHECK(ForkedChild{[&] {
          return limit_descriptors(size == 256 ? 1024 : 80) && meets_as_processes(job, size);
        }}.succeeded());
}

TEST_CASE("a damaged join request is refused or is within the limits", "[rendezvous]") {
  const JoinRequest join{
      {1, 2}, 3, 4, 5, 6, 7ms, "name", "origin", to_bytes("offer"), Error{Errc::system, "cause"}};
  const auto decode = [](ByteView bytes) {
    Decoder in{bytes};
    JoinRequest request;
    return unpack(in, request) ? std::optional{request} : std::nullopt;
  };
  const Bytes wire = pack(join);
  REQUIRE(pack(decode(wire).value()) == wire);
  for (std::size_t size = 0; size < wire.size(); ++size) {
    REQUIRE_FALSE(decode(ByteView{wire}.first(size)));
  }
  std::mt19937 random{7};
  for (int round = 0; round < 3000; ++round) {
    Bytes damaged = wire;
    for (int i = 0; i < 2; ++i) damaged[random() % wire.size()] = static_cast<std::byte>(random());
    std::optional<JoinRequest> read = decode(damaged);
    if (!read) continue;
    REQUIRE((read->rank >= 0 && read->rank < read->size && read->size <= max_rendezvous_ranks));
    RootSession session{join, false, {}};
    REQUIRE(session.add(*read, false, {}));
    REQUIRE(session.decided());
  }
}

TEST_CASE("the root sends only the offers that are wanted, if every rank says which",
          "[rendezvous]") {
  const bool all_say = GENERATE(true, false);
  constexpr int size = 200;
  RootSession session{{.size = size}, false, {}};
  for (int rank = 0; rank < size; ++rank) {
    JoinRequest request{.rank = rank, .size = size, .offer = to_bytes(text("{}", rank))};
    if (all_say || rank != 7) request.wanted = first_peers(rank, size);
    REQUIRE(session.add(request, false, {}));
  }
  for (const int rank : {0, 7, 199}) {
    Decoder in{session.outcome_for(rank)};
    std::vector<Bytes> table(size);
    REQUIRE((in.value<RootReply>() == RootReply::table && read_table(in, table)));
    for (int other = 0; other < size; ++other) {
      const bool sent = !all_say || index_of(first_peers(rank, size), other) >= 0;
      REQUIRE(item(table, other) == to_bytes(sent ? text("{}", other) : ""));
    }
  }
}

TEST_CASE("the all-gather brings each rank every entry once", "[rendezvous]") {
  for (const int size : {1, 2, 3, 5, 8, 31, 33, 64, 67}) {
    std::vector<Bytes> all;
    all.reserve(static_cast<std::size_t>(size));
    for (int rank = 0; rank < size; ++rank) all.push_back(pack(rank));
    std::vector<std::vector<Bytes>> tables(all.size(), std::vector<Bytes>(all.size()));
    for (int rank = 0; rank < size; ++rank) item(item(tables, rank), rank) = item(all, rank);
    int bytes = 0;
    for (int distance = 1; distance < size; distance *= 2) {
      const auto before = tables;
      for (int rank = 0; rank < size; ++rank) {
        Encoder out;
        write_gathered(out, item(before, rank), rank, distance);
        const Bytes message = out.take();
        bytes += count_of(message);
        Decoder in{message};
        REQUIRE(read_table(in, item(tables, (rank + distance) % size)));
      }
    }
    for (const std::vector<Bytes>& table : tables) REQUIRE(table == all);
    // An entry is a rank, a length and its four bytes.
    CHECK(bytes == size * (size - 1) * 12);
  }
}
