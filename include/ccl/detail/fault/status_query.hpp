#pragma once

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdint>
#include <list>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "../control/control_plane.hpp"
#include "../util/function.hpp"
#include "journal.hpp"
#include "related_comms.hpp"

namespace ccl::inline v1::detail {

/// What a rank says when it is asked where it is.
struct Answer {
  /// In all its communicators.
  std::vector<RankWait> waits;
  /// Its calls with the numbers that were asked about.
  std::vector<CallRecord> counterparts;
  /// The first call that was asked about, with the place where it made one like it.
  std::vector<CallRecord> lookalike;
  std::vector<CallRecord> latest;
  std::vector<PendingShrink> shrinks;
  /// The failure that it is dealing with.
  MaybeError cause;

  [[gnu::cold]] void encode(Encoder& out) const {
    encode_list(out, waits);
    for (const auto* list : {&counterparts, &lookalike, &latest}) encode_list(out, *list);
    encode_list(out, shrinks);
    encode_failure(out, cause);
  }

  [[gnu::cold]] static Answer decode(Decoder& in) {
    return {decode_list<RankWait>(in),      decode_list<CallRecord>(in),
            decode_list<CallRecord>(in),    decode_list<CallRecord>(in),
            decode_list<PendingShrink>(in), decode_failure(in)};
  }

