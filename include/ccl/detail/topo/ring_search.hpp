#pragma once

#include "paths.hpp"

namespace ccl::inline v1::detail {

/// The part of a ring that lies in one node.
struct NodeRing {
  std::vector<int> sites{};
  /// The ports by which the ring enters and leaves the node, or -1.
  int entry = -1;
  int exit = -1;

  void serialize(Archive& archive) { archive(sites, entry, exit); }
};

struct RingSet {
  std::vector<NodeRing> rings{};
  Bandwidth bandwidth = 0;  ///< The total of all rings, if they carry equal shares.
};

/// Searches for the rings with the most bandwidth, over the best type of path that gives it. It
/// repeats a backtracking search for rings that beat the best so far. Each search is limited in
/// steps rather than in time, so the result does not depend on the machine that runs it.
class RingSearch {
 public:
  static constexpr int max_rings = 16;

  /// If the table has ports, the rings pass through them. Otherwise they close within the node.
  /// Unless they may `cross` rails, each leaves the node by the port by which it entered.
  [[gnu::cold]] static RingSet run(const Machine& machine, const PathTable& paths,
                                   bool cross = true) {
    RingSearch search{machine, paths};
    search.cross_ = cross;
    search.search_path_types(PathType::nvl, 0);
    // A ring that leaves NVLink is slower at every hop, and needs peer access that may be missing.
    search.search_path_types(PathType::sys, 2 * search.best_.bandwidth);
    return std::move(search.best_);
  }

 private:
  /// Each path that is tried counts as one step.
  static constexpr int steps_per_attempt = 10'000;

  RingSearch(const Machine& machine, const PathTable& paths)
      : machine_{machine},
        paths_{paths},
        sites_{paths.sites()},
        endpoints_{sites_ + paths.ports()},
        load_(machine.links.size()),
        capacity_(machine.links.size()) {}

  /// Allows one path type after another, but between GPUs none worse than `max_gpu_type`. A worse
  /// type must gain 12%.
  void search_path_types(PathType max_gpu_type, Bandwidth to_beat) {
    std::array<bool, static_cast<std::size_t>(PathType::sys) + 1> occurs{};
    for (int site = 0; site < sites_; ++site) {
      for (int other = 0; other < endpoints_; ++other) {
        const PathType type = paths_(site, other).type;
        if ((other != site || endpoints_ == 1) && (other >= sites_ || type <= max_gpu_type)) {
          item(occurs, static_cast<int>(type)) = true;
        }
      }
    }
    for (int type = 0; type < count_of(occurs); ++type) {
      max_type_ = static_cast<PathType>(type);
      max_gpu_type_ = min(max_type_, max_gpu_type);
      if (item(occurs, type))
        search_ring_counts(max(to_beat, best_.bandwidth + best_.bandwidth / 8) + 1);
    }
  }

  /// Tries each number of rings. More rings must gain 3%. If a ring differs from its reverse, there
  /// are at least two.
  void search_ring_counts(Bandwidth target) {
    const bool has_reverse = sites_ > (endpoints_ > sites_ ? 1 : 2);
    for (int count = has_reverse ? 2 : 1; count <= max_rings; ++count) {
      while (target <= unlimited_bandwidth && try_rings(count, target)) {
        best_ = {rings_, bandwidth_of_rings()};
        target = best_.bandwidth + best_.bandwidth / 32 + 1;
      }
      // If the fewest rings do not fit, more rings will not fit either.
      if (best_.rings.empty()) return;
    }
  }

  bool try_rings(int count, Bandwidth target) {
    for (int link = 0; link < count_of(load_); ++link) {
      item(load_, link) = 0;
      item(capacity_, link) = static_cast<int>(min<Bandwidth>(
          item(machine_.links, link).bandwidth * static_cast<Bandwidth>(count) / target, 1 << 20));
    }
    rings_.clear();
    rings_.resize(static_cast<std::size_t>(count));
    // The first descent through a large node must not use up the steps.
    steps_left_ = steps_per_attempt + count * sites_ * endpoints_;
    return is_feasible() && start_ring(0);
  }

  /// Checks cheaply that all rings can leave every site, and the node.
  [[nodiscard]] bool is_feasible() const {
    const int count = count_of(rings_);
    int through_ports = 0;
    for (int from = 0; from < endpoints_ && endpoints_ > 1; ++from) {
      std::vector<int> first_links;
      int capacity = 0;
      for (int to = 0; to < (from < sites_ ? endpoints_ : sites_); ++to) {
        const bool between_gpus = from < sites_ && to < sites_;
        if (to == from || !fits(paths_(from, to)) ||
            (between_gpus && paths_(from, to).type > max_gpu_type_))
          continue;
        const int link = paths_(from, to).links.front();
        if (index_of(first_links, link) >= 0) continue;
        first_links.push_back(link);
        capacity += item(capacity_, link);
      }
      if (from < sites_ && capacity < count) return false;
      if (from >= sites_) through_ports += capacity;
    }
    return endpoints_ == sites_ || through_ports >= count;
  }

