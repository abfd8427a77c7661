#pragma once

#include "../../result.hpp"
#include "../../tag.hpp"
#include "../algorithms/call.hpp"
#include "../api/arguments.hpp"
#include "../util/siphash.hpp"
#include "../util/text.hpp"

namespace ccl::inline v1::detail {

/// No machine has this much memory, so a buffer of this size comes from a count that is negative or
/// has wrapped.
inline constexpr std::uint64_t impossible_bytes = std::uint64_t{1} << 48;

/// Turns the arguments into a `Call`, or says what is wrong with them. It empties the buffers that
/// this rank does not use.
class CallChecker {
 public:
  /// The resulting call points into `parts`. `counts` is scratch space.
  CallChecker(Arguments& given, int rank, int size, std::vector<std::int64_t>& counts,
              std::vector<Extent>& parts)
      : given_{given},
        in_{given.input},
        out_{given.output},
        rank_{rank},
        size_{size},
        counts_{counts},
        parts_{parts} {}

  [[gnu::always_inline]] MaybeError check(Call& call) {
    call.signature = {.count = in_.count,
                      .digest = given_.type_digest,
                      .element_size = given_.element_size,
                      .element = given_.element,
                      .op = given_.op,
                      .collective = given_.collective,
                      .flags = given_.flags};
    growth_ = call.signature.growth();
    call.where = given_.where;
    check_size(max(in_.count, out_.count));
    check_shape(call);
    if (!error_) check_overlap();
    if (unused_ != nullptr) *unused_ = {};
    if ((in_.data == nullptr && in_.count != 0) || (out_.data == nullptr && out_.count != 0)) {
      refuse("a buffer that is not empty is a null pointer");
    }
    call.input = in_.address() - input_offset_;
    call.output = out_.address() - output_offset_ * growth_;
    call.read = {in_.address(), in_.count * given_.element_size};
    // In place, the root of a broadcast has its result already.
    const bool keeps = given_.collective == Collective::broadcast && call.input == call.output &&
                       rank_ == given_.root;
    call.written = {out_.address(), keeps ? 0 : output_bytes()};
    return std::move(error_);
  }

 private:
  void check_size(std::uint64_t count) {
    std::uint64_t bytes = 0;
    if (__builtin_mul_overflow(count, given_.element_size, &bytes) || bytes >= impossible_bytes)
      refuse("a buffer has {} elements of {} bytes, which no memory can hold", count,
             given_.element_size);
  }

  void check_shape(Call& call) {
    switch (given_.collective) {
      case Collective::barrier:
        return;
      case Collective::exclusive_scan:
        call.signature.digest ^= given_.init_digest;
        [[fallthrough]];
      case Collective::scan:
        if (call.signature.has(CallFlag::pairwise)) refuse("a scan cannot take the pairwise order");
        [[fallthrough]];
      case Collective::all_reduce:
        return expect(out_, "output", in_.count, "as many as the input");
      case Collective::all_reduce_rms_norm: {
        const auto length = static_cast<std::uint32_t>(given_.tag);
        NormShape{static_cast<std::uint32_t>(in_.count / length), length,
                  static_cast<std::uint32_t>(given_.root)}
            .store_in(call.signature);
        return expect(out_, "output", in_.count, "as many as the input");
      }
      case Collective::reduce:
        return expect_at_root(call, out_, "output", in_.count, "as many as the input");
      case Collective::broadcast:
        call.signature.count = out_.count;
        return expect_at_root(call, in_, "input", out_.count, "as many as the output");
      case Collective::all_gather:
        input_offset_ = own_offset(in_);
        return expect(out_, "output", for_all(in_), "size times the input");
      case Collective::gather:
        input_offset_ = own_offset(in_);
        return expect_at_root(call, out_, "output", for_all(in_), "size times the input");
      case Collective::reduce_scatter:
        call.signature.count = out_.count;
        output_offset_ = own_offset(out_);
        return expect(in_, "input", for_all(out_), "size times the output");
      case Collective::scatter:
        call.signature.count = out_.count;
        output_offset_ = own_offset(out_);
        return expect_at_root(call, in_, "input", for_all(out_), "size times the output");
      case Collective::all_to_all:
        call.signature.count = in_.count / ranks();
        if (in_.count % ranks() != 0) {
          return refuse("the input has {} elements, which is no multiple of {} ranks", in_.count,
                        size_);
        }
        return expect(out_, "output", in_.count, "as many as the input");
      case Collective::all_gather_v:
        input_offset_ = check_shared_counts(call, in_, "input", out_, "output");
        return;
      case Collective::reduce_scatter_v:
        output_offset_ = check_shared_counts(call, out_, "output", in_, "input");
        return;
      case Collective::all_to_all_v:
        if (!call.signature.has(CallFlag::device_counts)) return check_per_peer_counts(call);
        call.signature.count = 0;
        return;
      case Collective::gather_v:
      case Collective::scatter_v:
        return check_root_counts(call, given_.collective == Collective::gather_v);
      case Collective::transfer:
        call.signature.count = in_.count + out_.count;
        call.signature.number(static_cast<std::uint32_t>(given_.tag));
        call.peer = given_.root;
        call.sends = given_.sends;
        if (given_.tag < 0) refuse("a tag must be from 0 to {}", INT_MAX);
        if (given_.root != any_source) return expect_rank("peer");
        if (given_.sends) refuse("a send cannot go to any_source");
        return;
    }
  }

