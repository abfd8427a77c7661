#pragma once

#include "transfer_signals.hpp"

namespace ccl::inline v1::detail {

/// Warns of sends that are never received. A rank counts its sends and receives. Before it leaves,
/// it sends its totals to each peer that it has had any with, and waits for the reply. The rank of
/// a pair that leaves last then knows both totals. A rank that left without sending totals has
/// received nothing.
class TransferCounts {
 public:
  TransferCounts(ControlPlane& control, const Log& log)
      : control_{control}, log_{log}, counters_(static_cast<std::size_t>(control.size())) {
    control.set_handler(MessageKind::transfers,
                        [this](int from, Decoder& in) { receive(from, in); });
  }

  /// The signals travel among this object's messages.
  [[nodiscard]] TransferSignals& signals() { return signals_; }

  /// One thread at a time may call this for the host, and one for the device.
  void count(Activity activity, int peer, bool sends, std::uint32_t transfers,
             const std::source_location& where = {}) {
    Counters& own = item(counters_, peer)[activity == Activity::device ? 1 : 0];
    std::atomic<std::uint32_t>& total = sends ? own.sent : own.received;
    // Relaxed: posting to the control thread orders these stores before its reads.
    total.store(total.load(std::memory_order_relaxed) + transfers, std::memory_order_relaxed);
    if (sends && where.line() != 0) own.last_send.store(where, std::memory_order_relaxed);
  }

  /// Counts a host send, and remembers where the latest with its tag was made. Like `count`, this
  /// and `set_unexpected` store with relaxed order.
  void count_send(int peer, int tag, const std::source_location& where) {
    count(Activity::host, peer, true, 1, where);
    TaggedSend& send =
        tagged_sends_[(static_cast<unsigned>(tag) + 7U * static_cast<unsigned>(peer)) %
                      tagged_sends_.size()];
    send.peer.store(peer, std::memory_order_relaxed);
    send.tag.store(tag, std::memory_order_relaxed);
    send.where.store(where, std::memory_order_relaxed);
  }

  /// Records the tag of a message of the peer that was overtaken and is not yet received, or -1.
  void set_unexpected(int peer, int tag) {
    item(counters_, peer)[0].unexpected_tag.store(tag, std::memory_order_relaxed);
  }

  /// Starts the exchange of totals. Call it after the last transfer, while the control thread runs.
  /// The rank may leave once the latch opens.
  [[gnu::cold]] std::shared_ptr<Latch> exchange_totals() {
    if (!done_->is_open()) control_.loop().post([this] { begin(); });
    return done_;
  }

 private:
  struct Counters {
    std::atomic<std::uint32_t> sent{0};
    std::atomic<std::uint32_t> received{0};
    std::atomic<std::source_location> last_send{};
    std::atomic<int> unexpected_tag{-1};
  };
  struct TaggedSend {
    std::atomic<int> peer{-1};
    std::atomic<int> tag{0};
    std::atomic<std::source_location> where{};
  };
  struct Total {
    std::uint32_t sent = 0;
    std::uint32_t received = 0;
    std::string last_send{};
    int unexpected_tag = -1;
    /// For each recent tag, a line with the tag and the place of its latest send.
    std::string tagged_sends{};

    void serialize(Archive& archive) {
      archive(sent, received, last_send, unexpected_tag, tagged_sends);
    }
  };
  using Totals = std::array<Total, 2>;  ///< For host memory, and for device memory.

  struct Partner {
    int rank = 0;
    Totals totals{};  ///< Zero until the partner's final totals have arrived.
    bool has_totals = false;
    bool has_warned = false;  ///< The partner has warned of this rank's lost sends.
    bool was_warned = false;  ///< This rank has warned of the partner's lost sends.
    bool awaited = false;
  };

  // The flags of a message.
  static constexpr unsigned wants_reply = 1;
  static constexpr unsigned is_final = 2;
  static constexpr unsigned has_warned = 4;
  /// Flooded by a rank that leaves although a sender has not acknowledged its totals.
  static constexpr unsigned totals_may_be_lost = 8;

