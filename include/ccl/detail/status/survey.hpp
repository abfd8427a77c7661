#pragma once

#include "../control/control_plane.hpp"

namespace ccl::inline v1::detail {

/// Collects a report from every rank of a communicator. The question is flooded from neighbour to
/// neighbour, so it needs no new connection and passes round ranks that are stopped or gone. Each
/// report goes back the way that the question came. Only the control thread uses it.
class Survey {
 public:
  /// `on_report` gets the reports for the surveys that this rank has started.
  [[gnu::cold]] Survey(ControlPlane& control, Function<Bytes()> make_report,
                       Function<void(std::uint64_t survey, ByteView report)> on_report)
      : control_{control}, make_report_{std::move(make_report)}, on_report_{std::move(on_report)} {
    control.set_handler(MessageKind::survey,
                        [this](int from, Decoder& in) noexcept { receive(from, in); });
  }

  /// `id` must be new.
  [[gnu::cold]] void start(std::uint64_t id) noexcept { on_question(id, control_.rank()); }

  /// Connects to a rank whose neighbours may all be stopped.
  void ask_directly(std::uint64_t id, int rank) noexcept {
    if (control_.is_rank(rank) && !control_.is_connected(rank)) send_question(id, rank);
  }

 private:
  struct Known {
    std::uint64_t id;
    int asker;
    Clock::time_point since;
  };

  static constexpr std::chrono::seconds lifetime{5};
  /// Questions must not fill the connection to a stopped rank, since TCP would then end it.
  static constexpr int max_unanswered = 16;
  /// A rank that wakes repeats old questions, whose reports may find a circle in place of a way.
  static constexpr std::uint8_t max_hops = 64;

  [[nodiscard]] const Known* find(std::uint64_t id) const {
    return find_in(known_, [id](const Known& one) { return one.id == id; });
  }

  void send_question(std::uint64_t id, int rank) noexcept {
    control_.send(rank, MessageKind::survey, pack(id, std::uint8_t{0}));
  }

  /// A message has the survey's ID, the hops that a report has taken or else 0, and the report.
  [[gnu::cold]] void receive(int from, Decoder& in) noexcept {
    const auto id = in.value<std::uint64_t>();
    const auto hops = in.value<std::uint8_t>();
    if (!in.ok()) return;
    if (const int at = index_of(neighbours_, from); at >= 0) item(unanswered_, at) = 0;
    hops == 0 ? on_question(id, from) : pass_back(id, hops, in.rest());
  }

  [[gnu::cold]] void on_question(std::uint64_t id, int asker) noexcept {
    const Clock::time_point now = Clock::now();
    while (!known_.empty() && now - known_.front().since > lifetime) known_.pop_front();
    if (find(id) != nullptr) return;
    known_.push_back({id, asker, now});
    if (neighbours_.empty()) {
      neighbours_ = neighbours(control_.rank(), control_.size());
      unanswered_ = std::vector<int>(neighbours_.size());
    }
    for (int at = 0; at < count_of(neighbours_); ++at) {
      const int rank = item(neighbours_, at);
      if (item(unanswered_, at) == max_unanswered || !control_.is_connected(rank)) continue;
      ++item(unanswered_, at);
      send_question(id, rank);
    }
    pass_back(id, 0, make_report_());
  }

  [[gnu::cold]] void pass_back(std::uint64_t id, std::uint8_t hops, ByteView report) noexcept {
    const Known* const survey = find(id);
    if (survey == nullptr || hops >= max_hops) return;
    if (survey->asker == control_.rank()) return on_report_(id, report);
    control_.send(survey->asker, MessageKind::survey,
                  Encoder{}.value(id).value(++hops).raw(report).take());
  }

  ControlPlane& control_;
  Function<Bytes()> make_report_;
  Function<void(std::uint64_t, ByteView)> on_report_;
  std::list<Known> known_;  ///< Oldest first.
  std::vector<int> neighbours_;
  std::vector<int> unanswered_;  ///< The questions to each neighbour since its latest message.
};

}  // namespace ccl::inline v1::detail