  [[nodiscard]] Bandwidth bandwidth_of_rings() const {
    Bandwidth total = unlimited_bandwidth;
    for (int link = 0; link < count_of(load_); ++link) {
      const auto load = static_cast<Bandwidth>(item(load_, link));
      if (load != 0)
        total = min(total, item(machine_.links, link).bandwidth * rings_.size() / load);
    }
    return total;
  }

  bool start_ring(int index) {
    if (index == count_of(rings_)) return true;
    if (index % 2 == 1 && reverse_previous(index)) return true;
    NodeRing& ring = item(rings_, index);
    ring.sites.clear();
    if (endpoints_ == sites_) {
      ring.sites.push_back(0);
      return extend(index, 0);
    }
    // The entry and the exit are chosen first, since few sites are near a port that is still free.
    for (const Candidate& in : port_candidates(-1, -1)) {
      add_load(paths_(in.port, in.site), 1);
      for (const Candidate& out : port_candidates(in.site, in.port)) {
        add_load(paths_(out.site, out.port), 1);
        ring = {{in.site}, in.port - sites_, out.port - sites_};
        if (extend(index, out.site)) return true;
        add_load(paths_(out.site, out.port), -1);
        if (steps_left_ < 0) return false;
      }
      add_load(paths_(in.port, in.site), -1);
    }
    return false;
  }

  /// Tries the previous ring backwards. Links are full duplex, so that nearly always fits.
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
    for (; taken < count_of(stops) && fits(hop()); ++taken) add_load(hop(), 1);
    if (taken == count_of(stops) && start_ring(index + 1)) return true;
    while (--taken > 0) add_load(hop(), -1);
    return false;
  }

  /// Extends a ring through the remaining sites, and then to `last`.
  bool extend(int index, int last) {
    std::vector<int>& order = item(rings_, index).sites;
    const int here = order.back();
    std::vector<Candidate> candidates;
    const bool closes = order.front() == last;
    const bool is_final = count_of(order) >= sites_ - (closes ? 0 : 1);
    for (int ahead = 1; ahead <= sites_; ++ahead) {
      const int site = (here + ahead) % sites_;
      const bool is_allowed = is_final ? site == last : site != last && index_of(order, site) < 0;
      if (is_allowed && paths_(here, site).type <= max_gpu_type_)
        add_candidate(candidates, {site, -1}, paths_(here, site), 0);
    }
    for (const Candidate& next : candidates) {
      add_load(paths_(here, next.site), 1);
      const bool is_new = !is_final || !closes;
      if (is_new) order.push_back(next.site);
      if (is_final ? start_ring(index + 1) : extend(index, last)) return true;
      if (is_new) order.pop_back();
      add_load(paths_(here, next.site), -1);
      if (steps_left_ < 0) return false;
    }
    return false;
  }

  struct Candidate {
    int site;
    int port;
    std::int64_t cost = 0;  ///< The lowest cost is tried first.
  };

  /// Returns the possible entries into the node if `entry` is -1, and otherwise the possible exits.
  std::vector<Candidate> port_candidates(int first_site, int entry) {
    std::vector<Candidate> candidates;
    for (int port = sites_; port < endpoints_; ++port) {
      if (!cross_ && entry >= 0 && port != entry) continue;
      for (int site = 0; site < sites_; ++site) {
        if (site == first_site && sites_ > 1) continue;
        add_candidate(candidates, {site, port}, entry < 0 ? paths_(port, site) : paths_(site, port),
                      port == entry ? 0 : 1);
      }
    }
    return candidates;
  }

  /// Adds a candidate to a sorted list of the best few. They are sorted by path type, then by least
  /// load, and then by most free capacity.
  void add_candidate(std::vector<Candidate>& candidates, Candidate candidate, const Path& path,
                     int tie_break) {
    constexpr std::size_t max_candidates = 16;
    --steps_left_;
    if (!fits(path)) return;
    int load = 0;
    int capacity = 0xff;
    for (const int link : path.links) {
      load = max(load, item(load_, link));
      capacity = min(capacity, item(capacity_, link) - item(load_, link));
    }
    const bool has_port = candidate.port >= 0;
    candidate.cost = static_cast<std::int64_t>(path.type) << 32 | (has_port ? load : 0) << 16 |
                     (path.type == PathType::nvl || has_port ? 0xff - capacity : 0) << 8 |
                     tie_break;
    auto position = candidates.end();
    while (position != candidates.begin() && (position - 1)->cost > candidate.cost) --position;
    candidates.insert(position, candidate);
    if (candidates.size() > max_candidates) candidates.pop_back();
  }

  [[nodiscard]] bool fits(const Path& path) const {
    if (path.type > max_type_) return false;
    for (const int link : path.links) {
      if (item(load_, link) >= item(capacity_, link)) return false;
    }
    return true;
  }

  void add_load(const Path& path, int rings) {
    for (const int link : path.links) item(load_, link) += rings;
  }

  const Machine& machine_;
  const PathTable& paths_;
  int sites_;
  int endpoints_;
  bool cross_ = true;
  PathType max_type_ = PathType::loc;
  PathType max_gpu_type_ = PathType::loc;
  /// These say how many rings use each link, and how many may.
  std::vector<int> load_;
  std::vector<int> capacity_;
  std::vector<NodeRing> rings_;
  int steps_left_ = 0;
  RingSet best_;
};

}  // namespace ccl::inline v1::detail
