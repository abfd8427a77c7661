#pragma once

#include "frame.hpp"

namespace ccl::inline v1::detail {

/// A rank's sends to one peer.
class SendQueue {
 public:
  SendQueue(TransferState& state, int peer) : state_{state}, peer_{peer} {}

  [[nodiscard]] bool busy() const { return calls_ != 0; }
  [[nodiscard]] StallTimer& timer() { return timer_; }

  /// Returns the send that has waited longest. The queue must be busy.
  [[nodiscard]] const Call& oldest() const {
    if (!flushing_.empty()) return flushing_.front().call;
    if (!accepted_.empty()) return accepted_.front().call;
    return (offered_.empty() ? queued_ : offered_).front().call;
  }

  /// Sends a short message if nothing is in its way, and returns whether it did.
  bool send_at_once(HostCall& task) {
    const std::uint64_t bytes = task.call.read.bytes;
    if (busy() || link_ == nullptr || bytes >= min_lent_bytes ||
        state_.signals().is_held_by(peer_) || link_->reserve(bytes) == nullptr)
      return false;
    unflushed_ = !link_->post(make_frame(task.call.signature, FrameKind::slice, 0, bytes),
                              reinterpret_cast<const std::byte*>(task.call.input));
    state_.record(task.call);
    ++calls_;
    timer_.moved = true;
    unflushed_ ? flushing_.push(task) : finish(task);
    return true;
  }

  [[gnu::noinline]] void enqueue(HostCall& task) {
    if (link_ == nullptr) connect();
    if (calls_++ == 0) timer_.moved = true;
    task.bytes_done = task.number = 0;
    queued_.push(task);
    advance();
  }

  /// Returns whether anything moved.
  bool advance() {
    bool moved = unflushed_ && flush();
    // A send is done only when it is flushed, and the next would keep the link from getting there.
    while (flushing_.empty()) {
      const bool offers = open_offers_ != 0 || state_.signals().is_held_by(peer_);
      if (offers) moved = exchange_offers() || moved;
      CallQueue& queue = offers ? accepted_ : queued_;
      if (queue.empty()) break;
      const std::uint64_t bytes = next_slice(queue.front());
      if (link_ == nullptr || link_->reserve(bytes) == nullptr) break;
      send_slice(queue, bytes);
      moved = true;
      if (bytes > max_short_slice || !busy()) break;
    }
    if (moved) state_.stalls.note_progress(timer_);
    return moved;
  }

  void list_blockers(std::vector<Blocker>& out) const {
    if (link_ == nullptr) return;
    if (unflushed_) out.push_back({link_, peer_, Need::flush});
    if (!flushing_.empty()) return;
    if (!queued_.empty() || !accepted_.empty()) out.push_back({link_, peer_, Need::room});
    if (!offered_.empty()) out.push_back({return_link_, peer_, Need::message});
  }

  [[gnu::cold]] void fail() {
    for (CallQueue* queue : {&flushing_, &accepted_, &offered_, &queued_}) state_.fail_all(*queue);
    calls_ = 0;
    state_.stalls.note_progress(timer_);
  }

 private:
  [[gnu::cold]] void connect() {
    link_ = state_.checked(state_.links.connect(state_.link_id(state_.rank(), peer_), peer_));
    unflushed_ = link_ != nullptr;
    state_.signals().announce_sends_to(peer_);
  }

  [[gnu::noinline]] bool flush() {
    if (!link_->flush()) return false;
    unflushed_ = false;
    if (!flushing_.empty()) finish(flushing_.pop());
    return true;
  }

  /// Cuts a message into as few slices as possible, all about equally long.
  [[nodiscard]] std::uint64_t next_slice(const HostCall& task) const {
    const std::uint64_t left = task.call.read.bytes - task.bytes_done;
    const std::uint64_t largest = state_.largest_slice;
    if (left <= largest) return left;
    return min(round_up<std::uint64_t>(divide_up(left, divide_up(left, largest)), cache_line),
               largest);
  }

  void send_slice(CallQueue& queue, std::uint64_t bytes) {
    HostCall& task = queue.front();
    const Envelope frame = make_frame(task.call.signature, FrameKind::slice, 0, bytes);
    const auto* const payload =
        reinterpret_cast<const std::byte*>(task.call.input + task.bytes_done);
    if ((task.bytes_done | task.number) == 0) state_.record(task.call);
    state_.workers.engage_for(task);
    unflushed_ =
        !(bytes >= min_lent_bytes ? link_->lend(frame, payload) : link_->post(frame, payload));
    task.bytes_done += bytes;
    if (task.bytes_done != task.call.read.bytes) return;
    queue.pop();
    if (task.number != 0) --open_offers_;
    unflushed_ ? flushing_.push(task) : finish(task);
  }

  void finish(HostCall& task) {
    --calls_;
    state_.membership.transfers.count_send(peer_, task.call.signature.tag(), task.call.where);
    state_.tracker.finish(task);
  }

  /// Offers the queued sends, and reads which have been accepted. Returns whether there were any.
  [[gnu::cold]] bool exchange_offers() {
    if (return_link_ == nullptr) return_link_ = state_.return_link(peer_, link_);
    if (return_link_ == nullptr) return false;
    bool moved = false;
    for (; !queued_.empty() && link_->reserve(0) != nullptr; moved = true) {
      HostCall& task = queued_.pop();
      if (task.bytes_done == 0) state_.record(task.call);
      const FrameKind kind = task.bytes_done == 0 ? FrameKind::offer : FrameKind::offer_rest;
      task.number = ++last_offer_;
      unflushed_ = !link_->post(make_frame(task.call.signature, kind, task.number, 0), nullptr);
      offered_.push(task);
      ++open_offers_;
    }
    for (; !offered_.empty(); moved = true) {
      const Message answer = return_link_->poll();
      if (!answer) break;
      const std::uint64_t offer = offer_of(*answer.envelope);
      return_link_->release();
      if (HostCall* task =
              offered_.take_if([=](const HostCall& one) { return one.number == offer; }))
        accepted_.push(*task);
    }
    return moved;
  }

  TransferState& state_;
  int peer_;
  Link* link_ = nullptr;
  Link* return_link_ = nullptr;
  /// Whether the link is still connecting or sending.
  bool unflushed_ = false;

  /// A send goes through these in turn. It skips the middle two unless it has to be offered.
  CallQueue queued_;
  CallQueue offered_;
  CallQueue accepted_;
  CallQueue flushing_;
  int calls_ = 0;
  /// While sends are offered or accepted, later ones are offered too, which keeps their order.
  int open_offers_ = 0;
  std::uint64_t last_offer_ = 0;
  StallTimer timer_;
};

}  // namespace ccl::inline v1::detail
