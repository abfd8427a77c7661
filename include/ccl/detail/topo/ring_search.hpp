#pragma once

#include <array>
#include <cstdint>
#include <utility>
#include <vector>

#include "paths.hpp"

namespace ccl::inline v1::detail {

/// A ring's way through one node.
struct NodeRing {
  std::vector<int> sites{};
  /// The ports by which it comes and goes, or -1.
  int entry = -1;
  int exit = -1;
};

struct RingSet {
  std::vector<NodeRing> rings{};
  /// Of all together, when each carries an equal share.
  Bandwidth bandwidth = 0;
};

/// Looks for the rings with the most bandwidth, over the best kind of path that gives it. It asks
/// again and again for rings that beat the best so far, and each answer may take only so many
/// steps, so the result does not depend on the machine that searches.
class RingSearch {
 public:
  static constexpr int max_rings = 16;

  /// With ports in the table, the rings pass through them. Otherwise they close within the node.
  [[gnu::cold]] static RingSet run(const Machine& machine, const PathTable& paths) {
    RingSearch search{machine, paths};
    search.improve(PathType::nvl, 0);
    // A ring that leaves NVLink is slower at every hop, and needs peer access that may be missing.
    search.improve(PathType::sys, 2 * search.best_.bandwidth);
    return std::move(search.best_);
  }

 private:
  /// A step is one path that is tried.
  static constexpr int steps_per_attempt = 10'000;

  RingSearch(const Machine& machine, const PathTable& paths)
      : machine_{machine},
        paths_{paths},
        sites_{paths.sites()},
        ends_{sites_ + paths.ports()},
        load_(machine.wires.size()),
        room_(machine.wires.size()) {}

  /// Allows one kind of path after the other, between GPUs up to `worst_between_gpus`. A worse kind
  /// must gain 12%.
  void improve(PathType worst_between_gpus, Bandwidth to_beat) {
    std::array<bool, static_cast<std::size_t>(PathType::net)> occurs{};
    for (int site = 0; site < sites_; ++site) {
      for (int other = 0; other < ends_; ++other) {
        const PathType type = paths_(site, other).type;
        if ((other != site || ends_ == 1) && (other >= sites_ || type <= worst_between_gpus)) {
          item(occurs, static_cast<int>(type)) = true;
        }
      }
    }
    for (int type = 0; type < count_of(occurs); ++type) {
      worst_ = static_cast<PathType>(type);
      worst_between_gpus_ = min(worst_, worst_between_gpus);
      if (item(occurs, type)) improve_from(max(to_beat, best_.bandwidth + best_.bandwidth / 8) + 1);
    }
  }

  /// More rings must gain 3%. Where a ring has a reverse, there are at least two.
  void improve_from(Bandwidth goal) {
    const bool has_reverse = sites_ > (ends_ > sites_ ? 1 : 2);
    for (int count = has_reverse ? 2 : 1; count <= max_rings; ++count) {
      while (goal <= unlimited_bandwidth && attempt(count, goal)) {
        best_ = {rings_, bandwidth_of_rings()};
        goal = best_.bandwidth + best_.bandwidth / 32 + 1;
      }
      // No more rings can be found where not even the thinnest are.
      if (best_.rings.empty()) return;
    }
  }

  bool attempt(int count, Bandwidth goal) {
    for (int wire = 0; wire < count_of(load_); ++wire) {
      item(load_, wire) = 0;
      item(room_, wire) = static_cast<int>(min<Bandwidth>(
          item(machine_.wires, wire).bandwidth * static_cast<Bandwidth>(count) / goal, 1 << 20));
    }
    rings_.clear();
    rings_.resize(static_cast<std::size_t>(count));
    // The first descent through a large node must not use up the steps.
    steps_ = steps_per_attempt + count * sites_ * ends_;
    return may_succeed() && start_ring(0);
  }

  /// Every ring must leave every site, and the node.
  [[nodiscard]] bool may_succeed() const {
    const int count = count_of(rings_);
    int through_ports = 0;
    for (int from = 0; from < ends_ && ends_ > 1; ++from) {
      std::vector<int> first_wires;
      int room = 0;
      for (int to = 0; to < (from < sites_ ? ends_ : sites_); ++to) {
        const bool between_gpus = from < sites_ && to < sites_;
        if (to == from || !fits(paths_(from, to)) ||
            (between_gpus && paths_(from, to).type > worst_between_gpus_))
          continue;
        const int wire = paths_(from, to).wires.front();
        if (index_of(first_wires, wire) >= 0) continue;
        first_wires.push_back(wire);
        room += item(room_, wire);
      }
      if (from < sites_ && room < count) return false;
      if (from >= sites_) through_ports += room;
    }
    return ends_ == sites_ || through_ports >= count;
  }

  [[nodiscard]] Bandwidth bandwidth_of_rings() const {
    Bandwidth least = unlimited_bandwidth;
    for (int wire = 0; wire < count_of(load_); ++wire) {
      const auto load = static_cast<Bandwidth>(item(load_, wire));
      if (load != 0)
        least = min(least, item(machine_.wires, wire).bandwidth * rings_.size() / load);
    }
    return least;
  }

