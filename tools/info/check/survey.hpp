#pragma once

#include <map>

#include "link_result.hpp"
#include "rank_facts.hpp"

namespace info {

/// All that rank 0 has learnt about the cluster, and what is usual in it.
class Survey {
 public:
  struct Host {
    std::string name;
    std::vector<int> ranks{};
  };

  /// The times that most links of one transport and rail achieve, in seconds.
  struct Usual {
    double message = 0;
    double byte = 0;
    double unloaded_byte = 0;
    /// What the fastest tenth of the directions achieve.
    double fast_byte = 0;

    [[nodiscard]] double message_limit() const { return std::max(4 * message, message + 200e-6); }
    /// The time without load is only an estimate, so it gets a wider margin.
    [[nodiscard]] double unloaded_limit() const { return std::min(2 * byte, 4 * unloaded_byte); }
    /// Busy CPUs slow all links down, which could hide a slow one. So the estimate counts too, as
    /// far as some links have really achieved it.
    [[nodiscard]] double byte_limit() const {
      return std::min(2 * byte, std::max(unloaded_limit(), 3 * fast_byte));
    }
  };

  std::vector<RankFacts> ranks;
  std::vector<Host> hosts;
  std::vector<int> host_of;

  /// Call this in the order of the ranks.
  void add_rank(RankFacts facts, int host) {
    if (host == count_of(hosts)) hosts.push_back({facts.host_name});
    item(hosts, host).ranks.push_back(count_of(ranks));
    ranks.push_back(std::move(facts));
    host_of.push_back(host);
  }

  /// Takes in the results of a pass.
  void add_links(const std::vector<LinkResult>& results) {
    for (const LinkResult& link : results) {
      const auto [known, is_new] =
          links_.try_emplace({link.ends[0].host, link.ends[1].host, link.rail}, link);
      if (!is_new) known->second.add(link);
    }
    // Each host's better links count, so that a few slow hosts do not set the standard.
    std::map<Kind, std::map<int, std::vector<Usual>>> times;
    std::map<Kind, std::vector<double>> directions;
    for (const LinkResult* link : links()) {
      if (link->failed()) continue;
      for (const LinkEnd& end : link->ends) {
        directions[kind_of(*link)].push_back(end.byte.best);
        times[kind_of(*link)][end.host].push_back(
            {link->message().best, link->byte().best, link->byte().median_unloaded()});
      }
    }
    for (const auto& [kind, by_host] : times) {
      std::vector<Usual> of_hosts;
      of_hosts.reserve(by_host.size());
      for (const auto& [host, own] : by_host) of_hosts.push_back(quantiles(own, 0.25));
      usual_[kind] = quantiles(of_hosts, 0.5);
      usual_[kind].fast_byte = quantile(directions[kind], 0.1);
    }
  }

  /// They are sorted by their hosts, and then by rail.
  [[nodiscard]] std::vector<const LinkResult*> links() const {
    std::vector<const LinkResult*> all;
    all.reserve(links_.size());
    for (const auto& [key, link] : links_) all.push_back(&link);
    return all;
  }

  [[nodiscard]] const std::string& name_of(int host) const { return item(hosts, host).name; }

  /// The link must not have failed.
  [[nodiscard]] const Usual& usual(const LinkResult& link) const {
    return usual_.at(kind_of(link));
  }

  /// These two hold if no test of the link was fast, and waiting for a CPU does not explain that.
  [[nodiscard]] bool has_low_bandwidth(const LinkResult& link) const {
    return !link.failed() && link.byte().best > usual(link).byte_limit() &&
           link.byte().median_unloaded() > usual(link).unloaded_limit();
  }
  [[nodiscard]] bool has_high_latency(const LinkResult& link) const {
    const Timings message = link.message();
    return !link.failed() &&
           std::min(message.best, message.median_unloaded()) > usual(link).message_limit();
  }

  /// Returns whether the link was slower than usual, for whatever reason.
  [[nodiscard]] bool seems_slow(const LinkResult& link) const {
    return !link.failed() && (link.byte().best > 2 * usual(link).byte || has_low_bandwidth(link) ||
                              link.message().best > usual(link).message_limit());
  }

  /// Returns for each host the others whose links to it should be tested once more.
  [[nodiscard]] std::vector<std::vector<int>> doubtful_pairs() const {
    std::vector<std::vector<int>> peers(hosts.size());
    for (const LinkResult* link : links()) {
      if (link->failed() ? link->attempts > 1 : !seems_slow(*link)) continue;
      item(peers, link->ends[0].host).push_back(link->ends[1].host);
      item(peers, link->ends[1].host).push_back(link->ends[0].host);
    }
    return peers;
  }

 private:
  using Kind = std::pair<std::string, int>;

  static Kind kind_of(const LinkResult& link) { return {link.ends[0].transport, link.rail}; }

  static Usual quantiles(const std::vector<Usual>& all, double part) {
    Usual result;
    for (const auto field : {&Usual::message, &Usual::byte, &Usual::unloaded_byte}) {
      std::vector<double> values(all.size());
      std::ranges::transform(all, values.begin(), field);
      result.*field = quantile(values, part);
    }
    return result;
  }

  std::map<std::array<int, 3>, LinkResult> links_;
  std::map<Kind, Usual> usual_;
};

}  // namespace info
