#pragma once

#include <array>
#include <atomic>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <source_location>
#include <string>
#include <vector>

#include "../util/function.hpp"
#include "call_record.hpp"

namespace ccl::inline v1::detail {

/// A rank's latest calls. One thread at a time writes, at the cost of a few plain stores, and any
/// thread reads.
class Journal {
 public:
  /// `capacity` is a power of two, or 0 for one that is never written.
  Journal(Activity activity, std::size_t capacity) : activity_{activity}, entries_(capacity) {}

  void record(const Signature& call, bool numbered, int peer, bool sends,
              const std::source_location& where) {
    const auto signature = std::bit_cast<std::array<std::uint64_t, 3>>(call);
    // Relaxed: only the writer changes it.
    const std::uint64_t count = count_.load(std::memory_order_relaxed);
    Entry& entry = entries_[count & (entries_.size() - 1)];
    // Release: a reader that sees a new word also sees the count that puts the entry in doubt.
    entry[0].store(signature[0], std::memory_order_release);
    entry[1].store(signature[1], std::memory_order_release);
    entry[2].store(signature[2], std::memory_order_release);
    entry[3].store(reinterpret_cast<std::uintptr_t>(where.file_name()), std::memory_order_release);
    entry[4].store(where.line() | std::uint64_t{static_cast<std::uint16_t>(peer)} << 32 |
                       (numbered ? numbered_bit : 0) | (sends ? sends_bit : 0),
                   std::memory_order_release);
    count_.store(count + 1, std::memory_order_release);
  }

  /// Calls `visit(call_record, place)` on each call, the newest first, until it returns true.
  template <class Visit>
  void search(const Visit& visit) const {
    // Acquire, throughout: pairs with `record`.
    for (std::uint64_t index = count_.load(std::memory_order_acquire); index-- > 0;) {
      const Entry& entry = entries_[index & (entries_.size() - 1)];
      Words words{};
      for (std::size_t i = 0; i < words.size(); ++i)
        words[i] = entry[i].load(std::memory_order_acquire);
      if (count_.load(std::memory_order_acquire) >= index + entries_.size()) return;
      const CallRecord seen{activity_,
                            std::bit_cast<Signature>(std::array{words[0], words[1], words[2]}),
                            (words[4] & numbered_bit) != 0,
                            static_cast<std::int16_t>(words[4] >> 32), (words[4] & sends_bit) != 0};
      if (visit(seen, Position{words[3], static_cast<std::uint32_t>(words[4])})) return;
    }
  }

  struct Position {
    std::uint64_t file;
    std::uint32_t line;

    [[nodiscard]] std::string to_string() const {
      return place_of(reinterpret_cast<const char*>(static_cast<std::uintptr_t>(file)), line);
    }
  };

 private:
  using Words = std::array<std::uint64_t, 5>;
  using Entry = std::array<std::atomic<std::uint64_t>, 5>;

  static constexpr std::uint64_t numbered_bit = std::uint64_t{1} << 48;
  static constexpr std::uint64_t sends_bit = std::uint64_t{1} << 49;

  Activity activity_;
  std::vector<Entry> entries_;
  std::atomic<std::uint64_t> count_{0};
};

/// All that a rank remembers of its calls.
class Journals {
 public:
  explicit Journals(bool has_device)
      : device{Activity::device, has_device ? 2048U : 0U},
        captured{Activity::device, has_device ? 1024U : 0U} {}

  Journal host{Activity::host, 64};
  /// The host runs far ahead of the device, and graphs are replayed long after their capture.
  Journal device;
  Journal captured;

  /// This rank's call with the number of `subject`.
  [[nodiscard, gnu::cold]] std::optional<CallRecord> counterpart(const CallRecord& subject) const {
    return newest(subject.activity,
                  [&](const CallRecord& seen) { return seen.has_number_of(subject); });
  }

  [[nodiscard, gnu::cold]] std::optional<CallRecord> latest(Activity activity) const {
    return newest(activity, [](const CallRecord&) { return true; });
  }

  /// Adds to one of this rank's own calls where it was made. Without a number that matches, that
  /// is any place where such a call was.
  [[nodiscard, gnu::cold]] CallRecord located(CallRecord own) const {
    if (const std::optional<CallRecord> exact = counterpart(own)) {
      own.place = exact->place;
      return own;
    }
    constexpr int max_places = 3;
    int places = 0;
    search(own.activity, [&](const CallRecord& seen, Journal::Position place) {
      if (!is_same_call(seen.call, own.call) || (own.numbered && seen.numbered)) return false;
      if (own.is_transfer() && (seen.peer != own.peer || seen.sends != own.sends)) return false;
      const std::string words = place.to_string();
      if (text("{} ", own.place).find(words + " ") != std::string::npos) return false;
      own.place += text("{}{}", places == 0 ? "" : " or ", words);
      return ++places == max_places;
    });
    return own;
  }

 private:
  using Visit = Function<bool(const CallRecord&, Journal::Position)>;

  void search(Activity activity, const Visit& visit) const {
    bool done = false;
    const auto until_done = [&](const CallRecord& seen, Journal::Position place) {
      return done = visit(seen, place);
    };
    if (activity == Activity::host) host.search(until_done);
    if (activity == Activity::device) device.search(until_done);
    if (activity == Activity::device && !done) captured.search(until_done);
  }

  template <class Fits>
  [[nodiscard]] std::optional<CallRecord> newest(Activity activity, const Fits& fits) const {
    std::optional<CallRecord> found;
    search(activity, [&](const CallRecord& seen, Journal::Position place) {
      if (fits(seen)) found.emplace(seen).place = place.to_string();
      return found.has_value();
    });
    return found;
  }
};

}  // namespace ccl::inline v1::detail
