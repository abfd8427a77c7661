#pragma once

#include <atomic>
#include <ccl/ccl.hpp>
#include <ccl/detail/device/proxy/proxy.hpp>
#include <cstring>
#include <memory>
#include <numeric>
#include <random>
#include <thread>
#include <vector>

#include "speech.hpp"

namespace ccl::testing {

/// Drives a real proxy as kernels would, from the CPU, with host memory in the place of the GPU's.
class MockKernel {
 public:
  /// With `gdr`, the NIC accesses the payloads in place where it can, as it would on a GPU.
  MockKernel(detail::Core& core, bool gdr) : MockKernel{core, core, gdr} {}
  MockKernel(detail::Core& core, detail::Network& network, bool gdr)
      : core_{core},
        sizes_{4, 2, 1, 1, 1024, 16 << 10},
        plan_{core.routing.plan},
        layout_{wrapping(plan_), core.rank(), sizes_, peers(), 2} {
    const std::size_t flags = layout_.flag_bytes();
    const std::size_t payloads = layout_.staged_bytes();
    memory_ = std::move(*detail::Mapping::anonymous(2 * flags + payloads));
    std::byte* const start = memory_.data();
    const detail::ProxyMemory memory{start, {start + flags, start + flags}, start + 2 * flags};
    if (gdr) {
      std::vector<int> all(layout_.groups().size());
      std::iota(all.begin(), all.end(), 0);
      layout_.keep_on_device(all, memory.staged);
      const auto registration = core.register_memory({{memory.staged, payloads}, {}, true, true});
      if (!registration) throw Error{registration.error()};
      registration_ = *registration;
    }
    for (const int peer : peers()) {
      for (int channel = 0; channel <= sizes_.channels; ++channel) {
        const detail::Queue queue = layout_.queue(memory, channel, peer, true);
        if (queue.inbox != nullptr) ends_.push_back({queue, channel, peer});
      }
    }
    proxy_ =
        std::move(*detail::Proxy::start({core.membership, core.context, network, core.routing, {}},
                                        layout_, memory, 1 + core.rank() % 2));
    proxy_->prepare({detail::algorithm_id<detail::OneShotAllReduce>}, sizes_.all_to_all_channels);
  }

  /// Goes on until that many messages have been sent on every queue, and as many checked. Queues
  /// take turns at random, so some fill up while others drain.
  void run(std::uint32_t messages) {
    std::mt19937 random{static_cast<unsigned>(core_.rank())};
    const std::uint32_t last = layout_.first_count() + messages;
    for (bool done = false; !done; std::this_thread::yield()) {
      if (const MaybeError error = core_.failure()) throw Error{*error};
      done = true;
      for (End& end : ends_) {
        detail::Queue& queue = end.queue;
        const std::uint32_t forwarded =
            std::atomic_ref{*const_cast<std::uint32_t*>(queue.forwarded)}.load();
        if (queue.sent != last && queue.sent - forwarded < detail::queue_slots) send(end);
        if (queue.received != last && random() % 4 == 0) receive(end);
        done = done && forwarded == last && queue.received == last;
      }
    }
  }

 private:
  struct End {
    detail::Queue queue;
    int channel;
    int peer;
  };

  struct Payload {
    bool ll;
    std::vector<std::uint64_t> words;
  };

  static const detail::Plan& wrapping(detail::Plan& plan) {
    plan.first_count = 0U - 16;
    return plan;
  }

  [[nodiscard]] std::vector<int> peers() const {
    std::vector<int> others;
    for (int peer = 0; peer < core_.size(); ++peer) {
      if (peer != core_.rank()) others.push_back(peer);
    }
    return others;
  }

  [[nodiscard]] Payload payload_of(int from, int to, int channel, std::uint32_t count) const {
    std::mt19937_64 random{std::uint64_t{count} << 32 |
                           static_cast<unsigned>(from << 16 | to << 8 | channel)};
    const bool ll = random() % 2 == 0;
    const std::size_t max_words = (ll ? sizes_.ll_payload : sizes_.simple_payload) / 8;
    const std::size_t words = random() % 3 == 0 ? max_words * (random() % 2) : random() % max_words;
    Payload made{ll, std::vector<std::uint64_t>(words, random())};
    for (std::size_t i = 0; i < words; ++i) made.words[i] += i;
    return made;
  }

  [[nodiscard]] std::byte* slot(std::byte* ring, std::uint32_t count) const {
    return ring + count % detail::queue_slots * layout_.ll_slot();
  }
  [[nodiscard]] std::byte* payload(std::byte* ring, std::uint32_t count) const {
    return ring + count % detail::queue_slots * sizes_.simple_payload;
  }

  void send(End& end) const {
    const std::uint32_t count = end.queue.sent++;
    const std::uint32_t flag = detail::flag_of(count);
    const Payload out = payload_of(core_.rank(), end.peer, end.channel, count);
    const std::size_t bytes = 8 * out.words.size();
    std::byte* const lines = slot(end.queue.outbox, count);
    if (!out.ll && bytes != 0)
      std::memcpy(payload(end.queue.simple_outbox, count), out.words.data(), bytes);
    detail::write_line(lines, detail::proxy_size_line, flag, 2 * bytes + (out.ll ? 1 : 0));
    for (std::size_t line = 0; line < 4; ++line)
      detail::write_line(lines, line, flag, count + line);
    for (std::size_t i = 0; out.ll && i < out.words.size(); ++i)
      detail::write_line(lines + detail::header_bytes, i, flag, out.words[i]);
  }

  void receive(End& end) const {
    const std::uint32_t count = end.queue.received;
    const std::uint32_t flag = detail::flag_of(count);
    std::byte* const lines = slot(end.queue.inbox, count);
    for (std::size_t line = 0; line < 4; ++line) {
      std::uint64_t word = 0;
      if (!detail::read_line(lines, line, flag, word)) return;
      expect(word == count + line, "header through the proxy");
    }
    const Payload in = payload_of(end.peer, core_.rank(), end.channel, count);
    std::vector<std::uint64_t> got(in.words.size());
    if (!in.ll && !got.empty())
      std::memcpy(got.data(), payload(end.queue.simple_inbox, count), 8 * got.size());
    for (std::size_t i = 0; in.ll && i < got.size(); ++i)
      expect(detail::read_line(lines + detail::header_bytes, i, flag, got[i]), "flag");
    expect(got == in.words, "payload through the proxy");
    std::atomic_ref{end.queue.remote->acknowledged}.store(++end.queue.received);
  }

  detail::Core& core_;
  detail::QueueSizes sizes_;
  detail::Plan plan_;
  detail::ProxyLayout layout_;
  detail::Mapping memory_;
  std::shared_ptr<void> registration_;
  std::vector<End> ends_;
  std::unique_ptr<detail::Proxy> proxy_;
};

}  // namespace ccl::testing