  /// This also checks a buffer that only the root uses. Ranks that make the same mistake must all
  /// refuse the call, or the others would wait for the root.
  void check_overlap() {
    if (in_.data == nullptr || out_.data == nullptr) return;
    const Extent input{in_.address(), in_.count * given_.element_size};
    if (!overlap(input, {out_.address(), output_bytes()})) return;
    if ((given_.flags & (CallFlag::widens | CallFlag::device_counts)) != 0)
      return refuse("the input and the output overlap, but this call cannot work in place");
    const std::uint64_t distance = input_offset_ - output_offset_ + own_part_distance_;
    if (in_.address() - out_.address() == distance && parts_coincide_) return;
    refuse(
        "the input and the output overlap. In place, they must be the same, or the smaller must be "
        "this rank's part of the larger");
  }

  /// Returns where this rank's part begins.
  std::uint64_t check_shared_counts(Call& call, const Buffer& own, std::string_view own_name,
                                    const Buffer& whole, std::string_view whole_name) {
    parts_.clear();
    add_parts(given_.counts[0], whole, whole_name);
    if (error_) return 0;
    expect(own, own_name, static_cast<std::uint64_t>(counts_[own_index()]), "this rank's count");
    const std::uint64_t digest = siphash({}, std::as_bytes(std::span{counts_}));
    call.signature.count = whole.count;
    call.signature.root = static_cast<std::int16_t>(-2 - static_cast<int>(digest >> 50));
    call.signature.digest ^= static_cast<std::uint16_t>(digest);
    call.parts = parts_;
    return parts_[own_index()].offset;
  }

  void check_per_peer_counts(Call& call) {
    parts_.clear();
    add_parts(given_.counts[0], in_, "input");
    add_parts(given_.counts[1], out_, "output");
    if (error_) return;
    const std::uint64_t sent = parts_[own_index()].bytes / given_.element_size;
    const auto expected = static_cast<std::uint64_t>(counts_[own_index()]);
    if (sent != expected)
      return refuse("this rank sends itself {} elements but expects {}", sent, expected);
    for (std::size_t i = 0; i < ranks(); ++i)
      parts_coincide_ &= parts_[i].bytes == parts_[ranks() + i].bytes;
    call.parts = parts_;
  }

