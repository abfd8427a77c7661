#pragma once

#include <ccl/ccl.hpp>
#include <ccl/detail/transport/shm/thread_link.hpp>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <thread>
#include <utility>
#include <vector>

#include "findings.hpp"
#include "forwarding_link.hpp"
#include "internals.hpp"

namespace ccl::testing {

using Edges = std::set<std::pair<int, int>>;

/// Who sent data to whom, by channel.
struct Traffic {
  std::mutex mutex;
  std::map<std::uint32_t, Edges> edges;
  int messages = 0;
  std::size_t largest_payload = 0;
};

/// InProcess, with its counters started anywhere and its messages recorded.
class Watched : public ccl::InProcess {
 public:
  static inline std::uint32_t first_count = 0;
  static inline Traffic traffic;

  static ccl::Result<std::unique_ptr<ccl::Link>> connect(ccl::TransportContext& context,
                                                         const ccl::LinkSpec& spec,
                                                         ccl::ByteView /*address*/) {
    auto link = ccl::detail::ThreadLink::connect(context, spec, first_count);
    if (!link) return link.error();
    return std::unique_ptr<ccl::Link>{
        std::make_unique<Tap>(std::move(*link), context.rank(), spec)};
  }

 private:
  class Tap final : public ForwardingLink {
   public:
    Tap(std::unique_ptr<ccl::Link> link, int rank, const ccl::LinkSpec& spec)
        : ForwardingLink{std::move(link)}, rank_{rank}, spec_{spec} {}

    bool post(const ccl::Envelope& envelope, const std::byte* payload) override {
      const std::lock_guard lock{traffic.mutex};
      ++traffic.messages;
      traffic.largest_payload =
          detail::max<std::size_t>(traffic.largest_payload, envelope.payload_bytes);
      if (envelope.payload_bytes != 0) traffic.edges[spec_.channel].emplace(rank_, spec_.peer);
      return ForwardingLink::post(envelope, payload);
    }

   private:
    int rank_;
    ccl::LinkSpec spec_;
  };
};

using WatchedComm = ccl::Communicator<Watched>;

/// Returns who sent data to whom, for each channel that carried any. An empty plan leaves the
/// routes to ccl.
inline std::vector<Edges> run_watched(int size, const detail::Plan& plan, Config config,
                                      const std::function<void(WatchedComm&, Findings&)>& body) {
  Watched::first_count = plan.first_count;
  Watched::traffic.edges.clear();
  Watched::traffic.messages = 0;
  Watched::traffic.largest_payload = 0;
  config.timeout = std::chrono::seconds{120};
  Findings findings;
  std::vector<std::thread> threads;
  for (const auto& bootstrap : ccl::InProcessBootstrap::create(size)) {
    threads.emplace_back([&, bootstrap] {
      try {
        WatchedComm comm = join_with_plan<Watched>(bootstrap, config, plan);
        body(comm, findings);
        findings(!comm.status());
      } catch (const ccl::Error& error) {
        findings(false, error.what());
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  findings.report();
  std::vector<Edges> used;
  used.reserve(Watched::traffic.edges.size());
  for (const auto& channel : Watched::traffic.edges) used.push_back(channel.second);
  return used;
}

inline std::vector<Edges> run_with_plan(const detail::Plan& plan, Algorithm algorithm,
                                        const std::function<void(WatchedComm&, Findings&)>& body) {
  return run_watched(plan.size(), plan, {.algo = algorithm}, body);
}

inline detail::Plan shuffled_plan() { return {{{3, 0, 4, 1, 2}, {2, 4, 3, 1, 0}}}; }

}  // namespace ccl::testing
