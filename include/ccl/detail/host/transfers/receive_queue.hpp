#pragma once

#include "frame.hpp"

namespace ccl::inline v1::detail {

/// A rank's receives from one peer, and that peer's messages which came before their receives.
class ReceiveQueue {
 public:
  /// The peer is told to hold back once the unexpected messages take this much memory. What it has
  /// sent until then is still read, which is at most what its link holds.
  static constexpr std::size_t max_unexpected_bytes = 1 << 20;

  ReceiveQueue(TransferState& state, int peer)
      : state_{state},
        peer_{peer},
        context_{state.membership, [this](const Error& symptom) { link_health_.record(symptom); }} {
  }

  /// Returns whether a receive needs this very peer.
  [[nodiscard]] bool busy() const {
    return !posted_.empty() || !matched_.empty() || !copied_.empty();
  }
  [[nodiscard]] bool is_connected() const { return link_ != nullptr; }
  [[nodiscard]] bool is_broken() const { return link_health_.failed(); }
  [[nodiscard]] StallTimer& timer() { return timer_; }

  /// Returns the receive that has waited longest. The queue must be busy.
  [[nodiscard]] const Call& oldest() const {
    if (!copied_.empty()) return copied_.front().call;
    return (matched_.empty() ? posted_ : matched_).front().call;
  }

  /// Adds the oldest unexpected message to the description of a wait. Its tag may be the mistake.
  void add_unexpected_to(CallRecord& call) const {
    if (unexpected_.empty()) return;
    call.unexpected_source = peer_;
    call.unexpected_tag = unexpected_.front().signature.tag();
  }

  [[gnu::cold, gnu::noinline]] void connect() {
    const int link_id = state_.link_id(peer_, state_.rank());
    link_ = state_.checked(state_.links.connect(link_id, peer_, &context_));
    unflushed_ = link_ != nullptr;
  }

  void enqueue(HostCall& task) {
    if (link_ == nullptr) connect();
    if (!busy()) timer_.moved = true;
    if (!take_unexpected(task)) posted_.push(task);
  }

  /// Gives a new receive or probe the oldest unexpected message with its tag, if there is one.
  bool take_unexpected(HostCall& task) { return !unexpected_.empty() && search_unexpected(task); }

  /// Returns false if the receive is not waiting for a message.
  bool withdraw(const HostCall& task) {
    if (posted_.take_if([&](const HostCall& one) { return &one == &task; }) == nullptr)
      return false;
    state_.stalls.note_progress(timer_);
    return true;
  }

  /// Returns whether anything moved.
  bool advance() {
    if (link_ == nullptr || halted_) return false;
    bool moved = (unflushed_ || is_resuming_ || unaccepted_ != nullptr) && catch_up();
    while (!halted_ && !is_resuming_ && (busy() || !state_.from_any.empty())) {
      const Message message = link_->poll();
      if (!message && link_health_.failed()) report_broken_link();
      if (!message) break;
      const bool is_long = message.envelope->payload_bytes > max_short_slice;
      if (!take(message)) break;
      moved = true;
      if (is_long) break;
    }
    if (moved) state_.stalls.note_progress(timer_);
    return moved;
  }

  void list_blockers(std::vector<Blocker>& out) const {
    if (link_ == nullptr || halted_) return;
    if (unflushed_) out.push_back({link_, peer_, Need::flush});
    // The control thread rings when the peer has confirmed.
    if (is_resuming_ || awaits_hold()) return;
    if (unaccepted_ != nullptr) out.push_back({return_link_, peer_, Need::room});
    out.push_back({link_, peer_, Need::message});
  }

  /// Counts the link as closed once a peer that leaves has no more in it. Not all links notice.
  void check_departure() {
    if (is_broken() || !matched_.empty() || arriving_ != nullptr ||
        !state_.signals().has_left_after(peer_, messages_))
      return;
    link_health_.record(rank_error(Errc::peer_lost, peer_, "rank {} has left", peer_));
  }

  [[gnu::cold]] void fail() {
    for (CallQueue* queue : {&copied_, &matched_, &posted_}) state_.fail_all(*queue);
    halted_ = true;
    state_.stalls.note_progress(timer_);
  }

 private:
  /// A message that was read on the way to another, as far as it has arrived.
  struct Unexpected {
    Signature signature;
    Bytes data{};
    /// This is 0 unless the rest of the message was offered.
    std::uint64_t offer = 0;
    Unexpected* next = nullptr;
  };

  /// Returns false if the frame has to stay in the link and nothing else has happened.
  bool take(const Message& message) {
    const Envelope& frame = *message.envelope;
    const FrameKind kind = kind_of(frame);
    if (kind == FrameKind::offer_rest || arriving_ != nullptr) return continue_unexpected(message);
    if (kind == FrameKind::offer || matched_.empty()) {
      const Signature sent = signature_of(frame);
      HostCall* const task = take_receive(sent.tag());
      if (task == nullptr) return keep(message);
      if (!match(*task, sent)) return true;
      ++messages_;
      if (kind == FrameKind::offer) {
        accept(*task, offer_of(frame));
        link_->release();
        return true;
      }
    }
    return receive_slice(message);
  }

