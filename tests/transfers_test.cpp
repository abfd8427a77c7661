#include <ccl/ccl.hpp>
#include <random>
#include <vector>

#include "support/catch.hpp"
#include "support/findings.hpp"
#include "support/tour.hpp"

namespace {

using ccl::Errc;
using namespace ccl::testing;
using Comm = ccl::Communicator<>;

}  // namespace

TEST_CASE("sends arrive in order, whatever their length") {
  check_on_ranks(2, [](Comm& comm, Findings& expect) {
    for (const int sender : {0, 1}) {
      for (int turn = 0; turn < 24; ++turn) {
        const std::size_t count = turn == 7 ? large_count : static_cast<std::size_t>(turn % 6);
        std::vector<int> values = counting(count, comm.rank() == sender ? turn : -1);
        if (comm.rank() == sender) {
          comm.send(values, 1 - sender);
        } else {
          comm.recv(values, sender);
        }
        expect(values == counting(count, turn));
      }
    }
  });
}

TEST_CASE("sends of mixed lengths stay whole while a link's memory is used round and round") {
  const auto exchange = [](Comm& comm, Findings& expect) {
    std::mt19937 random{5};  // NOLINT(cert-msc*)
    std::vector<std::vector<int>> messages;
    for (int turn = 0; turn < 300; ++turn) {
      // Every other one is about as long as a slot holds.
      const std::size_t count = turn % 2 == 0 ? 970 + random() % 12 : random() % 20000;
      messages.push_back(counting(count, comm.rank() == 0 ? turn : -1));
    }
    for (std::vector<int>& message : messages)
      comm.rank() == 0 ? comm.send(message, 1) : comm.recv(message, 0);
    int turn = 0;
    for (const std::vector<int>& message : messages)
      expect(message == counting(message.size(), turn++));
  };
  check_on_ranks(2, exchange);
  check_on_ranks(2, exchange, {.host_chunk_size = 4096});
}

TEST_CASE("a rank sends to itself") {
  const int size = GENERATE(1, 2);
  check_on_ranks(size, [](Comm& comm, Findings& expect) {
    for (const std::size_t count : {std::size_t{0}, std::size_t{3}, large_count}) {
      std::vector<int> sent = counting(count, comm.rank() + 1);
      std::vector<int> received(count);
      ccl::group([&] {
        comm.recv(received, comm.rank());
        comm.send(sent, comm.rank());
      });
      expect(received == sent);
    }
  });
}

TEST_CASE("a send and a recv that differ are a mismatch, and nothing is written") {
  const std::size_t sent_count = GENERATE(0U, 3U, 4U, 5U);
  CAPTURE(sent_count);
  check_on_ranks(2, [&](Comm& comm, Findings& expect) {
    std::vector<int> received(4, -1);
    const auto code = code_thrown_by([&] {
      std::vector<int> ints(sent_count);
      std::vector<float> floats(sent_count);
      if (comm.rank() == 1) return comm.recv(received, 0);
      sent_count == received.size() ? comm.send(floats, 1) : comm.send(ints, 1);
      // The sender's part may be done, so it learns at its next call.
      comm.barrier();
    });
    expect(code == Errc::mismatch && comm.status() == Errc::mismatch);
    expect(received == std::vector<int>(4, -1));
  });
}

TEST_CASE("pending sends and receives hold up neither collectives nor each other") {
  check_on_ranks(3, [](Comm& comm, Findings& expect) {
    std::vector<int> large = counting(large_count, comm.rank());
    std::vector<int> small = counting(2, comm.rank());
    ccl::Request pending;
    if (comm.rank() == 0) pending = comm.send(large, 1, ccl::async);
    if (comm.rank() == 2) pending = comm.recv(large, 1, ccl::async);
    if (comm.rank() == 0) comm.send(small, 2);
    if (comm.rank() == 2) comm.recv(small, 0);
    expect(small[0] == comm.rank() % 2);
    expect(pending.test() == (comm.rank() == 1));
    tour(comm, expect, {9});
    if (comm.rank() == 1) {
      comm.recv(large, 0);
      comm.send(large, 2);
    }
    pending.wait();
    expect(large == counting(large_count, 0));
  });
}
