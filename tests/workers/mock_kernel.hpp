#pragma once

#include <atomic>
#include <ccl/ccl.hpp>
#include <ccl/detail/device/proxy/proxy.hpp>
#include <cstring>
#include <memory>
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
      : core_{core}, proxy_{{core.membership, core.context, network, core.routing, {}}} {
    std::vector<detail::ProxyGroup> groups;
    for (const int peer : peers()) {
      groups.push_back({peer, 0, 0, slots, first_count, {0, 2, 4}});
      groups.push_back({peer, 1, 1, slots, first_count, {1}});
    }
    std::size_t flags = 0;
    std::size_t payloads = 0;
    for (const detail::ProxyGroup& group : groups) {
      flags += group.flag_bytes();
      payloads += group.payload_bytes();
    }
    memory_ = std::move(*detail::Mapping::anonymous(payloads + 2 * flags));
    if (gdr) {
      const auto registration = core.register_memory({{memory_.data(), payloads}, {}, true, true});
      if (!registration) throw Error{registration.error()};
      registration_ = *registration;
    }
    if (const MaybeError error = proxy_.start(1 + core.rank() % 2)) throw Error{*error};
    std::byte* next = memory_.data();
    const auto take = [&next](std::size_t bytes) { return std::exchange(next, next + bytes); };
    for (detail::ProxyGroup& group : groups) group.payloads = take(group.payload_bytes());
    for (detail::ProxyGroup& group : groups) {
      group.outgoing = take(group.flag_bytes());
      group.incoming.proxy = group.incoming.kernel = take(group.flag_bytes());
      for (std::size_t index = 0; index < group.channels.size(); ++index)
        ends_.push_back({group.queue(index, true), group.channels[index], group.peer});
      proxy_.add(group);
    }
  }

  /// Goes on until that many messages have been sent on every queue, and as many checked. Queues
  /// take turns at random, so some fill up while others drain.
  void run(std::uint32_t messages) {
    std::mt19937 random{static_cast<unsigned>(core_.rank())};
    const std::uint32_t last = first_count + messages;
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

  static constexpr detail::SlotSizes slots{1024, 16 << 10};
  /// The counts soon wrap.
  static constexpr std::uint32_t first_count = 0U - 12;

  [[nodiscard]] std::vector<int> peers() const {
    std::vector<int> others;
    for (int peer = 0; peer < core_.size(); ++peer) {
      if (peer != core_.rank()) others.push_back(peer);
    }
    return others;
  }

  static Payload payload_of(int from, int to, int channel, std::uint32_t count) {
    std::mt19937_64 random{std::uint64_t{count} << 32 |
                           static_cast<unsigned>(from << 16 | to << 8 | channel)};
    const bool ll = random() % 2 == 0;
    const std::size_t max_words = (ll ? slots.ll : slots.simple) / 8;
    const std::size_t words = random() % 3 == 0 ? max_words * (random() % 2) : random() % max_words;
    Payload made{ll, std::vector<std::uint64_t>(words, random())};
    for (std::size_t i = 0; i < words; ++i) made.words[i] += i;
    return made;
  }

  static std::byte* slot(std::byte* ring, std::uint32_t count) {
    return ring + count % detail::queue_slots * slots.ll_slot();
  }
  static std::byte* payload(std::byte* ring, std::uint32_t count) {
    return ring + count % detail::queue_slots * slots.simple;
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
  detail::Mapping memory_;
  std::shared_ptr<void> registration_;
  std::vector<End> ends_;
  detail::Proxy proxy_;
};

}  // namespace ccl::testing
