#pragma once

#include "../control/control_plane.hpp"
#include "call_record.hpp"

namespace ccl::inline v1::detail {

/// What two ranks tell each other about host transfers outside their link: that one sends to the
/// other, and that a sender should hold its messages back. A rank has one word for each peer, which
/// only grows. The control thread repeats it until the peer's has confirmed it, so signals arrive
/// whatever the programs are doing.
///
/// The atomics are sequentially consistent: they are rarely written, and a load costs no more.
class TransferSignals {
 public:
  /// The flags that set these messages apart from those of the TransferCounts.
  static constexpr unsigned signal_flag = 16;
  static constexpr unsigned confirmation_flag = 32;
  static constexpr unsigned exception_flag = 64;

  explicit TransferSignals(ControlPlane& control)
      : control_{control}, peers_(static_cast<std::size_t>(control.size())) {}

  // The thread that drives the engine calls the functions of this group.

  /// Call this once for each peer.
  void announce_sends_to(int peer) { add(peer, sends_bit); }
  /// Tells the peer to hold back, or to resume if it was told to hold back.
  void toggle_hold(int peer) { add(peer, hold_bit); }

  /// Returns whether the peer knows all signals, or will send no more anyway.
  [[nodiscard]] bool is_confirmed_by(int peer) const {
    return item(peers_, peer).confirmed == item(peers_, peer).sent;
  }
  [[nodiscard]] bool is_held_by(int peer) const {
    return (item(peers_, peer).received & hold_bit) != 0;
  }
  [[nodiscard]] bool is_sender(int peer) const { return item(peers_, peer).is_sender; }
  [[nodiscard]] int senders() const { return senders_; }
  [[nodiscard]] bool is_leaving(int peer) const { return item(peers_, peer).is_leaving; }
  /// Returns whether the peer is leaving, and has sent no more than this many messages.
  [[nodiscard]] bool has_left_after(int peer, std::uint32_t messages) const {
    return is_leaving(peer) && !comes_before(messages, item(peers_, peer).sent_in_all);
  }
  /// Returns the first rank that is known to have left by an exception, or -1.
  [[nodiscard]] int thrower() const { return thrower_; }

  /// Tells all ranks that an exception is ending this one. Any thread may call it.
  [[gnu::cold]] void announce_exception() {
    control_.loop().post([this]() noexcept { flood_exception(control_.rank()); });
  }

  // Only the control thread may call the remaining functions.

  [[gnu::cold]] void receive(int from, unsigned flag, std::uint32_t word) noexcept {
    Peer& peer = item(peers_, from);
    std::atomic<std::uint32_t>& known = flag == signal_flag ? peer.received : peer.confirmed;
    if (comes_before(known, word)) known = word;
    if (flag == confirmation_flag) return control_.doorbell().ring();
    if ((word & sends_bit) != 0) add_sender(peer);
    control_.send(from, MessageKind::transfers, pack(confirmation_flag, word));
  }

  [[gnu::cold]] void flood_exception(int rank) noexcept {
    if (thrower_ >= 0 || control_.health().failed()) return;
    thrower_ = rank;
    control_.broadcast(MessageKind::transfers, pack(exception_flag, rank));
    control_.doorbell().ring();
  }

  /// A rank that leaves does not wait for its signals to be confirmed, but does for its totals.
  void on_leaving(int rank, std::uint32_t sent) noexcept {
    if (sent != 0) add_sender(item(peers_, rank));
    item(peers_, rank).sent_in_all = sent;
    item(peers_, rank).is_leaving = true;
  }

 private:
  struct Peer {
    std::atomic<std::uint32_t> sent{0};
    std::atomic<std::uint32_t> confirmed{0};
    std::atomic<std::uint32_t> received{0};
    std::atomic<std::uint32_t> sent_in_all{0};
    std::atomic<bool> is_sender{false};
    std::atomic<bool> is_leaving{false};
  };

  static constexpr std::uint32_t sends_bit = 1;
  static constexpr std::uint32_t hold_bit = 2;
  static constexpr std::chrono::milliseconds min_retry_interval{20};
  /// Signals to a stopped rank must not pile up.
  static constexpr std::chrono::milliseconds max_retry_interval{5000};

  [[gnu::cold]] void add(int peer, std::uint32_t amount) {
    item(peers_, peer).sent += amount;
    control_.loop().post([this, peer]() noexcept {
      if (!send(peer)) return;
      if (index_of(unconfirmed_, peer) < 0) unconfirmed_.push_back(peer);
      retry_after(min_retry_interval);
    });
  }

  void add_sender(Peer& peer) noexcept {
    if (peer.is_sender.exchange(true)) return;
    ++senders_;
    control_.doorbell().ring();
  }

  /// Returns false if there is nothing left to send.
  [[gnu::cold]] bool send(int rank) noexcept {
    if (is_confirmed_by(rank) || control_.health().failed()) return false;
    const std::uint32_t word = item(peers_, rank).sent;
    if (control_.is_gone_or_refused(rank)) {
      receive(rank, confirmation_flag, word);
      return false;
    }
    control_.send(rank, MessageKind::transfers, pack(signal_flag, word));
    return true;
  }

  [[gnu::cold]] void retry_after(std::chrono::milliseconds interval) noexcept {
    retry_timer_ = control_.loop().after(interval, [this, interval]() noexcept {
      for (const int peer : std::exchange(unconfirmed_, {})) {
        if (send(peer)) unconfirmed_.push_back(peer);
      }
      if (!unconfirmed_.empty()) retry_after(std::min(2 * interval, max_retry_interval));
    });
  }

  ControlPlane& control_;
  std::vector<Peer> peers_;
  std::atomic<int> senders_{0};
  std::atomic<int> thrower_{-1};

  // Only the control thread uses these.
  std::vector<int> unconfirmed_;
  Timer retry_timer_;
};

}  // namespace ccl::inline v1::detail
