#pragma once

#include <algorithm>
#include <ccl/ccl.hpp>
#include <ccl/detail/util/text.hpp>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <random>
#include <string>
#include <vector>

// Random operations, and what a plain serial computation says that each rank must end up with.
namespace ccl::testing {

using detail::Collective;

/// Twelve bytes, so that vectors hold no whole number of them.
struct Best {
  float value;
  std::int32_t rank;
  std::int32_t votes;
};

struct ArgMax {
  CCL_HOST_DEVICE Best operator()(const Best& a, const Best& b) const {
    const Best& winner = a.value > b.value || (a.value == b.value && a.rank < b.rank) ? a : b;
    return {winner.value, winner.rank, a.votes + b.votes};
  }
};

/// Pairs of type and op. The data is such that each result is exact in any order.
enum class Arithmetic { byte_max, brain_sum, float_sum, long_avg, scaled_double, arg_max, count };

template <class Visit>
void visit_arithmetic(Arithmetic arithmetic, int rank, const Visit& visit) {
  if (arithmetic == Arithmetic::byte_max) return visit(std::uint8_t{}, ccl::max);
  if (arithmetic == Arithmetic::brain_sum) return visit(bfloat16{}, ccl::sum);
  if (arithmetic == Arithmetic::float_sum) return visit(float{}, ccl::sum);
  if (arithmetic == Arithmetic::long_avg) return visit(std::int64_t{}, ccl::avg);
  if (arithmetic == Arithmetic::scaled_double) return visit(double{}, scaled_sum(rank + 0.5));
  visit(Best{}, ArgMax{});
}

/// Describes one call. It is the same on every rank.
struct Operation {
  Collective collective = Collective::all_reduce;
  Arithmetic arithmetic = Arithmetic::float_sum;
  /// The number of elements in one rank's part.
  std::size_t count = 0;
  /// For a transfer, how many ranks ahead it goes.
  int root = 0;
  bool in_place = false;
  bool aligned = true;
  std::uint64_t seed = 0;
  /// Each sender of a transfer has a size of its own, and some send nothing.
  bool uneven_transfer = false;

  [[nodiscard]] std::uint64_t hash(std::uint64_t a, std::uint64_t b) const {
    std::uint64_t mixed = (seed + a * 0x9e3779b97f4a7c15U + b) * 0xbf58476d1ce4e5b9U;
    mixed = (mixed ^ mixed >> 29) * 0x94d049bb133111ebU;
    return mixed ^ mixed >> 32;
  }

  /// Returns the count that `from` sends to `to` in a call with counts. A third of them are 0.
  [[nodiscard]] std::size_t uneven(int from, int to) const {
    const auto low = static_cast<std::uint64_t>(in_place ? std::min(from, to) : from);
    const auto high = static_cast<std::uint64_t>(in_place ? std::max(from, to) : to);
    const std::uint64_t random = hash(1000 + low, high);
    return random % 3 == 0 ? 0 : random / 3 % (count + 1);
  }