  [[nodiscard]] const CallRecord* counterpart_of(const CallRecord& call) const {
    for (const CallRecord& seen : counterparts) {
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
  device_channel,
  device_transfer,
};
inline constexpr std::size_t wait_lines = 6;

/// Asks other ranks where they are, and answers them. It is used on the control thread only, so a
/// rank answers whatever its program is doing.
class StatusQuery {
 public:
  /// A message's way between two ranks of one communicator.
  struct Leg {
    std::uint64_t communicator = 0;
    int from = 0;
    int to = 0;

    void encode(Encoder& out) const { out.value(*this); }
    static Leg decode(Decoder& in) { return in.value<Leg>(); }
  };
  /// It starts in this communicator. The rank at each leg's end passes the message on.
  using Route = std::vector<Leg>;

  /// Leads on to `next.to`, by a short cut if the route has been in that communicator.
  static void extend(Route& route, const Leg& next) {
    auto leg = route.begin();
    while (leg != route.end() && leg->communicator != next.communicator) ++leg;
    if (leg == route.end()) return route.push_back(next);
    leg->to = next.to;
    route.erase(leg + 1, route.end());
  }

  /// Its times are by the control thread's clock.
  struct Contact {
    std::uint64_t communicator = 0;
    int rank = 0;
    /// Of the oldest question that has had no answer.
    std::optional<Clock::time_point> silent_since{};
    Clock::time_point asked{};
    Clock::time_point answered{};
    Answer answer{};
  };

  StatusQuery(ControlPlane& control, const RelatedComms& related_comms, const Journals& journals,
              std::chrono::milliseconds timeout, Function<void()> on_answer)
      : control_{control},
        related_comms_{related_comms},
        journals_{journals},
        timeout_{timeout},
        on_answer_{std::move(on_answer)} {
    control.staff(Recipient::status_query, [this](int, Decoder& in) { read(in); });
  }

  std::array<std::optional<RankWait>, wait_lines> waits;
  /// The call in which this rank has met a disagreement.
  std::optional<CallRecord> disputed;

  /// Asks about `subjects`, unless the last answer is younger than `interval`.
  const Contact& ask(int rank, const std::vector<CallRecord>& subjects, Clock::duration interval) {
    return ask(Route{Leg{control_.attribution().id(), control_.rank(), rank}}, subjects, interval);
  }

  [[gnu::cold]] const Contact& ask(const Route& route, const std::vector<CallRecord>& subjects,
                                   Clock::duration interval) {
    Contact& peer = contact(route.back());
    const Clock::time_point now = control_.loop().now();
    if (peer.silent_since ? now - peer.asked < pause(peer) : now - peer.answered < interval) {
      return peer;
    }
    peer.asked = now;
    if (!peer.silent_since) peer.silent_since = now;
    Encoder out = envelope(Kind::question, route, 0);
    encode_list(out, subjects);
    control_.write(route.front().to, Recipient::status_query, out.take());
    return peer;
  }

  /// Fails the communicator in which the route ends.
  [[gnu::cold]] void report_deadlock(const Route& route, std::string_view words,
                                     std::uint64_t culprits_process) {
    control_.write(route.front().to, Recipient::status_query,
                   envelope(Kind::deadlock, route, 0).string(words).value(culprits_process).take());
  }

 private:
  enum class Kind : std::uint8_t { question, answer, deadlock };

  /// A question may have been lost, but those to a stopped rank must not pile up.
  [[nodiscard]] Clock::duration pause(const Contact& peer) const {
    Clock::duration length = peer.asked - *peer.silent_since;
    if (timeout_.count() != 0 &&
        timeout_ / 4 < std::chrono::duration_cast<std::chrono::milliseconds>(length))
      length = timeout_ / 4;
    return std::max<Clock::duration>(length, std::chrono::milliseconds{400});
  }

  Contact& contact(const Leg& last) {
    for (Contact& known : contacts_) {
      if (known.communicator == last.communicator && known.rank == last.to) return known;
    }
    return contacts_.emplace_back(Contact{last.communicator, last.to});
  }

  /// For a message on the route's leg with this index. An answer goes the route backwards.
  static Encoder envelope(Kind kind, const Route& route, std::size_t index) {
    Encoder out;
    encode_list(out.value(kind).value(index), route);
    return out;
  }

  [[gnu::cold]] void read(Decoder& in) {
    const auto kind = in.value<Kind>();
    const auto index = in.value<std::size_t>();
    const Route route = decode_list<Leg>(in);
    if (index >= route.size() || !control_.is_rank(route[index].from)) return in.reject();
    const bool asks = kind != Kind::answer;
    if (asks ? index + 1 < route.size() : index > 0) {
      const std::size_t next = asks ? index + 1 : index - 1;
      const Leg& leg = route[next];
      return related_comms_.forward(leg.communicator, asks ? leg.from : leg.to,
                                    asks ? leg.to : leg.from,
                                    envelope(kind, route, next).raw(in.rest()).take());
    }
    if (kind == Kind::deadlock) {
      const std::string words = in.string();
      Attribution& names = control_.attribution();
      const std::optional<int> in_job = names.job_rank_in(in.value<std::uint64_t>());
      if (!in.finished()) return;
      const Error verdict{Errc::timeout, words, names.rank_of(in_job), in_job};
      names.set_deadlock(verdict);
      return control_.suspect(verdict, true);
    }
    if (asks) {
      const std::vector<CallRecord> subjects = decode_list<CallRecord>(in);
      Encoder out = envelope(Kind::answer, route, index);
      answer(subjects).encode(out);
      if (in.finished()) control_.write(route[index].from, Recipient::status_query, out.take());
      return;
    }
    Answer heard = Answer::decode(in);
    for (const RankWait& wait : heard.waits) {
      if (wait.communicator == control_.attribution().id() && !control_.is_rank(wait.awaited))
        in.reject();
    }
    if (!in.finished()) return;
    Contact& peer = contact(route.back());
    peer.answer = std::move(heard);
    peer.answered = control_.loop().now();
    peer.silent_since.reset();
    on_answer_();
  }

  [[nodiscard, gnu::cold]] Answer answer(const std::vector<CallRecord>& subjects) const {
    Answer out;
    out.waits = related_comms_.waits();
    out.shrinks = related_comms_.shrinks();
    out.cause = related_comms_.cause();
    for (const CallRecord& subject : subjects) {
      if (std::optional<CallRecord> own = counterpart(subject)) out.counterparts.push_back(*own);
    }
    if (subjects.empty()) return out;
    out.lookalike.push_back(journals_.located(subjects.front()));
    if (auto last = journals_.latest(subjects.front().activity)) out.latest.push_back(*last);
    return out;
  }

  /// In a graph's replay, only the kernel knows a call's number.
  [[nodiscard]] std::optional<CallRecord> counterpart(const CallRecord& subject) const {
    if (disputed && disputed->has_number_of(subject)) return disputed;
    for (const std::optional<RankWait>& wait : waits) {
      if (wait && wait->in.has_number_of(subject)) return wait->in;
    }
    return journals_.counterpart(subject);
  }

  ControlPlane& control_;
  const RelatedComms& related_comms_;
  const Journals& journals_;
  std::chrono::milliseconds timeout_;
  Function<void()> on_answer_;
  std::list<Contact> contacts_;
};

}  // namespace ccl::inline v1::detail
