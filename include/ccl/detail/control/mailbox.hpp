#pragma once

#include "../../bytes.hpp"
#include "../os/event_loop.hpp"

namespace ccl::inline v1::detail {

/// The part of a rank that the other ranks of its process may touch. They share its ownership, so
/// they can safely send to a rank that has left.
class Mailbox {
 public:
  explicit Mailbox(const EventLoop& of_thread) : loop_{of_thread.share()} {}

  /// The loop runs on the rank's control thread.
  [[nodiscard]] EventLoop& loop() const { return *loop_; }

  /// The doorbell wakes whichever thread is waiting in one of the rank's calls.
  [[nodiscard]] LazyDoorbell& doorbell() { return doorbell_; }

  /// Call this before the loop begins.
  void set_receiver(Function<void(ByteView)> receiver) { receiver_.swap(receiver); }

  /// Release and acquire: whoever finds it closed sees every message that the rank sent.
  void close() { closed_.store(true, std::memory_order_release); }
  [[nodiscard]] bool closed() const { return closed_.load(std::memory_order_acquire); }

  [[gnu::cold]] void deliver(const Bytes& message) {
    loop_->post([this, copy = message] { receiver_(copy); });
  }

  /// Gives this rank and `peer` the same object for a `topic`. The first to ask creates it.
  [[gnu::cold]] Result<std::shared_ptr<void>> get_or_create(
      int peer, std::uint64_t topic, const Function<Result<std::shared_ptr<void>>()>& make) {
    const std::lock_guard lock{mutex_};
    for (auto entry = unclaimed_.begin(); entry != unclaimed_.end(); ++entry) {
      if (entry->peer != peer || entry->topic != topic) continue;
      std::shared_ptr<void> object = std::move(entry->object);
      unclaimed_.erase(entry);
      return object;
    }
    auto made = make();
    if (made) unclaimed_.push_back({peer, topic, *made});
    return made;
  }

 private:
  struct SharedObject {
    int peer;
    std::uint64_t topic;
    std::shared_ptr<void> object;
  };

  std::unique_ptr<EventLoop> loop_;
  LazyDoorbell doorbell_;
  Function<void(ByteView)> receiver_;
  std::atomic<bool> closed_{false};
  std::mutex mutex_;
  std::list<SharedObject> unclaimed_;
};

/// Publishes a mailbox as a number that the bootstrap can carry to the ranks of the same process.
class MailboxHandle {
 public:
  explicit MailboxHandle(const std::shared_ptr<Mailbox>& mailbox) : slot_{new Slot{mailbox}} {
    slot_->accesses.store(1, std::memory_order_release);
  }

  /// After a join that failed, a slower rank may still resolve the number, so the slot is leaked.
  /// The list only keeps it reachable for leak checkers.
  ~MailboxHandle() {
    if (!slot_) return;
    static std::atomic<Slot*> leaked{nullptr};
    Slot* slot = slot_.release();
    slot->next = leaked.exchange(slot, std::memory_order_relaxed);  // Nothing reads the list.
  }

  [[nodiscard]] std::uint64_t number() const {
    return reinterpret_cast<std::uintptr_t>(slot_.get());
  }

  /// Returns null if the rank has given up joining.
  static std::shared_ptr<Mailbox> resolve(std::uint64_t number) {
    Slot& slot = *reinterpret_cast<Slot*>(static_cast<std::uintptr_t>(number));
    (void)slot.accesses.load(std::memory_order_acquire);
    std::shared_ptr<Mailbox> mailbox = slot.mailbox.lock();
    slot.accesses.fetch_add(1, std::memory_order_release);
    return mailbox;
  }

  /// Call this once every rank has resolved the number.
  void free_slot() {
    (void)slot_->accesses.load(std::memory_order_acquire);
    slot_.reset();
  }

 private:
  struct Slot {
    std::weak_ptr<Mailbox> mailbox;
    Slot* next = nullptr;
    /// Orders creating, resolving and freeing the slot. The messages that really order them may
    /// pass through other processes, which neither the language nor ThreadSanitizer takes into
    /// account.
    std::atomic<int> accesses{0};
  };

  std::unique_ptr<Slot> slot_;
};

}  // namespace ccl::inline v1::detail