  [[nodiscard]] std::string name() const {
    return detail::text("{} of {}, arithmetic {}, root {}{}{}", detail::name_of(collective), count,
                        static_cast<int>(arithmetic), root, in_place ? ", in place" : "",
                        aligned ? "" : ", misaligned");
  }
};

inline std::size_t element_size(Arithmetic arithmetic) {
  std::size_t size = 0;
  visit_arithmetic(arithmetic, 0, [&](auto element, auto) { size = sizeof element; });
  return size;
}

/// Sizes are spread evenly over the powers of two up to `max_bytes`.
inline Operation draw_operation(std::mt19937_64& random, int ranks, std::size_t max_bytes) {
  constexpr auto collectives = static_cast<std::uint64_t>(Collective::transfer) + 1;
  Operation operation;
  if (random() % 4 != 0) operation.collective = static_cast<Collective>(random() % collectives);
  operation.arithmetic = static_cast<Arithmetic>(random() % static_cast<int>(Arithmetic::count));
  const bool whole = operation.collective <= Collective::broadcast;
  const std::size_t limit = max_bytes / (whole ? 1 : static_cast<std::size_t>(ranks));
  const std::uint64_t shift = random() % (random() % 2 == 0 ? 4 : std::bit_width(limit));
  operation.count = random() % ((limit >> shift) / element_size(operation.arithmetic) + 1);
  operation.root = static_cast<int>(random() % static_cast<std::uint64_t>(ranks));
  operation.in_place = random() % 3 == 0 && operation.collective != Collective::transfer;
  operation.aligned = random() % 3 != 0;
  if (operation.aligned && random() % 2 == 0) operation.count -= operation.count % 16;
  operation.seed = random();
  if (operation.seed % 2 == 0) {
    if (operation.collective == Collective::gather) operation.collective = Collective::gather_v;
    if (operation.collective == Collective::scatter) operation.collective = Collective::scatter_v;
  }
  return operation;
}

/// One rank's buffers for an operation, within a larger image of its memory.
class RankPart {
 public:
  /// Appends the buffers, between guard regions, to the memory before and after the call.
  RankPart(const Operation& operation, int rank, int ranks, Bytes& before, Bytes& after)
      : operation_{operation},
        rank_{rank},
        ranks_{ranks},
        size_{element_size(operation.arithmetic)} {
    shape();
    const auto reserve = [&](std::size_t count, std::uint64_t which) {
      const std::size_t skew =
          operation.aligned ? 0 : operation.hash(2000 + which, own()) % 5 * size_;
      const std::size_t start = detail::round_up<std::size_t>(before.size() + guard, 256) + skew;
      before.resize(start + count * size_ + guard, std::byte{0xa5});
      return start;
    };
    input_at_ = reserve(operation.in_place ? std::max(input_, output_) : input_, 0);
    output_at_ = operation.in_place ? input_at_ : reserve(output_, 1);
    if (operation.in_place && input_ != output_ && input_ != 0 && output_ != 0) {
      (input_ < output_ ? input_at_ : output_at_) += own_offset_ * size_;
    }
    fill(before.data() + input_at_, {rank, 0, input_});
    after.insert(after.end(), before.begin() + static_cast<std::ptrdiff_t>(after.size()),
                 before.end());
    std::byte* next = after.data() + output_at_;
    for (const Stretch& stretch : expected_) next = fill(next, stretch);
  }

  [[nodiscard]] const Operation& operation() const { return operation_; }

  /// Changes the memory after the call to what a failure on the GPU leaves.
  void expect_failure(Bytes& after) const {
    std::memset(after.data() + output_at_, 0xff, output_ * size_);
  }

  [[nodiscard]] bool has_failed(const Bytes& memory) const {
    return std::ranges::all_of(std::span{memory}.subspan(output_at_, output_ * size_),
                               [](std::byte each) { return each == std::byte{0xff}; });
  }

  /// `how` is the call's last argument, if any.
  template <class Comm, class... How>
  void issue(Comm& comm, std::byte* memory, How... how) const {
    visit_arithmetic(operation_.arithmetic, rank_, [&]<class T>(T, auto op) {
      const std::span in{reinterpret_cast<const T*>(memory + input_at_), input_};
      const std::span out{reinterpret_cast<T*>(memory + output_at_), output_};
      call(comm, in, out, op, how...);
    });
  }

 private:
  static constexpr std::size_t guard = 64;
  /// The data repeats, which keeps the reference quick. A prime period hides no misplaced slice.
  static constexpr std::size_t period = 251;
  static constexpr int reduced = -1;

  /// Elements of one rank's input, or of the reduction of all.
  struct Stretch {
    int rank;
    std::size_t offset;
    std::size_t count;
  };

  [[nodiscard]] std::size_t own() const { return static_cast<std::size_t>(rank_); }

  [[nodiscard]] std::span<const std::size_t> root_counts() const {
    return std::span{counts_}.first(rank_ == operation_.root ? counts_.size() : 0);
  }