  static constexpr std::chrono::milliseconds retry_interval{10};
  static constexpr std::chrono::milliseconds reply_timeout{2000};
  /// How long to wait for news that a silent rank has died rather than left.
  static constexpr std::chrono::milliseconds failure_grace{500};

  [[nodiscard, gnu::cold]] Totals totals_for(int peer) const noexcept {
    Totals totals;
    for (std::size_t memory = 0; memory < totals.size(); ++memory) {
      const Counters& own = item(counters_, peer)[memory];
      const std::source_location where = own.last_send.load(std::memory_order_relaxed);
      totals[memory].sent = own.sent.load(std::memory_order_relaxed);
      totals[memory].received = own.received.load(std::memory_order_relaxed);
      totals[memory].last_send = call_site_text(where.file_name(), where.line());
      totals[memory].unexpected_tag = own.unexpected_tag.load(std::memory_order_relaxed);
    }
    for (const TaggedSend& send : tagged_sends_) {
      if (send.peer.load(std::memory_order_relaxed) != peer) continue;
      const std::source_location where = send.where.load(std::memory_order_relaxed);
      totals[0].tagged_sends += text("\n{} {}", send.tag.load(std::memory_order_relaxed),
                                     call_site_text(where.file_name(), where.line()));
    }
    return totals;
  }

  [[nodiscard]] bool has_any(int peer, std::atomic<std::uint32_t> Counters::* total) const {
    const auto& [host, device] = item(counters_, peer);
    return ((host.*total).load(std::memory_order_relaxed) |
            (device.*total).load(std::memory_order_relaxed)) != 0;
  }

  [[gnu::cold]] Partner& partner(int rank) noexcept {
    Partner* known = find_in(partners_, [&](const Partner& one) { return one.rank == rank; });
    return known != nullptr ? *known : partners_.emplace_back(Partner{rank});
  }

  [[gnu::cold]] void begin() noexcept {
    if (began_) return;
    began_ = control_.loop().now();
    if (control_.health().failed()) return done_->open();
    const int own = control_.rank();
    const Totals to_self = totals_for(own);
    warn_of_lost(own, to_self, own, to_self);
    for (Partner& peer : partners_) {
      peer.was_warned =
          peer.has_totals && warn_of_lost(peer.rank, peer.totals, own, totals_for(peer.rank));
      // The partner must hear of the warning, or it would repeat it.
      peer.awaited = peer.was_warned;
    }
    for (int peer = 0; peer < control_.size(); ++peer) {
      if (peer != own && (has_any(peer, &Counters::sent) || has_any(peer, &Counters::received))) {
        partner(peer).awaited = true;
      }
    }
    retry_timer_ = control_.loop().every(retry_interval, [this] { check(true); });
    check(true);
  }

  [[gnu::cold]] void send(const Partner& peer, unsigned flags) noexcept {
    flags |= (began_ ? is_final : 0) | (peer.was_warned ? has_warned : 0);
    const Totals totals = totals_for(peer.rank);
    control_.send(peer.rank, MessageKind::transfers, pack(flags, totals[0], totals[1]));
  }

  [[gnu::cold]] void receive(int from, Decoder& in) noexcept {
    const auto flags = in.value<unsigned>();
    if (flags == totals_may_be_lost) return flood_totals_may_be_lost();
    if (flags == TransferSignals::signal_flag || flags == TransferSignals::confirmation_flag) {
      if (std::uint32_t word = 0; unpack(in, word)) signals_.receive(from, flags, word);
      return;
    }
    if (flags == TransferSignals::exception_flag) {
      int rank = -1;
      if (!unpack(in, rank) || !control_.is_rank(rank)) return in.reject();
      return signals_.flood_exception(rank);
    }
    Totals totals;
    if (!unpack(in, totals[0], totals[1])) return;
    Partner& peer = partner(from);
    if ((flags & is_final) != 0) {
      signals_.on_leaving(from, totals[0].sent);
      peer.totals = std::move(totals);
      peer.has_totals = true;
    }
    peer.has_warned = (flags & has_warned) != 0;
    if ((flags & wants_reply) != 0) return send(peer, 0);
    peer.awaited = false;
    if (retry_timer_) check(false);
  }