  bool start_ring(int index) {
    if (index == count_of(rings_)) return true;
    if (index % 2 == 1 && reverse_previous(index)) return true;
    NodeRing& ring = item(rings_, index);
    ring.sites.clear();
    if (ends_ == sites_) {
      ring.sites.push_back(0);
      return extend(index, 0);
    }
    // Both ends are fixed first, since few sites are near a port that is still free.
    for (const Option& in : gateways(-1, -1)) {
      take(paths_(in.port, in.site), 1);
      for (const Option& out : gateways(in.site, in.port)) {
        take(paths_(out.site, out.port), 1);
        ring = {{in.site}, in.port - sites_, out.port - sites_};
        if (extend(index, out.site)) return true;
        take(paths_(out.site, out.port), -1);
        if (steps_ < 0) return false;
      }
      take(paths_(in.port, in.site), -1);
    }
    return false;
  }

  /// Links carry as much one way as the other, so the reverse of a ring nearly always fits.
  bool reverse_previous(int index) {
    const NodeRing& before = item(rings_, index - 1);
    std::vector<int> stops{before.sites.rbegin(), before.sites.rend()};
    if (before.entry < 0) {
      stops.insert(stops.begin(), 0);
      item(rings_, index) = {{stops.begin(), stops.end() - 1}};
    } else {
      item(rings_, index) = {stops, before.exit, before.entry};
      stops.insert(stops.begin(), sites_ + before.exit);
      stops.push_back(sites_ + before.entry);
    }
    int taken = 1;
    const auto hop = [&]() -> const Path& {
      return paths_(item(stops, taken - 1), item(stops, taken));
    };
    for (; taken < count_of(stops) && fits(hop()); ++taken) take(hop(), 1);
    if (taken == count_of(stops) && start_ring(index + 1)) return true;
    while (--taken > 0) take(hop(), -1);
    return false;
  }

  /// Visits the other sites, and then goes to `last`.
  bool extend(int index, int last) {
    std::vector<int>& order = item(rings_, index).sites;
    const int here = order.back();
    std::vector<Option> options;
    const bool closes = order.front() == last;
    const bool is_final = count_of(order) >= sites_ - (closes ? 0 : 1);
    for (int ahead = 1; ahead <= sites_; ++ahead) {
      const int site = (here + ahead) % sites_;
      const bool is_due = is_final ? site == last : site != last && index_of(order, site) < 0;
      if (is_due && paths_(here, site).type <= worst_between_gpus_)
        consider(options, {site, -1}, paths_(here, site), 0);
    }
    for (const Option& next : options) {
      take(paths_(here, next.site), 1);
      const bool is_new = !is_final || !closes;
      if (is_new) order.push_back(next.site);
      if (is_final ? start_ring(index + 1) : extend(index, last)) return true;
      if (is_new) order.pop_back();
      take(paths_(here, next.site), -1);
      if (steps_ < 0) return false;
    }
    return false;
  }

  struct Option {
    int site;
    int port;
    /// Lower is tried first.
    std::int64_t cost = 0;
  };

  /// The ways in, or given the way in, the ways out.
  std::vector<Option> gateways(int first_site, int entry) {
    std::vector<Option> options;
    for (int port = sites_; port < ends_; ++port) {
      for (int site = 0; site < sites_; ++site) {
        if (site == first_site && sites_ > 1) continue;
        consider(options, {site, port}, entry < 0 ? paths_(port, site) : paths_(site, port),
                 port == entry ? 0 : 1);
      }
    }
    return options;
  }

  /// Keeps the best few in order: by kind of path, then the least used, then the widest.
  void consider(std::vector<Option>& options, Option option, const Path& path, int tie_break) {
    constexpr std::size_t max_options = 16;
    --steps_;
    if (!fits(path)) return;
    int load = 0;
    int room = 0xff;
    for (const int wire : path.wires) {
      load = max(load, item(load_, wire));
      room = min(room, item(room_, wire) - item(load_, wire));
    }
    const bool is_gateway = option.port >= 0;
    option.cost = static_cast<std::int64_t>(path.type) << 32 | (is_gateway ? load : 0) << 16 |
                  (path.type == PathType::nvl || is_gateway ? 0xff - room : 0) << 8 | tie_break;
    auto place = options.end();
    while (place != options.begin() && (place - 1)->cost > option.cost) --place;
    options.insert(place, option);
    if (options.size() > max_options) options.pop_back();
  }

  [[nodiscard]] bool fits(const Path& path) const {
    if (path.type > worst_) return false;
    for (const int wire : path.wires) {
      if (item(load_, wire) >= item(room_, wire)) return false;
    }
    return true;
  }

  void take(const Path& path, int rings) {
    for (const int wire : path.wires) item(load_, wire) += rings;
  }

  const Machine& machine_;
  const PathTable& paths_;
  int sites_;
  int ends_;
  PathType worst_ = PathType::loc;
  PathType worst_between_gpus_ = PathType::loc;
  /// How many rings cross each wire, and how many may.
  std::vector<int> load_;
  std::vector<int> room_;
  std::vector<NodeRing> rings_;
  int steps_ = 0;
  RingSet best_;
};

}  // namespace ccl::inline v1::detail
