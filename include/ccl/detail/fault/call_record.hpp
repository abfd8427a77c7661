#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <vector>

#include "../algorithms/describe.hpp"
#include "../util/codec.hpp"
#include "../util/deadline.hpp"

namespace ccl::inline v1::detail {

enum class Activity : std::uint8_t { joining, host, device };

/// A rank's call, as it is shown to people and told to other ranks.
struct CallRecord {
  Activity activity = Activity::joining;
  Signature call{};
  /// Whether `call.sequence` can be compared with other ranks'.
  bool numbered = false;
  /// Of a transfer.
  int peer = -1;
  bool sends = false;
  /// File and line, or empty.
  std::string place{};

  [[nodiscard]] bool is_transfer() const { return call.collective == Collective::transfer; }

  [[nodiscard]] bool has_number_of(const CallRecord& other) const {
    return numbered && other.numbered && activity == other.activity &&
           call.sequence == other.call.sequence;
  }

  /// "call 3, all_reduce(1024 x float32, sum) at train.cpp:40"
  [[nodiscard, gnu::cold]] std::string to_string() const {
    if (activity == Activity::joining) return "the communicator's constructor";
    std::string out = activity == Activity::device ? "device " : "";
    if (numbered) out += text("call {}, ", call.sequence);
    out += describe(call);
    if (is_transfer()) out += text("{}{}", sends ? " to rank " : " from rank ", peer);
    return place.empty() ? out : text("{} at {}", out, place);
  }

  [[gnu::cold]] void encode(Encoder& out) const {
    const auto flags = static_cast<std::uint8_t>((numbered ? 1 : 0) | (sends ? 2 : 0));
    out.value(activity).value(call).value(flags).value(peer).string(place);
  }

  [[gnu::cold]] static CallRecord decode(Decoder& in) {
    CallRecord seen{in.value<Activity>(), in.value<Signature>()};
    const auto flags = in.value<std::uint8_t>();
    seen.numbered = (flags & 1U) != 0;
    seen.sends = (flags & 2U) != 0;
    seen.peer = in.value<int>();
    seen.place = in.string();
    if (seen.activity > Activity::device) in.reject();
    return seen;
  }
};

inline std::string place_of(const char* file, std::uint32_t line) {
  return line == 0 ? std::string{} : text("{}:{}", file, line);
}

/// A call that has made no progress for a while.
struct Wait {
  CallRecord in;
  int awaited = 0;
  Clock::time_point since{};
  /// A kernel's wait is known to have lasted only until its last notice.
  Clock::time_point confirmed = Clock::time_point::max();

  [[gnu::cold]] void encode(Encoder& out) const {
    in.encode(out);
    out.value(awaited).value((Clock::now() - since).count());
  }

  [[gnu::cold]] static Wait decode(Decoder& in) {
    Wait wait{CallRecord::decode(in), in.value<int>()};
    const Clock::duration waited{in.value<Clock::rep>()};
    if (waited.count() < 0 || waited > std::chrono::years{100}) in.reject();
    if (in.ok()) wait.since = Clock::now() - waited;
    return wait;
  }
};

template <class Item>
void encode_list(Encoder& out, const std::vector<Item>& items) {
  out.value(static_cast<std::uint8_t>(items.size()));
  for (const Item& item : items) item.encode(out);
}

template <class Item>
std::vector<Item> decode_list(Decoder& in) {
  std::vector<Item> items;
  for (auto left = in.value<std::uint8_t>(); left > 0 && in.ok(); --left) {
    items.push_back(Item::decode(in));
  }
  return items;
}

[[gnu::cold]] inline Error departure_error(int rank, const CallRecord& call, int peer) {
  return {
      Errc::peer_lost,
      text("rank {} destroyed its communicator or exited without making {}, in which rank {} waits",
           peer, call.to_string(), rank),
      peer};
}

}  // namespace ccl::inline v1::detail
