#pragma once

#include <algorithm>
#include <ccl/ccl.hpp>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

// Calls that throw unless every element of the result is right.
namespace ccl::testing {

using Numbers = std::vector<std::int64_t>;

/// Elements `first` onwards of the sum of what ranks `from` to `to` hold. Each rank and each place
/// has a value of its own, so a piece that is misplaced, lost or added twice shows.
inline Numbers summed(int from, int to, std::size_t count, std::size_t first = 0) {
  std::int64_t weight = 0;
  for (std::int64_t rank = from; rank <= to; ++rank) weight += (rank + 1) * (rank + 1001);
  Numbers numbers(count);
  auto factor = static_cast<std::int64_t>(first);
  // Iterators would be several times slower in an unoptimised build.
  for (auto *next = numbers.data(), *end = next + count; next != end;) *next++ = weight * ++factor;
  return numbers;
}

inline Numbers held_by(int rank, std::size_t count, std::size_t first = 0) {
  return summed(rank, rank, count, first);
}

inline void append(Numbers& to, const Numbers& more) {
  to.insert(to.end(), more.begin(), more.end());
}

inline void expect(bool right, const std::string& what) {
  if (!right) throw std::logic_error{"wrong " + what};
}

template <class Comm>
void check_sum(Comm& comm, std::size_t count) {
  const Numbers total = summed(0, comm.size() - 1, count);
  Numbers in = held_by(comm.rank(), count);
  Numbers out = total;
  if (count > 0) std::memset(out.data(), 0xff, count * sizeof out[0]);
  comm.all_reduce(in, out, sum);
  expect(out == total, "all_reduce of " + std::to_string(count));
  comm.all_reduce(in, sum);
  expect(in == total, "all_reduce in place of " + std::to_string(count));
}

template <class Comm>
void check_all_to_all(Comm& comm, std::size_t part) {
  const std::size_t whole = part * static_cast<std::size_t>(comm.size());
  const Numbers in = held_by(comm.rank(), whole);
  Numbers out(whole);
  comm.all_to_all(in, out);
  Numbers expected;
  for (int peer = 0; peer < comm.size(); ++peer)
    append(expected, held_by(peer, part, part * static_cast<std::size_t>(comm.rank())));
  expect(out == expected, "all_to_all");
}

template <class Comm>
void check_equal_parts(Comm& comm, std::size_t part) {
  const int rank = comm.rank();
  const int last = comm.size() - 1;
  const std::size_t whole = part * static_cast<std::size_t>(comm.size());
  const std::size_t offset = part * static_cast<std::size_t>(rank);
  const Numbers own = held_by(rank, part);
  const Numbers own_whole = held_by(rank, whole);
  Numbers everyones;
  for (int peer = 0; peer <= last; ++peer) append(everyones, held_by(peer, part));

  Numbers out(part);
  comm.broadcast(own, out, last);
  expect(out == held_by(last, part), "broadcast");
  comm.reduce(own, out, sum, last / 2);
  expect(rank != last / 2 || out == summed(0, last, part), "reduce");
  comm.scatter(own_whole, out, 0);
  expect(out == held_by(0, part, offset), "scatter");
  comm.reduce_scatter(own_whole, out, sum);
  expect(out == summed(0, last, part, offset), "reduce_scatter");
  out.assign(whole, 0);
  comm.gather(own, out, last);
  expect(rank != last || out == everyones, "gather");
  out.assign(whole, 0);
  comm.all_gather(own, out);
  expect(out == everyones, "all_gather");
  check_all_to_all(comm, part);
  comm.barrier();
}

/// Rank r's part has r times `unit` elements.
template <class Comm>
void check_unequal_parts(Comm& comm, std::size_t unit) {
  const auto rank = static_cast<std::size_t>(comm.rank());
  std::vector<std::size_t> counts;
  Numbers everyones;
  std::size_t offset = 0;
  for (int peer = 0; peer < comm.size(); ++peer) {
    if (peer == comm.rank()) offset = everyones.size();
    counts.push_back(static_cast<std::size_t>(peer) * unit);
    append(everyones, held_by(peer, counts.back()));
  }
  const Numbers own = held_by(comm.rank(), counts[rank]);
  const Numbers own_whole = held_by(comm.rank(), everyones.size());

  Numbers out(everyones.size());
  comm.all_gather_v(own, out, counts);
  expect(out == everyones, "all_gather_v");
  out.assign(own.size(), 0);
  comm.reduce_scatter_v(own_whole, out, counts, sum);
  expect(out == summed(0, comm.size() - 1, own.size(), offset), "reduce_scatter_v");

  const std::vector<std::size_t> incoming(counts.size(), own.size());
  out.assign(own.size() * counts.size(), 0);
  comm.all_to_all_v(own_whole, counts, out, incoming);
  Numbers expected;
  for (int peer = 0; peer < comm.size(); ++peer)
    append(expected, held_by(peer, own.size(), offset));
  expect(out == expected, "all_to_all_v");
}

template <class Comm>
void check_ring_of_sends(Comm& comm, std::size_t count) {
  const int previous = (comm.rank() + comm.size() - 1) % comm.size();
  const Numbers own = held_by(comm.rank(), count);
  Numbers out(count);
  group([&] {
    comm.send(own, (comm.rank() + 1) % comm.size());
    comm.recv(out, previous);
  });
  expect(out == held_by(previous, count), "recv");
}

/// Into even and odd ranks, each in reverse order.
template <class Comm>
void check_split(Comm& comm) {
  Comm half = comm.split(comm.rank() % 2, -comm.rank());
  expect(half.size() == (comm.size() + 1 - comm.rank() % 2) / 2, "size after split");
  expect(half.rank() == half.size() - 1 - comm.rank() / 2, "rank after split");
  check_sum(half, 1001);
}

}  // namespace ccl::testing
