#pragma once

#include "../control/control_plane.hpp"
#include "trace_file.hpp"

namespace ccl::inline v1::detail {

/// Sets the clock of a rank's trace to that of rank 0's, as NTP would: rank 0 reads its clock
/// between a question and its answer, which bounds the difference from both sides. The messages
/// pass from neighbour to neighbour, by the same way in both directions.
class ClockSync {
 public:
  [[gnu::cold]] explicit ClockSync(ControlPlane& control) : control_{control} {
    control.set_handler(MessageKind::clock, [this](int, Decoder& in) noexcept { receive(in); });
  }

  /// Call this before the ranks meet, and `synchronize` after that.
  [[gnu::cold]] void use(TraceFile& file) {
    control_.loop().run_now([&] { file_ = &file; });
  }

  /// Returns when the clock is set, or after a second. It is then set again at intervals.
  [[gnu::cold]] void synchronize() {
    if (control_.rank() == 0) return;
    control_.loop().post([this]() noexcept {
      first_timeout_ = control_.loop().after(std::chrono::seconds{1}, [this] { is_set_.open(); });
      ask();
    });
    is_set_.wait();
  }

 private:
  struct Message {
    int asker = 0;
    int is_answer = 0;
    std::int64_t asked_at = 0;
    /// Rank 0's `Clock`, and how far its trace is ahead of that.
    std::int64_t answered_at = 0;
    std::int64_t offset = 0;
  };

  static constexpr int questions_in_round = 8;
  static constexpr std::chrono::seconds round_interval{10};

  static std::int64_t now() {
    return std::chrono::nanoseconds{Clock::now().time_since_epoch()}.count();
  }

  /// A question waits for the answer to the last, so that none pile up at a stopped rank.
  void ask() noexcept { pass_on({control_.rank(), 0, now()}); }

  /// A question goes to the rank without its highest bit, and an answer puts the bits back.
  void pass_on(const Message& message) noexcept {
    const auto own = static_cast<unsigned>(control_.rank());
    const unsigned missing = static_cast<unsigned>(message.asker) & ~own;
    const unsigned next =
        message.is_answer != 0 ? own | (missing & (0U - missing)) : own - std::bit_floor(own);
    if (next != own && control_.is_rank(static_cast<int>(next)))
      control_.send(static_cast<int>(next), MessageKind::clock, pack(message));
  }

  [[gnu::cold]] void receive(Decoder& in) noexcept {
    Message message;
    if (!unpack(in, message) || !control_.is_rank(message.asker)) return in.reject();
    if (control_.rank() == 0) {
      return pass_on({message.asker, 1, message.asked_at, now(),
                      file_ != nullptr ? file_->clock_offset() : 0});
    }
    if (message.is_answer == 0 || message.asker != control_.rank()) return pass_on(message);
    if (file_ != nullptr) on_answer(message);
  }

  void on_answer(const Message& answer) noexcept {
    const std::int64_t remote = answer.answered_at + answer.offset;
    lowest_ = answers_ == 0 ? remote - now() : std::max(lowest_, remote - now());
    highest_ =
        answers_ == 0 ? remote - answer.asked_at : std::min(highest_, remote - answer.asked_at);
    if (++answers_ < questions_in_round) return ask();
    answers_ = 0;
    const auto fits = [&](std::int64_t offset) { return offset >= lowest_ && offset <= highest_; };
    // Ranks of one host have the same `Clock`, so rank 0's offset is exact for them.
    if (fits(answer.offset)) {
      file_->set_clock_offset(answer.offset);
    } else if (!fits(file_->clock_offset())) {
      file_->set_clock_offset(lowest_ + (highest_ - lowest_) / 2);
    }
    is_set_.open();
    next_round_ = control_.loop().after(round_interval, [this] { ask(); });
  }

  ControlPlane& control_;
  Latch is_set_;
  // Only the control thread uses these.
  TraceFile* file_ = nullptr;
  int answers_ = 0;
  /// The bounds of the offset, from the answers of this round.
  std::int64_t lowest_ = 0;
  std::int64_t highest_ = 0;
  Timer first_timeout_;
  Timer next_round_;
};

}  // namespace ccl::inline v1::detail