  /// Removes the oldest receive or probe that takes the peer's messages with this tag.
  HostCall* take_receive(int tag) {
    const auto has_tag = [tag](const HostCall& task) { return task.call.signature.tag() == tag; };
    if (state_.from_any.empty()) return posted_.take_if(has_tag);
    const HostCall* const named = find_in(posted_, has_tag);
    HostCall* const any = state_.from_any.take_if([&](const HostCall& task) {
      return has_tag(task) && (named == nullptr || task.number < named->number);
    });
    if (any == nullptr) return posted_.take_if(has_tag);
    state_.stalls.note_progress(state_.from_any_timer);
    return any;
  }

  /// Returns whether the message is to be received, which it is not by a probe or after a mismatch.
  bool match(HostCall& task, const Signature& sent) {
    task.source = peer_;
    if (task.call.signature.is_probe()) {
      task.bytes_done = sent.bytes();
      state_.tracker.finish(task);
      return false;
    }
    task.bytes_done = task.number = 0;
    matched_.push(task);
    if (std::memcmp(&task.call.signature, &sent, sizeof sent) == 0) return true;
    report_mismatch(task, sent);
    return false;
  }

  /// The queue then waits until the diagnosis fails the communicator.
  [[gnu::cold, gnu::noinline]] void report_mismatch(const HostCall& task, const Signature& sent) {
    halted_ = true;
    state_.membership.diagnosis.report_mismatch(record_of(task.call), peer_, sent);
  }

  bool receive_slice(const Message& message) {
    HostCall& task = matched_.front();
    const std::uint64_t bytes = message.envelope->payload_bytes;
    if (bytes > task.call.written.bytes - task.bytes_done) {
      report_mismatch(task, signature_of(*message.envelope));
      return false;
    }
    copy_to(task, message.payload, bytes);
    link_->release();
    if (task.bytes_done == task.call.written.bytes) finish(matched_.pop());
    return true;
  }

  void copy_to(HostCall& task, const std::byte* from, std::size_t bytes) {
    auto* const to = reinterpret_cast<std::byte*>(task.call.output + task.bytes_done);
    task.bytes_done += bytes;
    if (bytes > max_short_slice) return copy_long(task, to, from, bytes);
    if (bytes != 0) std::memcpy(to, from, bytes);
  }

  [[gnu::noinline]] void copy_long(const HostCall& task, std::byte* to, const std::byte* from,
                                   std::size_t bytes) {
    state_.workers.engage_for(task);
    WorkerPool* const workers = &state_.workers.pool();
    if (state_.links.in_memory() && outgrows_cache(task.call.written.bytes, 2))
      return state_.output_copier.copy(to, from, bytes, workers);
    copy_with(workers, &copy_uncached, to, from, bytes);
  }

  void finish(HostCall& task) {
    state_.membership.transfers.count(Activity::host, peer_, false, 1);
    state_.tracker.finish(task);
  }

  [[nodiscard]] bool awaits_hold() const {
    return is_holding_ && !state_.signals().is_confirmed_by(peer_);
  }

  /// Moves a frame that no receive takes out of the link. Returns false if that has to wait.
  [[gnu::noinline]] bool keep(const Message& message) {
    if (!is_holding_ && unexpected_bytes_ >= max_unexpected_bytes) set_holding(true);
    if (awaits_hold()) return false;
    const Envelope& frame = *message.envelope;
    if (arriving_ == nullptr) {
      arriving_ = new Unexpected{signature_of(frame)};
      unexpected_.push(*arriving_);
      ++messages_;
      unexpected_bytes_ += sizeof(Unexpected);
      publish_unexpected();
    }
    Bytes& data = arriving_->data;
    data.insert(data.end(), message.payload, message.payload + frame.payload_bytes);
    unexpected_bytes_ += frame.payload_bytes;
    arriving_->offer = offer_of(frame);
    if (arriving_->offer != 0 || data.size() >= arriving_->signature.bytes()) arriving_ = nullptr;
    link_->release();
    // A wait for any source names what has come instead.
    if (!state_.from_any.empty()) state_.stalls.note_progress(state_.from_any_timer);
    return true;
  }

  /// Takes the next frame of a message that began as an unexpected one, or was interrupted.
  [[gnu::noinline]] bool continue_unexpected(const Message& message) {
    if (arriving_ != nullptr) return keep(message);
    if (!matched_.empty()) accept(matched_.front(), offer_of(*message.envelope));
    link_->release();
    return true;
  }

