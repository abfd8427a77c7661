#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "../../bytes.hpp"
#include "../os/doorbell.hpp"
#include "../os/event_loop.hpp"
#include "../util/function.hpp"

namespace ccl::inline v1::detail {

/// The part of a rank that the other ranks of its process may touch. They share its ownership, so
/// they can still write to a rank that has gone.
class Mailbox {
 public:
  using Reader = Function<void(ByteView)>;
  using Maker = Function<Result<std::shared_ptr<void>>()>;

  static Result<std::shared_ptr<Mailbox>> create() {
    auto loop = EventLoop::create();
    if (!loop) return loop.error();
    auto doorbell = Doorbell::create();
    if (!doorbell) return doorbell.error();
    return std::make_shared<Mailbox>(std::move(*loop), std::move(*doorbell));
  }

  Mailbox(std::unique_ptr<EventLoop> loop, std::shared_ptr<Doorbell> doorbell)
      : loop_{std::move(loop)}, doorbell_{std::move(doorbell)} {}

  /// Runs on the rank's control thread.
  [[nodiscard]] EventLoop& loop() const { return *loop_; }

  /// Wakes whichever thread is waiting in one of the rank's calls.
  [[nodiscard]] const std::shared_ptr<Doorbell>& doorbell() const { return doorbell_; }

  /// Only while the loop is not running.
  void set_reader(Reader reader) { reader_ = std::move(reader); }

  /// Release and acquire: whoever finds it closed sees every message that the rank sent.
  void close() { closed_.store(true, std::memory_order_release); }
  [[nodiscard]] bool closed() const { return closed_.load(std::memory_order_acquire); }

  void deliver(Bytes message) {
    loop_->post([this, message = std::move(message)] { reader_(message); });
  }

  /// Two ranks that ask for the same `guest` and `topic` get the same object: the first makes it.
  Result<std::shared_ptr<void>> meet(int guest, std::uint64_t topic, const Maker& make) {
    const std::lock_guard lock{mutex_};
    const auto found = std::find_if(waiting_.begin(), waiting_.end(), [&](const Waiting& entry) {
      return entry.guest == guest && entry.topic == topic;
    });
    if (found != waiting_.end()) {
      std::shared_ptr<void> object = std::move(found->object);
      waiting_.erase(found);
      return object;
    }
    auto made = make();
    if (made) waiting_.push_back({guest, topic, *made});
    return made;
  }

 private:
  struct Waiting {
    int guest;
    std::uint64_t topic;
    std::shared_ptr<void> object;
  };

  std::unique_ptr<EventLoop> loop_;
  std::shared_ptr<Doorbell> doorbell_;
  Reader reader_;
  std::atomic<bool> closed_{false};
  std::mutex mutex_;
  std::vector<Waiting> waiting_;
};

/// Lets the ranks of one process find a mailbox from a number that the bootstrap carried.
class Beacon {
 public:
  explicit Beacon(const std::shared_ptr<Mailbox>& mailbox) : post_{new Post{mailbox}} {
    post_->visits.store(1, std::memory_order_release);
  }
  Beacon(const Beacon&) = delete;
  Beacon& operator=(const Beacon&) = delete;

  /// After a join that failed, a slower rank may still follow the number, so the post must stay.
  /// The list only keeps it reachable for leak checkers.
  ~Beacon() {
    if (!post_) return;
    static std::atomic<Post*> abandoned{nullptr};
    Post* post = post_.release();
    post->next = abandoned.exchange(post, std::memory_order_relaxed);  // Nothing reads the list.
  }

  [[nodiscard]] std::uint64_t number() const {
    return reinterpret_cast<std::uintptr_t>(post_.get());
  }

  /// Null if the rank has given up.
  static std::shared_ptr<Mailbox> follow(std::uint64_t number) {
    Post& post = *reinterpret_cast<Post*>(static_cast<std::uintptr_t>(number));
    (void)post.visits.load(std::memory_order_acquire);
    std::shared_ptr<Mailbox> mailbox = post.mailbox.lock();
    post.visits.fetch_add(1, std::memory_order_release);
    return mailbox;
  }

  /// Once every rank has followed it.
  void take_down() {
    (void)post_->visits.load(std::memory_order_acquire);
    post_.reset();
  }

 private:
  struct Post {
    std::weak_ptr<Mailbox> mailbox;
    Post* next = nullptr;
    /// Orders making, following and taking down. The messages that do so in fact may pass through
    /// other processes, where neither the language nor ThreadSanitizer follows them.
    std::atomic<int> visits{0};
  };

  std::unique_ptr<Post> post_;
};

}  // namespace ccl::inline v1::detail
