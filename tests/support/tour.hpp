#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <ccl/ccl.hpp>
#include <ccl/detail/os/mapping.hpp>
#include <ccl/detail/settings/values.hpp>
#include <list>
#include <numeric>
#include <span>
#include <string>
#include <vector>

#include "findings.hpp"

namespace ccl::testing {

using Ints = std::span<int>;
using Counts = std::vector<std::size_t>;

/// Every value of CCL_ALGO, which the table of algorithms decides.
inline constexpr auto all_algorithms = [] {
  std::array<Algorithm, detail::algorithm_words.size()> values{};
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = static_cast<Algorithm>(i);
  return values;
}();

inline std::vector<int> counting(std::size_t count, int first) {
  std::vector<int> values(count);
  std::iota(values.data(), values.data() + count, first);
  return values;
}

/// More than a link holds.
inline constexpr std::size_t large_count = 300001;

/// Hands out buffers that end at a page which can be neither read nor written.
class GuardedMemory {
 public:
  Ints take(std::size_t count) {
    const auto page = static_cast<std::size_t>(::sysconf(_SC_PAGESIZE));
    const std::size_t usable = ccl::detail::round_up(count * sizeof(int), page);
    auto mapping = ccl::detail::Mapping::anonymous(usable + page);
    if (!mapping) throw ccl::Error{mapping.error()};
    std::byte* const guard = mappings_.emplace_back(std::move(*mapping)).data() + usable;
    if (::mprotect(guard, page, PROT_NONE) != 0) throw ccl::Error{Errc::system, "mprotect failed"};
    return {reinterpret_cast<int*>(guard) - count, count};
  }

 private:
  std::list<ccl::detail::Mapping> mappings_;
};

/// Makes each collective once on one rank, and checks its result. Rank r's input holds
/// `1000003 * (r + 1) + i` at index i.
template <class T>
class Tour {
 public:
  Tour(ccl::Communicator<T>& comm, Findings& expect, std::size_t count, bool in_place)
      : comm_{comm}, expect_{expect}, count_{count}, in_place_{in_place} {}

  void run() {
    whole_buffers();
    gathers();
    scatters();
    exchanges();
    comm_.barrier();
  }

 private:
  static constexpr int rank_step = 1000003;

  static int value(std::size_t rank, std::size_t index) {
    return rank_step * static_cast<int>(rank + 1) + static_cast<int>(index);
  }

  [[nodiscard]] int total(std::size_t index) const {
    const int size = comm_.size();
    return rank_step * size * (size + 1) / 2 + size * static_cast<int>(index);
  }

  static std::size_t sum_before(const Counts& counts, std::size_t end) {
    return std::accumulate(counts.data(), counts.data() + end, std::size_t{0});
  }

  /// Zero for some ranks.
  [[nodiscard]] Counts ragged(std::size_t phase) const {
    Counts counts;
    for (std::size_t peer = 0; peer < size_; ++peer) counts.push_back((peer + phase) % 3 * count_);
    return counts;
  }

  [[nodiscard]] Ints filled(Ints buffer) const {
    std::iota(buffer.data(), buffer.data() + buffer.size(), value(rank_, 0));
    return buffer;
  }

  Ints part_of(Ints whole, std::size_t offset, std::size_t count) {
    return in_place_ ? whole.subspan(offset, count) : memory_.take(count);
  }

  void expect_run(Ints buffer, int first, int step, const char* name) {
    bool right = true;
    for (const int *at = buffer.data(), *end = at + buffer.size(); at != end; first += step) {
      right = *at++ == first && right;
    }
    expect_(right, std::string{name} + " of " + std::to_string(count_) +
                       (in_place_ ? " in place" : " out of place"));
  }

  void whole_buffers() {
    Ints in = filled(memory_.take(count_));
    Ints out = part_of(in, 0, count_);
    comm_.all_reduce(in, out, ccl::sum);
    expect_run(out, total(0), comm_.size(), "all_reduce");

    comm_.reduce(filled(in), is_root_ || in_place_ ? out : Ints{}, ccl::sum, root_);
    if (is_root_) expect_run(out, total(0), comm_.size(), "reduce");
    if (!is_root_ || !in_place_) expect_run(in, value(rank_, 0), 1, "the input of reduce");

    if (in_place_) {
      comm_.broadcast(filled(in), root_);
    } else {
      comm_.broadcast(is_root_ ? filled(in) : Ints{}, Ints{out}, root_);
    }
    expect_run(out, value(size_ / 2, 0), 1, "broadcast");
  }