  /// Lists the parts as algorithms/uneven.hpp needs them. Other ranks than the root may pass
  /// anything for the counts and for the buffer that holds all parts.
  [[gnu::noinline]] void check_root_counts(Call& call, bool gathers) {
    const Buffer& own = gathers ? in_ : out_;
    Buffer& whole = gathers ? out_ : in_;
    expect_rank("root");
    if (error_) return;
    parts_.assign(gathers ? ranks() : 0, {});
    if (rank_ == given_.root) {
      add_parts(given_.counts[0], whole, gathers ? "output" : "input");
      if (error_) return;
      expect(own, gathers ? "input" : "output", static_cast<std::uint64_t>(counts_[own_index()]),
             "this rank's count");
      const std::uint64_t offset = parts_[(gathers ? ranks() : 0) + own_index()].offset;
      own_part_distance_ = gathers ? offset : -offset;
    } else {
      whole = {};
    }
    parts_.resize(2 * ranks());
    parts_[(gathers ? 0 : ranks()) + static_cast<std::size_t>(given_.root)].bytes =
        own.count * given_.element_size;
    call.signature.count = own.count;
    call.signature.root = static_cast<std::int16_t>(given_.root);
    call.parts = parts_;
  }

  /// Appends a part for each count in the list, and leaves the counts in `counts_`.
  void add_parts(const CountList& list, const Buffer& whole, std::string_view name) {
    counts_.clear();
    list.append(list.range, counts_);
    if (counts_.size() != ranks())
      return refuse("there are {} counts for {} ranks", counts_.size(), size_);
    std::uint64_t total = 0;
    for (const std::int64_t signed_count : counts_) {
      const auto count = static_cast<std::uint64_t>(signed_count);
      parts_.push_back({total * given_.element_size, count * given_.element_size});
      if (signed_count < 0) return refuse("a count is {}", signed_count);
      if (__builtin_add_overflow(total, count, &total)) return refuse("the counts' sum overflows");
    }
    expect(whole, name, total, "the sum of the counts");
  }

  void expect(const Buffer& buffer, std::string_view name, std::uint64_t count,
              std::string_view rule) {
    if (buffer.count == count) return;
    refuse("the {} has {} elements, but must have {}: {}", name, buffer.count, rule, count);
  }

  void expect_at_root(Call& call, Buffer& buffer, std::string_view name, std::uint64_t count,
                      std::string_view rule) {
    expect_rank("root");
    call.signature.root = static_cast<std::int16_t>(given_.root);
    if (rank_ == given_.root || buffer.count != 0) expect(buffer, name, count, rule);
    if (rank_ != given_.root) unused_ = &buffer;
  }

  void expect_rank(std::string_view role) {
    if (given_.root >= 0 && given_.root < size_) return;
    refuse("the {} is {}, but ranks go from 0 to {}", role, given_.root, size_ - 1);
  }

  template <class... Args>
  [[gnu::cold, gnu::noinline]] void refuse(Format<Args...> format, const Args&... args) {
    if (!error_)
      error_ = invalid_argument("{}: {}", name_of(given_.collective), text(format, args...));
  }

  [[nodiscard]] std::uint64_t ranks() const { return static_cast<std::uint64_t>(size_); }
  [[nodiscard]] std::size_t own_index() const { return static_cast<std::size_t>(rank_); }
  [[nodiscard]] std::uint64_t output_bytes() const {
    return out_.count * given_.element_size * growth_;
  }
  [[nodiscard]] std::uint64_t for_all(const Buffer& part) const { return part.count * ranks(); }
  [[nodiscard]] std::uint64_t own_offset(const Buffer& part) const {
    return part.count * given_.element_size * own_index();
  }

  const Arguments& given_;
  Buffer& in_;
  Buffer& out_;
  int rank_;
  int size_;
  std::vector<std::int64_t>& counts_;
  std::vector<Extent>& parts_;
  std::uint64_t growth_ = 1;
  /// For a buffer that holds only this rank's part, the offset of that part in the whole.
  std::uint64_t input_offset_ = 0;
  std::uint64_t output_offset_ = 0;
  /// In gather_v and scatter_v, how far the root's input lies after its output if it is in place.
  std::uint64_t own_part_distance_ = 0;
  bool parts_coincide_ = true;
  Buffer* unused_ = nullptr;
  MaybeError error_;
};

}  // namespace ccl::inline v1::detail
