#pragma once

#include "../support/internals.hpp"
#include "mock_kernel.hpp"

namespace ccl::testing {

/// Gives out the links of another network, and counts how often they are polled. After any traffic,
/// the poll that follows `arm` changes a link's descriptor, as when TCP moves on to another
/// subflow.
class CountingNetwork final : public detail::Network {
 public:
  explicit CountingNetwork(detail::Network& real) : real_{real} {}

  Reach reach(int peer) override { return real_.reach(peer); }
  Result<std::shared_ptr<void>> register_memory(const Memory& memory) override {
    return real_.register_memory(memory);
  }
  Result<std::unique_ptr<Link>> connect(const LinkSpec& spec) override {
    Result<std::unique_ptr<Link>> link = real_.connect(spec);
    if (!link) return link;
    return std::unique_ptr<Link>{std::make_unique<CountedLink>(std::move(*link), polls)};
  }

  std::atomic<int> polls{0};

 private:
  class CountedLink final : public Link {
   public:
    CountedLink(std::unique_ptr<Link> real, std::atomic<int>& polls)
        : real_{std::move(real)}, polls_{polls} {}

    std::byte* reserve(std::size_t bytes) override { return real_->reserve(bytes); }
    bool post(const Envelope& envelope, const std::byte* payload) override {
      is_on_old_flow_ = true;
      return real_->post(envelope, payload);
    }
    Message poll() override {
      ++polls_;
      is_on_old_flow_ = is_on_old_flow_ && !is_armed_;
      return real_->poll();
    }
    void release() override {
      is_on_old_flow_ = true;
      real_->release();
    }
    bool flush() override { return real_->flush(); }
    Wakeup arm(Need need) override {
      is_armed_ = true;
      const Wakeup wakeup = real_->arm(need);
      return is_on_old_flow_ ? Wakeup{old_flow_.as_pollfd().fd, POLLIN} : wakeup;
    }
    void disarm() override {
      is_armed_ = false;
      real_->disarm();
    }

   private:
    std::unique_ptr<Link> real_;
    std::atomic<int>& polls_;
    detail::Doorbell old_flow_;  ///< Nothing arrives on it.
    bool is_on_old_flow_ = false;
    bool is_armed_ = false;
  };

  detail::Network& real_;
};

/// Waits until the proxy has stopped polling its links, and then uses it again. No launch wakes it,
/// as with a graph.
inline void check_idle_proxy(auto& comm) {
  CountingNetwork network{core_of(comm)};
  MockKernel kernel{core_of(comm), network, false};
  kernel.run(5);
  for (int tries = 0; network.polls.exchange(0) != 0; ++tries) {
    expect(tries < 100, "an idle proxy that stops polling its links");
    std::this_thread::sleep_for(std::chrono::milliseconds{100});
  }
  comm.barrier();
  // Rank 0's proxy is asleep again when the answers come.
  if (comm.rank() != 0) std::this_thread::sleep_for(std::chrono::milliseconds{50});
  kernel.run(10);
}

}  // namespace ccl::testing