  template <class Comm, class In, class Out, class Op, class... How>
  void call(Comm& comm, In in, Out out, Op op, How... how) const {
    const int root = operation_.root;
    switch (operation_.collective) {
      case Collective::all_reduce:
        return comm.all_reduce(in, out, op, how...);
      case Collective::reduce:
        return comm.reduce(in, out, op, root, how...);
      case Collective::broadcast:
        return comm.broadcast(in, out, root, how...);
      case Collective::all_gather:
        return comm.all_gather(in, out, how...);
      case Collective::reduce_scatter:
        return comm.reduce_scatter(in, out, op, how...);
      case Collective::all_to_all:
        return comm.all_to_all(in, out, how...);
      case Collective::gather:
        return comm.gather(in, out, root, how...);
      case Collective::scatter:
        return comm.scatter(in, out, root, how...);
      case Collective::all_gather_v:
        return comm.all_gather_v(in, out, counts_, how...);
      case Collective::reduce_scatter_v:
        return comm.reduce_scatter_v(in, out, counts_, op, how...);
      case Collective::all_to_all_v:
        return comm.all_to_all_v(in, counts_, out, received_counts_, how...);
      case Collective::gather_v:
        return comm.gather_v(in, out, root_counts(), root, how...);
      case Collective::scatter_v:
        return comm.scatter_v(in, out, root_counts(), root, how...);
      case Collective::scan:
      case Collective::exclusive_scan:
      case Collective::all_reduce_rms_norm:
        std::abort();  // They are never drawn: each runs on only one kind of memory.
      case Collective::barrier:
        return comm.barrier(how...);
      case Collective::transfer:
        return group([&] {
          const bool all = !operation_.uneven_transfer;
          if (all || !in.empty()) comm.send(in, (rank_ + root) % ranks_, how...);
          if (all || !out.empty()) comm.recv(out, (rank_ + ranks_ - root) % ranks_, how...);
        });
    }
  }

  void shape() {
    const Collective collective = operation_.collective;
    const std::size_t count = operation_.count;
    const bool is_root = rank_ == operation_.root;
    for (int peer = 0; peer < ranks_; ++peer) {
      const bool pairwise = collective == Collective::all_to_all_v;
      const bool even = !has_per_peer_counts(collective) &&
                        collective != Collective::all_gather_v &&
                        collective != Collective::reduce_scatter_v;
      counts_.push_back(even ? count : operation_.uneven(pairwise ? rank_ : 0, peer));
      received_counts_.push_back(operation_.uneven(peer, rank_));
      if (peer < rank_) own_offset_ += counts_.back();
    }
    const std::size_t all = std::accumulate(counts_.begin(), counts_.end(), std::size_t{0});
    const auto from_each = [&](const auto& stretch_of) {
      for (int peer = 0; peer < ranks_; ++peer) expected_.push_back(stretch_of(peer));
    };
    switch (collective) {
      case Collective::all_reduce:
      case Collective::reduce:
        input_ = count;
        if (is_root || collective == Collective::all_reduce) expected_ = {{reduced, 0, count}};
        break;
      case Collective::broadcast:
        input_ = is_root ? count : 0;
        expected_ = {{operation_.root, 0, count}};
        break;
      case Collective::all_gather:
      case Collective::all_gather_v:
      case Collective::gather:
      case Collective::gather_v:
        input_ = counts_[own()];
        if (!is_root && base_collective(collective) != Collective::all_gather) break;
        from_each(
            [&](int peer) { return Stretch{peer, 0, counts_[static_cast<std::size_t>(peer)]}; });
        break;
      case Collective::reduce_scatter:
      case Collective::reduce_scatter_v:
        input_ = all;
        expected_ = {{reduced, own_offset_, counts_[own()]}};
        break;
      case Collective::scatter:
      case Collective::scatter_v:
        input_ = is_root ? all : 0;
        expected_ = {{operation_.root, own_offset_, counts_[own()]}};
        break;
      case Collective::all_to_all:
        input_ = all;
        from_each([&](int peer) { return Stretch{peer, own_offset_, count}; });
        break;
      case Collective::all_to_all_v:
        input_ = all;
        from_each([&](int peer) {
          std::size_t offset = 0;
          for (int to = 0; to < rank_; ++to) offset += operation_.uneven(peer, to);
          return Stretch{peer, offset, operation_.uneven(peer, rank_)};
        });
        break;
      case Collective::barrier:
      case Collective::scan:
      case Collective::exclusive_scan:
      case Collective::all_reduce_rms_norm:
        break;
      case Collective::transfer: {
        const int from = (rank_ + ranks_ - operation_.root) % ranks_;
        const bool even = !operation_.uneven_transfer;
        input_ = even ? count : operation_.uneven(rank_, (rank_ + operation_.root) % ranks_);
        expected_ = {{from, 0, even ? count : operation_.uneven(from, rank_)}};
        break;
      }
    }
    for (const Stretch& stretch : expected_) output_ += stretch.count;
  }

