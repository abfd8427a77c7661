#pragma once

#include <algorithm>
#include <array>
#include <chrono>
#include <list>
#include <optional>
#include <utility>
#include <vector>

#include "../base/function.hpp"
#include "../control/control_plane.hpp"
#include "journal.hpp"

namespace ccl::inline v1::detail {

/// What a rank says when it is asked where it is.
struct Answer {
  std::vector<Wait> waits;
  /// Its calls with the numbers that were asked about.
  std::vector<Sighting> counterparts;
  /// The first call that was asked about, with the place where it made one like it.
  std::vector<Sighting> lookalike;
  std::vector<Sighting> latest;

  [[gnu::cold]] void encode(Encoder& out) const {
    encode_list(out, waits);
    for (const auto* list : {&counterparts, &lookalike, &latest}) encode_list(out, *list);
  }

  [[gnu::cold]] static Answer decode(Decoder& in) {
    return {decode_list<Wait>(in), decode_list<Sighting>(in), decode_list<Sighting>(in),
            decode_list<Sighting>(in)};
  }

  [[nodiscard]] const Sighting* counterpart_of(const Sighting& call) const {
    for (const Sighting& seen : counterparts) {
      if (seen.has_number_of(call)) return &seen;
    }
    return nullptr;
  }
};

/// The calls of a rank that can wait at the same time, as far as they are told apart.
enum class WaitLine : std::uint8_t {
  joining,
  host_collective,
  host_transfer,
  device_collective,
  /// Of a kernel's further blocks, which do not know the call's number.
  device_lane,
  device_transfer,
};
inline constexpr std::size_t wait_lines = 6;

/// Asks other ranks where they are, and answers them. It is used on the control thread only, so a
/// rank answers whatever its program is doing.
class Inquiry {
 public:
  struct Contact {
    int rank = 0;
    /// Of the oldest question that has had no answer.
    std::optional<Clock::time_point> silent_since{};
    Clock::time_point asked{};
    Clock::time_point answered{};
    Answer answer{};
  };

  Inquiry(ControlPlane& control, const Journals& journals, std::chrono::milliseconds timeout,
          Function<void()> on_answer)
      : control_{control},
        journals_{journals},
        timeout_{timeout},
        on_answer_{std::move(on_answer)} {
    control.staff(Desk::inquiry, [this](int from, Decoder& in) { read(from, in); });
  }

  std::array<std::optional<Wait>, wait_lines> waits;
  /// The call in which this rank has met a disagreement.
  std::optional<Sighting> disputed;

  /// Asks about `subjects`, unless the last answer is younger than `interval`.
  [[gnu::cold]] const Contact& ask(int rank, const std::vector<Sighting>& subjects,
                                   Clock::duration interval) {
    Contact& peer = contact(rank);
    const Clock::time_point now = Clock::now();
    if (peer.silent_since ? now - peer.asked < pause(peer) : now - peer.answered < interval) {
      return peer;
    }
    peer.asked = now;
    if (!peer.silent_since) peer.silent_since = now;
    Encoder out;
    encode_list(out.value(Kind::question), subjects);
    control_.write(rank, Desk::inquiry, out.take());
    return peer;
  }

 private:
  enum class Kind : std::uint8_t { question, answer };

  /// A question may have been lost, but those to a stopped rank must not pile up.
  [[nodiscard]] Clock::duration pause(const Contact& peer) const {
    Clock::duration length = peer.asked - *peer.silent_since;
    if (timeout_.count() != 0 &&
        timeout_ / 4 < std::chrono::duration_cast<std::chrono::milliseconds>(length))
      length = timeout_ / 4;
    return std::max<Clock::duration>(length, std::chrono::milliseconds{400});
  }

  Contact& contact(int rank) {
    for (Contact& known : contacts_) {
      if (known.rank == rank) return known;
    }
    return contacts_.emplace_back(Contact{rank});
  }

  [[gnu::cold]] void read(int from, Decoder& in) {
    if (in.value<Kind>() == Kind::question) {
      const std::vector<Sighting> subjects = decode_list<Sighting>(in);
      Encoder out;
      answer(subjects).encode(out.value(Kind::answer));
      if (in.finished()) control_.write(from, Desk::inquiry, out.take());
      return;
    }
    Answer heard = Answer::decode(in);
    for (const Wait& wait : heard.waits) {
      if (wait.awaited < 0 || wait.awaited >= control_.size()) in.reject();
    }
    if (!in.finished()) return;
    Contact& peer = contact(from);
    peer.answer = std::move(heard);
    peer.answered = Clock::now();
    peer.silent_since.reset();
    on_answer_();
  }

  [[nodiscard, gnu::cold]] Answer answer(const std::vector<Sighting>& subjects) const {
    Answer out;
    for (const std::optional<Wait>& wait : waits) {
      if (wait) out.waits.push_back(*wait);
    }
    for (const Sighting& subject : subjects) {
      if (std::optional<Sighting> own = counterpart(subject)) out.counterparts.push_back(*own);
    }
    if (subjects.empty()) return out;
    out.lookalike.push_back(journals_.located(subjects.front()));
    if (auto last = journals_.latest(subjects.front().activity)) out.latest.push_back(*last);
    return out;
  }

  /// In a graph's replay, only the kernel knows a call's number.
  [[nodiscard]] std::optional<Sighting> counterpart(const Sighting& subject) const {
    if (disputed && disputed->has_number_of(subject)) return disputed;
    for (const std::optional<Wait>& wait : waits) {
      if (wait && wait->in.has_number_of(subject)) return wait->in;
    }
    return journals_.counterpart(subject);
  }

  ControlPlane& control_;
  const Journals& journals_;
  std::chrono::milliseconds timeout_;
  Function<void()> on_answer_;
  std::list<Contact> contacts_;
};

}  // namespace ccl::inline v1::detail