  [[gnu::cold]] void flood_totals_may_be_lost() noexcept {
    if (std::exchange(totals_may_be_lost_, true)) return;
    control_.broadcast(MessageKind::transfers, pack(totals_may_be_lost));
  }

  /// Returns whether the peer left without sending totals, and so has received nothing.
  [[nodiscard]] bool left_silently(const Partner& peer) const {
    return peer.awaited && !peer.has_totals && !totals_may_be_lost_ &&
           has_any(peer.rank, &Counters::sent) && control_.is_gone_or_refused(peer.rank);
  }

  [[gnu::cold]] void check(bool resend) noexcept {
    const Clock::duration waited = control_.loop().now() - *began_;
    bool waiting = false;
    for (const Partner& peer : partners_) {
      if (left_silently(peer)) waiting = waiting || waited < failure_grace;
      if (!peer.awaited || control_.is_gone_or_refused(peer.rank)) continue;
      if (waited < reply_timeout) {
        waiting = true;
        if (resend) send(peer, wants_reply);
      } else if (has_any(peer.rank, &Counters::received)) {
        flood_totals_may_be_lost();
      }
    }
    if (waiting && !control_.health().failed()) return;
    for (const Partner& peer : partners_) {
      if (control_.health().failed() || peer.has_warned) continue;
      if (peer.has_totals || left_silently(peer)) {
        warn_of_lost(control_.rank(), totals_for(peer.rank), peer.rank, peer.totals);
      }
    }
    retry_timer_ = {};
    done_->open();
  }

  /// Names one of the lost sends. Messages of one tag arrive in order, so that is the last with the
  /// tag of a message that was overtaken. If none was, it is the last of all.
  [[gnu::cold]] static std::string describe_lost(const Total& sent, int tag, bool only) noexcept {
    std::string out = tag < 0 ? "" : text("{} with tag {}", only ? "" : ", one", tag);
    std::string_view where = sent.last_send;
    if (tag >= 0) {
      const std::string key = text("\n{} ", tag);
      const std::size_t found = sent.tagged_sends.find(key);
      if (found == std::string::npos) return out;
      where = std::string_view{sent.tagged_sends}.substr(found + key.size());
      where = where.substr(0, where.find('\n'));
    }
    if (where.empty()) return out;
    return out + text("{} made at {}", only || tag >= 0 ? "," : ", the last", where);
  }

  /// Returns whether any send was lost.
  [[gnu::cold]] bool warn_of_lost(int sender, const Totals& sent, int receiver,
                                  const Totals& received) noexcept {
    const Attribution& job = control_.attribution();
    bool any = false;
    for (std::size_t memory = 0; memory < sent.size(); ++memory) {
      if (!comes_before(received[memory].received, sent[memory].sent)) continue;
      const std::uint32_t lost = sent[memory].sent - received[memory].received;
      log_.warn("rank {} never received {}{} send{} from rank {}{}{}", job.job_rank(receiver), lost,
                memory == 1 ? " device" : "", lost == 1 ? "" : "s", job.job_rank(sender),
                describe_lost(sent[memory], received[memory].unexpected_tag, lost == 1),
                job.name() == Origin::first_name
                    ? std::string{}
                    : text(", in {}; the ranks are the job's", job.name()));
      any = true;
    }
    return any;
  }

  ControlPlane& control_;
  const Log& log_;
  std::vector<std::array<Counters, 2>> counters_;
  std::array<TaggedSend, 64> tagged_sends_;
  TransferSignals signals_{control_};
  std::shared_ptr<Latch> done_ = std::make_shared<Latch>();

  // Only the control thread uses these.
  std::list<Partner> partners_;
  std::optional<Clock::time_point> began_;
  bool totals_may_be_lost_ = false;
  Timer retry_timer_;
};

}  // namespace ccl::inline v1::detail