  [[gnu::noinline]] bool search_unexpected(HostCall& task) {
    const int tag = task.call.signature.tag();
    const auto has_tag = [tag](const Unexpected& one) { return one.signature.tag() == tag; };
    const Unexpected* const found = find_in(unexpected_, has_tag);
    if (found == nullptr) return false;
    if (!match(task, found->signature)) return true;
    const std::unique_ptr<Unexpected> message{unexpected_.take_if(has_tag)};
    copy_to(task, message->data.data(), min(message->data.size(), task.call.written.bytes));
    unexpected_bytes_ -= sizeof(Unexpected) + message->data.size();
    publish_unexpected();
    if (is_holding_ && unexpected_bytes_ <= max_unexpected_bytes / 2) set_holding(false);
    state_.stalls.note_progress(timer_);
    if (message->offer != 0) {
      accept(task, message->offer);
    } else if (message.get() == arriving_) {
      arriving_ = nullptr;
    } else {
      matched_.take_if([&](const HostCall& one) { return &one == &task; });
      is_resuming_ ? copied_.push(task) : finish(task);
    }
    return true;
  }

  void publish_unexpected() {
    state_.membership.transfers.set_unexpected(
        peer_, unexpected_.empty() ? -1 : unexpected_.front().signature.tag());
  }

  /// No receive ends until the peer has confirmed that it may send again. Otherwise a send that
  /// follows such a receive could still be offered, and wait where it usually does not.
  [[gnu::cold]] void set_holding(bool holds) {
    is_holding_ = holds;
    is_resuming_ = !holds;
    state_.signals().toggle_hold(peer_);
  }

  /// `task` is the last of the matched receives.
  [[gnu::cold, gnu::noinline]] void accept(HostCall& task, std::uint64_t offer) {
    if (return_link_ == nullptr) return_link_ = state_.return_link(peer_, link_);
    halted_ = halted_ || return_link_ == nullptr;
    task.number = offer;
    if (unaccepted_ == nullptr) unaccepted_ = &task;
  }

  /// Does what is left of connecting, resuming and accepting. Returns whether anything moved.
  [[gnu::noinline]] bool catch_up() {
    bool moved = unflushed_ && link_->flush();
    if (moved) unflushed_ = false;
    if (is_resuming_) {
      if (!state_.signals().is_confirmed_by(peer_)) return moved;
      is_resuming_ = false;
      while (!copied_.empty()) finish(copied_.pop());
      moved = true;
    }
    for (; unaccepted_ != nullptr && return_link_->reserve(0) != nullptr; moved = true) {
      const HostCall& task = *std::exchange(unaccepted_, unaccepted_->next);
      unflushed_ = !return_link_->post(make_frame({}, FrameKind::accept, task.number, 0), nullptr);
    }
    return moved;
  }

  /// A peer that has finished does no harm to the receives from any source, nor to those that the
  /// program may still cancel.
  [[gnu::cold, gnu::noinline]] void report_broken_link() {
    if (has_reported_) return;
    const Error symptom = *link_health_.recorded();
    const bool has_left = symptom.code() == Errc::peer_lost || state_.signals().is_leaving(peer_);
    const HostCall* const needed = matched_.empty() ? first_needed(posted_) : &matched_.front();
    if (needed == nullptr && has_left) return;
    has_reported_ = true;
    if (!busy()) return state_.membership.control.suspect(symptom);
    CallRecord call = record_of(needed != nullptr ? needed->call : oldest());
    add_unexpected_to(call);
    state_.membership.control.suspect(
        {symptom.code(),
         text("{}; rank {} waits in {}", symptom.what(), state_.rank(), call.to_string()),
         symptom.culprit()});
  }

  TransferState& state_;
  int peer_;
  Link* link_ = nullptr;
  Link* return_link_ = nullptr;
  /// Whether the link is still connecting or sending.
  bool unflushed_ = false;
  bool halted_ = false;

  /// The receives that have no message yet.
  CallQueue posted_;
  /// The receives that wait for slices, in the order in which those will come.
  CallQueue matched_;
  /// The first of the matched receives whose offer has not been answered.
  HostCall* unaccepted_ = nullptr;
  /// The receives that have their data, and end when the peer has resumed.
  CallQueue copied_;
  StallTimer timer_;
  /// The number of messages whose first frame has been taken from the link. It wraps around.
  std::uint32_t messages_ = 0;

  OwningQueue<Unexpected> unexpected_;
  /// The unexpected message to which the next frame belongs, if any.
  Unexpected* arriving_ = nullptr;
  std::size_t unexpected_bytes_ = 0;
  bool is_holding_ = false;
  bool is_resuming_ = false;

  /// The link reports to this queue, which knows whether anything needs the link.
  Health link_health_;
  bool has_reported_ = false;
  TransportContext context_;
};

}  // namespace ccl::inline v1::detail
