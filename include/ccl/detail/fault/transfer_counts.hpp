#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <list>
#include <memory>
#include <optional>
#include <source_location>
#include <string>
#include <vector>

#include "../control/control_plane.hpp"
#include "../util/lists.hpp"
#include "call_record.hpp"

namespace ccl::inline v1::detail {

/// Finds the sends that are never received. A rank counts its transfers, and before it leaves it
/// tells each partner its totals and waits for the answer. The one of a pair that leaves last then
/// knows both. A rank that has left without telling has received nothing.
class TransferCounts {
 public:
  TransferCounts(ControlPlane& control, const Log& log)
      : control_{control}, log_{log}, counts_(static_cast<std::size_t>(control.size())) {
    control.staff(Recipient::transfers, [this](int from, Decoder& in) { read(from, in); });
  }

  /// One thread at a time for the host, and one for the device.
  void count(Activity activity, int peer, bool sends, std::uint32_t transfers,
             const std::source_location& where = {}) {
    Counts& own = item(counts_, peer)[activity == Activity::device ? 1 : 0];
    std::atomic<std::uint32_t>& total = sends ? own.sent : own.received;
    // Relaxed: posting to the control thread orders them before it reads them.
    total.store(total.load(std::memory_order_relaxed) + transfers, std::memory_order_relaxed);
    if (sends && where.line() != 0) own.last_send.store(where, std::memory_order_relaxed);
  }

  /// After the last transfer, while the control thread runs. The rank may leave once it opens.
  [[gnu::cold]] std::shared_ptr<Latch> settle() {
    if (!settled_->is_open()) control_.loop().post([this] { begin_to_settle(); });
    return settled_;
  }

 private:
  struct Counts {
    std::atomic<std::uint32_t> sent{0};
    std::atomic<std::uint32_t> received{0};
    std::atomic<std::source_location> last_send{};
  };
  struct Totals {
    std::uint32_t sent = 0;
    std::uint32_t received = 0;
    std::string last_send{};
  };
  /// Of the host, and of the device.
  using Statement = std::array<Totals, 2>;

  struct Partner {
    int rank = 0;
    std::optional<Statement> statement{};
    /// It has reported what it did not receive from this rank; and this rank has, from it.
    bool has_reported = false;
    bool was_reported = false;
    bool awaited = false;
  };

  // The flags of a message.
  static constexpr unsigned asks = 1;
  static constexpr unsigned has_statement = 2;
  static constexpr unsigned has_reported = 4;
  /// Spread to all, by a rank that left a sender untold.
  static constexpr unsigned silence_proves_nothing = 8;

  static constexpr std::chrono::milliseconds retry_interval{10};
  static constexpr std::chrono::milliseconds longest_wait{2000};
  /// For news that a silent rank has died, and not left.
  static constexpr std::chrono::milliseconds failure_grace{500};

  [[nodiscard]] Statement statement_for(int peer) const {
    Statement statement;
    for (std::size_t kind = 0; kind < statement.size(); ++kind) {
      const Counts& own = item(counts_, peer)[kind];
      const std::source_location where = own.last_send.load(std::memory_order_relaxed);
      statement[kind] = {own.sent.load(std::memory_order_relaxed),
                         own.received.load(std::memory_order_relaxed),
                         place_of(where.file_name(), where.line())};
    }
    return statement;
  }

  [[nodiscard]] bool has_any(int peer, std::atomic<std::uint32_t> Counts::* total) const {
    const auto& [host, device] = item(counts_, peer);
    return ((host.*total).load(std::memory_order_relaxed) |
            (device.*total).load(std::memory_order_relaxed)) != 0;
  }

  Partner& partner(int rank) {
    for (Partner& known : partners_) {
      if (known.rank == rank) return known;
    }
    return partners_.emplace_back(Partner{rank});
  }

