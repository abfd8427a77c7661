#pragma once

#include "../util/function.hpp"
#include "call_record.hpp"

namespace ccl::inline v1::detail {

/// A ring buffer of a rank's latest calls. One thread at a time writes it, at the cost of a few
/// plain stores, and any thread may read it.
class Journal {
 public:
  /// `capacity` is a power of two, or 0 for a journal that is never written.
  Journal(Activity activity, std::size_t capacity)
      : activity_{activity}, entries_(capacity), mask_{capacity - 1} {}

  void record(const Signature& call, bool numbered, int peer, bool sends,
              const std::source_location& where) {
    // Relaxed: only the writer changes it.
    const std::uint64_t count = count_.load(std::memory_order_relaxed);
    Entry& entry = entries_[count & mask_];
    // Release: a reader that sees a new word also sees the count that marks the entry as reused.
    entry[0].store(call.word(0), std::memory_order_release);
    entry[1].store(call.word(1), std::memory_order_release);
    entry[2].store(call.word(2), std::memory_order_release);
    entry[3].store(reinterpret_cast<std::uintptr_t>(where.file_name()), std::memory_order_release);
    entry[4].store(where.line() | std::uint64_t{static_cast<std::uint16_t>(peer)} << 32 |
                       (numbered ? numbered_bit : 0) | (sends ? sends_bit : 0),
                   std::memory_order_release);
    count_.store(count + 1, std::memory_order_release);
  }

  /// The visitor gets a record without its place, which is formatted only when it is needed.
  using Visitor = Function<bool(const CallRecord&, const char* file, std::uint32_t line)>;

  /// Visits each call, the newest first, until `visit` returns true. Returns whether it did.
  [[gnu::cold]] bool search(const Visitor& visit) const {
    // Acquire, throughout: it pairs with `record`.
    for (std::uint64_t index = count_.load(std::memory_order_acquire); index-- > 0;) {
      const Entry& entry = entries_[index & mask_];
      Words words{};
      for (std::size_t i = 0; i < words.size(); ++i)
        words[i] = entry[i].load(std::memory_order_acquire);
      if (count_.load(std::memory_order_acquire) >= index + entries_.size()) break;
      const CallRecord seen{activity_,
                            std::bit_cast<Signature>(std::array{words[0], words[1], words[2]}),
                            (words[4] & numbered_bit) != 0,
                            static_cast<std::int16_t>(words[4] >> 32), (words[4] & sends_bit) != 0};
      const auto* file = reinterpret_cast<const char*>(static_cast<std::uintptr_t>(words[3]));
      if (visit(seen, file, static_cast<std::uint32_t>(words[4]))) return true;
    }
    return false;
  }

 private:
  using Words = std::array<std::uint64_t, 5>;
  using Entry = std::array<std::atomic<std::uint64_t>, 5>;

  static constexpr std::uint64_t numbered_bit = std::uint64_t{1} << 48;
  static constexpr std::uint64_t sends_bit = std::uint64_t{1} << 49;

  Activity activity_;
  std::vector<Entry> entries_;
  std::size_t mask_;
  std::atomic<std::uint64_t> count_{0};
};

/// A rank's journals: of host calls, of device calls, and of calls captured into CUDA graphs.
class Journals {
 public:
  explicit Journals(bool has_device)
      : device{Activity::device, has_device ? 2048U : 0U},
        captured{Activity::device, has_device ? 1024U : 0U} {}

  Journal host{Activity::host, 64};
  /// The host runs far ahead of the device, and graphs are replayed long after their capture.
  Journal device;
  Journal captured;

  /// Returns this rank's latest call of that activity, or the one with the number of `subject`.
  [[nodiscard, gnu::cold]] std::optional<CallRecord> find(
      Activity activity, const CallRecord* subject = nullptr) const {
    std::optional<CallRecord> found;
    search(activity, [&](const CallRecord& seen, const char* file, std::uint32_t line) {
      if (subject != nullptr && !seen.same_sequence(*subject)) return false;
      found.emplace(seen).place = call_site_text(file, line);
      return true;
    });
    return found;
  }

  /// Adds the file and line to one of this rank's own calls. If no sequence number matches, it adds
  /// the places of up to three calls with the same arguments.
  [[nodiscard, gnu::cold]] CallRecord located(CallRecord own) const {
    if (std::optional<CallRecord> exact = find(own.activity, &own)) {
      own.place.swap(exact->place);
      return own;
    }
    constexpr int max_places = 3;
    int places = 0;
    search(own.activity, [&](const CallRecord& seen, const char* file, std::uint32_t line) {
      if (!is_same_call(seen.call, own.call) || (own.numbered && seen.numbered)) return false;
      if (own.is_transfer() && (seen.peer != own.peer || seen.sends != own.sends)) return false;
      if (seen.tag() != own.tag()) return false;
      const std::string where = call_site_text(file, line);
      if (text("{} ", own.place).find(text("{} ", where)) != std::string::npos) return false;
      (own.place += places == 0 ? "" : " or ") += where;
      return ++places == max_places;
    });
    return own;
  }

 private:
  void search(Activity activity, const Journal::Visitor& visit) const {
    if (activity == Activity::host) host.search(visit);
    if (activity == Activity::device && !device.search(visit)) captured.search(visit);
  }
};

}  // namespace ccl::inline v1::detail