  /// Values run from -7 to 8, so that even bfloat16 holds any sum.
  [[nodiscard]] int small_number(int rank, std::size_t index) const {
    return static_cast<int>(operation_.hash(static_cast<std::uint64_t>(rank), index) % 16) - 7;
  }

  template <class T>
  [[nodiscard]] T element(int rank, std::size_t index) const {
    const int number = small_number(rank, index);
    if constexpr (std::same_as<T, Best>) {
      return {static_cast<float>(number), rank, 1};
    } else if constexpr (std::same_as<T, std::int64_t>) {
      return number * (std::int64_t{1} << 59) + rank;
    } else if constexpr (std::same_as<T, std::uint8_t>) {
      return static_cast<T>(number * 16 + rank);
    } else {
      return static_cast<T>(static_cast<float>(number));
    }
  }

  template <class T>
  [[nodiscard]] T reduction(std::size_t index) const {
    Best best{-100, 0, ranks_};
    detail::Int128 wide_sum = 0;
    double sum = 0;
    std::uint8_t most = 0;
    for (int rank = 0; rank < ranks_; ++rank) {
      const int number = small_number(rank, index);
      if (static_cast<float>(number) > best.value)
        best = {static_cast<float>(number), rank, ranks_};
      wide_sum += element<std::int64_t>(rank, index);
      sum += std::same_as<T, double> ? number * (rank + 0.5) : number;
      most = std::max(most, element<std::uint8_t>(rank, index));
    }
    if constexpr (std::same_as<T, Best>) {
      return best;
    } else if constexpr (std::same_as<T, std::int64_t>) {
      return static_cast<T>(wide_sum / ranks_);
    } else if constexpr (std::same_as<T, std::uint8_t>) {
      return most;
    } else {
      return static_cast<T>(static_cast<float>(sum));
    }
  }

  std::byte* fill(std::byte* to, const Stretch& stretch) const {
    visit_arithmetic(operation_.arithmetic, 0, [&]<class T>(T, auto) {
      for (std::size_t i = 0; i < std::min(period, stretch.count); ++i) {
        const std::size_t index = (stretch.offset + i) % period;
        const T value =
            stretch.rank == reduced ? reduction<T>(index) : element<T>(stretch.rank, index);
        std::memcpy(to + i * size_, &value, size_);
      }
    });
    const std::size_t bytes = stretch.count * size_;
    for (std::size_t done = period * size_; done < bytes; done *= 2) {
      std::memcpy(to + done, to, std::min(done, bytes - done));
    }
    return to + bytes;
  }

  Operation operation_;
  int rank_;
  int ranks_;
  std::size_t size_;
  std::vector<std::size_t> counts_;
  std::vector<std::size_t> received_counts_;
  std::size_t own_offset_ = 0;
  std::size_t input_ = 0;
  std::size_t output_ = 0;
  std::size_t input_at_ = 0;
  std::size_t output_at_ = 0;
  std::vector<Stretch> expected_;
};

}  // namespace ccl::testing
