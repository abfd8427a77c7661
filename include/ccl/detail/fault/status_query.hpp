#pragma once

#include "journal.hpp"
#include "related_comms.hpp"

namespace ccl::inline v1::detail {

/// Asks other ranks for their RankState, and answers their queries. It runs on the control thread,
/// so a rank answers whatever its program is doing.
class StatusQuery {
 public:
  /// One step of a message, between two ranks of one communicator.
  struct Hop {
    std::uint64_t communicator = 0;
    int from = 0;
    int to = 0;
  };
  /// A route starts in this communicator. The rank at the end of each hop forwards the message.
  using Route = std::vector<Hop>;

  /// Extends the route to `next.to`, by a short cut if the route has been in that communicator.
  static void extend(Route& route, const Hop& next) noexcept {
    Hop* hop =
        find_in(route, [&](const Hop& one) { return one.communicator == next.communicator; });
    if (hop == nullptr) return route.push_back(next);
    hop->to = next.to;
    while (&route.back() != hop) route.pop_back();
  }

  /// The latest answer of a rank. The times are by the event loop's clock.
  struct Target {
    std::uint64_t communicator = 0;
    int rank = 0;
    /// When the oldest unanswered query was sent.
    std::optional<Clock::time_point> silent_since{};
    Clock::time_point asked{};
    Clock::time_point answered{};
    RankState state{};
  };

  StatusQuery(ControlPlane& control, const RelatedComms& related_comms, const Journals& journals,
              std::chrono::milliseconds timeout, Function<void()> on_answer)
      : control_{control},
        related_comms_{related_comms},
        journals_{journals},
        timeout_{timeout},
        on_answer_{std::move(on_answer)} {
    control.set_handler(MessageKind::status_query, [this](int, Decoder& in) { receive(in); });
  }

  /// The call in which this rank has found a mismatch.
  std::optional<CallRecord> mismatched_call;

  /// The calls to ask about.
  using Subjects = std::list<CallRecord>;

  /// Returns the rank's latest answer. It sends a query too, if that is older than `max_age`.
  [[gnu::cold]] const Target& ask(int rank, Subjects&& subjects, Clock::duration max_age) noexcept {
    return ask(Route(1, {control_.attribution().id(), control_.rank(), rank}), std::move(subjects),
               max_age);
  }

  [[gnu::cold]] const Target& ask(Route&& route, Subjects&& subjects,
                                  Clock::duration max_age) noexcept {
    Target& target = target_of(route);
    const Clock::time_point now = control_.loop().now();
    if (target.silent_since ? now - target.asked < retry_interval(target)
                            : now - target.answered < max_age) {
      return target;
    }
    target.asked = now;
    if (!target.silent_since) target.silent_since = now;
    send({Kind::query, std::move(route), 0, std::move(subjects)});
    return target;
  }

  /// Fails the communicator in which the route ends.
  void report_deadlock(Route&& route, const std::string& message,
                       std::uint64_t culprit_process) noexcept {
    send({Kind::deadlock, std::move(route), 0, {}, {}, message, culprit_process});
  }

 private:
  enum class Kind : std::uint8_t { query, answer, deadlock };

  struct Message {
    Kind kind{};
    Route route{};
    std::size_t hop = 0;  ///< Where on the route it is. An answer follows the route backwards.
    Subjects subjects{};
    RankState answer{};
    std::string deadlock{};
    std::uint64_t culprit_process = 0;

    [[gnu::cold]] void serialize(Archive& archive) {
      archive(kind, route, hop, subjects, answer, deadlock, culprit_process);
      archive.require(kind <= Kind::deadlock && hop < route.size());
    }
  };

  /// A query may have been lost, but queries to a stopped rank must not pile up, so they back off.
  [[nodiscard]] Clock::duration retry_interval(const Target& target) const {
    Clock::duration interval = target.asked - *target.silent_since;
    if (timeout_.count() != 0 &&
        timeout_ / 4 < std::chrono::duration_cast<std::chrono::milliseconds>(interval)) {
      interval = timeout_ / 4;
    }
    return std::max<Clock::duration>(interval, std::chrono::milliseconds{400});
  }