  void expect_gathered(Ints out, const Counts& counts, const char* name) {
    for (std::size_t peer = 0; peer < size_; ++peer) {
      expect_run(out.subspan(sum_before(counts, peer), counts[peer]), value(peer, 0), 1, name);
    }
  }

  void gathers() {
    Ints out = memory_.take(size_ * count_);
    Ints in = filled(part_of(out, rank_ * count_, count_));
    comm_.all_gather(in, out);
    expect_gathered(out, Counts(size_, count_), "all_gather");

    out = memory_.take(size_ * count_);
    in = filled(part_of(out, rank_ * count_, count_));
    comm_.gather(in, is_root_ || in_place_ ? out : Ints{}, root_);
    if (is_root_) expect_gathered(out, Counts(size_, count_), "gather");

    const Counts counts = ragged(1);
    out = memory_.take(sum_before(counts, size_));
    in = filled(part_of(out, sum_before(counts, rank_), counts[rank_]));
    comm_.all_gather_v(in, out, counts);
    expect_gathered(out, counts, "all_gather_v");
  }

  void scatters() {
    Ints in = filled(memory_.take(size_ * count_));
    Ints out = part_of(in, rank_ * count_, count_);
    comm_.reduce_scatter(in, out, ccl::sum);
    expect_run(out, total(rank_ * count_), comm_.size(), "reduce_scatter");

    comm_.scatter(is_root_ || in_place_ ? filled(in) : Ints{}, Ints{out}, root_);
    expect_run(out, value(size_ / 2, rank_ * count_), 1, "scatter");

    const Counts counts = ragged(2);
    in = filled(memory_.take(sum_before(counts, size_)));
    out = part_of(in, sum_before(counts, rank_), counts[rank_]);
    comm_.reduce_scatter_v(in, out, counts, ccl::sum);
    expect_run(out, total(sum_before(counts, rank_)), comm_.size(), "reduce_scatter_v");
  }

  void exchanges() {
    Ints in = filled(memory_.take(size_ * count_));
    Ints out = part_of(in, 0, in.size());
    comm_.all_to_all(in, out);
    for (std::size_t peer = 0; peer < size_; ++peer) {
      expect_run(out.subspan(peer * count_, count_), value(peer, rank_ * count_), 1, "all_to_all");
    }

    // In place, a pair must send each other equally much.
    const auto sent_by = [this](std::size_t rank) { return ragged(in_place_ ? rank : 2 * rank); };
    const Counts sent = sent_by(rank_);
    Counts received;
    for (std::size_t peer = 0; peer < size_; ++peer) received.push_back(sent_by(peer)[rank_]);
    in = filled(memory_.take(sum_before(sent, size_)));
    out = part_of(in, 0, sum_before(received, size_));
    comm_.all_to_all_v(in, sent, out, received);
    for (std::size_t peer = 0; peer < size_; ++peer) {
      expect_run(out.subspan(sum_before(received, peer), received[peer]),
                 value(peer, sum_before(sent_by(peer), rank_)), 1, "all_to_all_v");
    }
  }

  ccl::Communicator<T>& comm_;
  Findings& expect_;
  std::size_t count_;
  bool in_place_;
  std::size_t rank_ = static_cast<std::size_t>(comm_.rank());
  std::size_t size_ = static_cast<std::size_t>(comm_.size());
  int root_ = comm_.size() / 2;
  bool is_root_ = comm_.rank() == root_;
  GuardedMemory memory_;
};

template <class T>
void tour(ccl::Communicator<T>& comm, Findings& expect, std::initializer_list<std::size_t> counts) {
  for (const std::size_t count : counts) {
    for (const bool in_place : {false, true}) Tour<T>{comm, expect, count, in_place}.run();
  }
}

}  // namespace ccl::testing