  [[gnu::cold]] void begin_to_settle() {
    if (began_) return;
    began_ = control_.loop().now();
    if (control_.health().failed()) return settled_->open();
    const int own = control_.rank();
    compare(own, statement_for(own), own, statement_for(own));
    for (Partner& peer : partners_) {
      peer.was_reported =
          peer.statement && compare(peer.rank, *peer.statement, own, statement_for(peer.rank));
      // Or it would report the same.
      peer.awaited = peer.was_reported;
    }
    for (int peer = 0; peer < control_.size(); ++peer) {
      if (peer != own && (has_any(peer, &Counts::sent) || has_any(peer, &Counts::received)))
        partner(peer).awaited = true;
    }
    retries_ = control_.loop().every(retry_interval, [this] { review(true); });
    review(true);
  }

  void write(const Partner& peer, unsigned flags) {
    Encoder out;
    out.value(flags | (began_ ? has_statement : 0) | (peer.was_reported ? has_reported : 0));
    for (const Totals& totals : statement_for(peer.rank))
      out.value(totals.sent).value(totals.received).string(totals.last_send);
    control_.write(peer.rank, Recipient::transfers, out.take());
  }

  [[gnu::cold]] void read(int from, Decoder& in) {
    const auto flags = in.value<unsigned>();
    if (flags == silence_proves_nothing) return distrust_silence();
    Statement statement;
    for (Totals& totals : statement)
      totals = {in.value<std::uint32_t>(), in.value<std::uint32_t>(), in.string()};
    if (!in.finished()) return;
    Partner& peer = partner(from);
    if ((flags & has_statement) != 0) peer.statement = std::move(statement);
    peer.has_reported = (flags & has_reported) != 0;
    if ((flags & asks) != 0) return write(peer, 0);
    peer.awaited = false;
    if (retries_) review(false);
  }

  void distrust_silence() {
    if (std::exchange(trusts_silence_, false))
      control_.announce(Recipient::transfers, Encoder{}.value(silence_proves_nothing).take());
  }

  [[nodiscard]] bool left_in_silence(const Partner& peer) const {
    return peer.awaited && !peer.statement && trusts_silence_ &&
           has_any(peer.rank, &Counts::sent) && control_.has_closed(peer.rank);
  }

  [[gnu::cold]] void review(bool ask) {
    const Clock::duration waited = control_.loop().now() - *began_;
    bool waits = false;
    for (const Partner& peer : partners_) {
      if (left_in_silence(peer)) waits = waits || waited < failure_grace;
      if (!peer.awaited || control_.has_closed(peer.rank)) continue;
      if (waited < longest_wait) {
        waits = true;
        if (ask) write(peer, asks);
      } else if (has_any(peer.rank, &Counts::received)) {
        distrust_silence();
      }
    }
    if (waits && !control_.health().failed()) return;
    for (const Partner& peer : partners_) {
      if (control_.health().failed() || peer.has_reported ||
          !(peer.statement || left_in_silence(peer)))
        continue;
      compare(control_.rank(), statement_for(peer.rank), peer.rank,
              peer.statement.value_or(Statement{}));
    }
    retries_ = {};
    settled_->open();
  }

  /// Messages arrive in order, so the last send is always among the lost. Returns whether any is.
  bool compare(int sender, const Statement& sent, int receiver, const Statement& received) {
    bool any = false;
    for (std::size_t kind = 0; kind < sent.size(); ++kind) {
      if (!comes_before(received[kind].received, sent[kind].sent)) continue;
      const std::uint32_t lost = sent[kind].sent - received[kind].received;
      const std::string& place = sent[kind].last_send;
      const Attribution& job = control_.attribution();
      log_.warn(
          "{}",
          text("rank {} never received {}{}{} from rank {}{}{}{}", job.job_rank(receiver), lost,
               kind == 1 ? " device" : "", lost == 1 ? " send" : " sends", job.job_rank(sender),
               place.empty() ? "" : (lost == 1 ? ", made at " : ", the last made at "), place,
               job.name() == Origin{}.name ? ""
                                           : text(", in {}; the ranks are the job's", job.name())));
      any = true;
    }
    return any;
  }

  ControlPlane& control_;
  const Log& log_;
  std::vector<std::array<Counts, 2>> counts_;
  std::shared_ptr<Latch> settled_ = std::make_shared<Latch>();

  // The control thread's own.
  std::list<Partner> partners_;
  std::optional<Clock::time_point> began_;
  bool trusts_silence_ = true;
  Timer retries_;
};

}  // namespace ccl::inline v1::detail