  [[gnu::cold]] Target& target_of(const Route& route) noexcept {
    const Hop& last = route.back();
    for (Target& known : targets_) {
      if (known.communicator == last.communicator && known.rank == last.to) return known;
    }
    return targets_.emplace_back(Target{last.communicator, last.to});
  }

  [[gnu::cold]] void send(const Message& message) noexcept {
    const int peer =
        message.kind == Kind::answer ? message.route.back().from : message.route.front().to;
    control_.send(peer, MessageKind::status_query, pack(message));
  }

  [[gnu::cold]] void receive(Decoder& in) noexcept {
    Message message;
    const Route& route = message.route;
    if (!unpack(in, message) || !control_.is_rank(route[message.hop].from)) return in.reject();
    const bool outbound = message.kind != Kind::answer;
    if (outbound ? message.hop + 1 < route.size() : message.hop > 0) {
      const Hop& hop = route[outbound ? ++message.hop : --message.hop];
      related_comms_.forward(hop.communicator, outbound ? hop.from : hop.to,
                             outbound ? hop.to : hop.from, pack(message));
    } else if (message.kind == Kind::query) {
      send({Kind::answer, std::move(message.route), message.hop, {}, own_state(message.subjects)});
    } else if (message.kind == Kind::deadlock) {
      on_deadlock(message.deadlock, message.culprit_process);
    } else if (!on_answer(route, message.answer)) {
      in.reject();
    }
  }

  void on_deadlock(const std::string& message, std::uint64_t culprit_process) noexcept {
    Attribution& names = control_.attribution();
    const std::optional<int> job_rank = names.job_rank_of_process(culprit_process);
    const Error deadlock{Errc::timeout, message, names.rank_of(job_rank), job_rank};
    names.set_deadlock(deadlock);
    control_.suspect(deadlock, true);
  }

  /// Returns false if the answer is not valid.
  [[gnu::cold]] bool on_answer(const Route& route, RankState& state) noexcept {
    for (const RankWait& wait : state.waits) {
      const bool is_own = wait.communicator == control_.attribution().id();
      if (is_own && !control_.is_rank(wait.awaited)) return false;
    }
    Target& target = target_of(route);
    target.state = std::move(state);
    target.answered = control_.loop().now();
    target.silent_since.reset();
    on_answer_();
    return true;
  }

  [[nodiscard]] RankState own_state(const Subjects& subjects) const noexcept {
    RankState state{related_comms_.waits(), {}, {}, {}, related_comms_.shrinks(),
                    related_comms_.cause()};
    for (const CallRecord& subject : subjects) {
      if (const std::optional<CallRecord> own = find_call(subject)) state.calls.push_back(*own);
    }
    if (subjects.empty()) return state;
    state.located.emplace(journals_.located(subjects.front()));
    if (const auto latest = journals_.find(subjects.front().activity)) {
      state.latest_call = latest->to_string();
    }
    return state;
  }

  /// The waits come before the journal, since in a graph's replay only the kernel knows the number.
  [[nodiscard]] std::optional<CallRecord> find_call(const CallRecord& subject) const noexcept {
    if (mismatched_call && mismatched_call->same_sequence(subject)) return mismatched_call;
    for (const std::optional<RankWait>& wait : related_comms_.own_waits()) {
      if (wait && wait->in.same_sequence(subject)) return wait->in;
    }
    return journals_.find(subject.activity, &subject);
  }

  ControlPlane& control_;
  const RelatedComms& related_comms_;
  const Journals& journals_;
  std::chrono::milliseconds timeout_;
  Function<void()> on_answer_;
  std::list<Target> targets_;
};

}  // namespace ccl::inline v1::detail
