#include <algorithm>
#include <ccl/detail/algorithms/describe.hpp>
#include <ccl/detail/device/layout.hpp>
#include <cstdint>
#include <functional>
#include <map>
#include <random>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "support/catch.hpp"
#include "support/machines.hpp"
#include "support/ring_follower.hpp"
#include "support/schedule_checker.hpp"

namespace {

using namespace ccl::detail;
using ccl::testing::ScheduleCase;
using ccl::testing::ScheduleChecker;

constexpr int max_ranks = 130;
// The time of a proof grows as the cube of the ranks, and a sanitizer would add nothing to it.
#if defined(CCL_TEST_SANITIZED)
constexpr int max_proved_ranks = 47;
#else
constexpr int max_proved_ranks = max_ranks;
#endif

enum class Shape { one_host, equal_hosts, unequal_hosts, interleaved_hosts, shuffled };
constexpr int shapes = 5;

std::vector<int> hosts_of(Shape shape, int size) {
  std::vector<int> hosts;
  for (int rank = 0, growing = 0; rank < size; ++rank) {
    // Hosts of 1, 2, 3, ... ranks.
    if (rank == (growing + 1) * (growing + 2) / 2) ++growing;
    if (shape == Shape::unequal_hosts) {
      hosts.push_back(growing);
    } else if (shape == Shape::interleaved_hosts) {
      hosts.push_back(rank % 3);
    } else {
      hosts.push_back(shape == Shape::equal_hosts ? rank / 4 : 0);
    }
  }
  return hosts;
}

Plan plan_of(Shape shape, int size) {
  Plan plan = ccl::testing::routing_of_hosts(hosts_of(shape, size)).plan;
  plan.chains = size % 4 == 3;
  plan.alternates = size % 3 == 2;
  if (shape != Shape::shuffled) return plan;
  plan.orders.push_back(plan.orders[0]);
  std::mt19937 random{static_cast<unsigned>(size)};
  for (std::vector<int>& order : plan.orders) std::shuffle(order.begin(), order.end(), random);
  return plan;
}

/// Returns every row of the table. `Send` stands for `Receive` too: the checker runs them together.
std::vector<AlgorithmId> all_rows() {
  std::vector<AlgorithmId> rows;
  for (int index = 0; index < algorithm_count; ++index) {
    const auto id = static_cast<AlgorithmId>(index);
    if (id != algorithm_id<Receive>) rows.push_back(id);
  }
  return rows;
}

bool has_ragged_form(AlgorithmId id) {
  return ccl::testing::ragged_form(info_of(id).collective) != info_of(id).collective;
}

bool has_root(AlgorithmId id) {
  const Collective collective = info_of(id).collective;
  return collective != Collective::all_reduce && !is_scan(collective) && !has_ragged_form(id);
}

/// An algorithm that cuts the buffer into parts needs more elements to fill a round.
std::uint64_t parts_of(AlgorithmId id, int size) {
  return static_cast<std::uint64_t>(info_of(id).parts(size));
}

void require_sound(ScheduleCase scenario) {
  scenario.in_place = scenario.in_place && !is_transfer(scenario.algorithm);
  const std::string fault = ScheduleChecker::fault_in(scenario);
  const auto size = scenario.plan->orders[0].size();
  const std::string algorithm = algorithm_name(scenario.algorithm);
  const char* const collective = name_of(info_of(scenario.algorithm).collective);
  CAPTURE(algorithm, collective, size, scenario.root, scenario.count, scenario.channels,
          scenario.in_place, scenario.ragged, scenario.rounds_per_pass, scenario.zero_copy, fault);
  REQUIRE(fault.empty());
  // The Simple kernel takes the steps of several rounds in an order of its own.
  const int of_kernel = info_of(scenario.algorithm).rounds_per_pass;
  if (scenario.count > ScheduleChecker::largest_slice &&
      std::exchange(scenario.rounds_per_pass, of_kernel) != of_kernel)
    require_sound(scenario);
}

std::string fault_with(AlgorithmId id, std::function<void(int, Step&)> tamper,
                       std::uint64_t count = 8) {
  const Plan plan = plan_of(Shape::one_host, 4);
  ScheduleCase scenario{.algorithm = id, .plan = &plan, .count = count, .in_place = true};
  REQUIRE(ScheduleChecker::fault_in(scenario).empty());
  scenario.tamper = std::move(tamper);
  return ScheduleChecker::fault_in(scenario);
}

/// Calls `visit(position, step)` for every rank's steps of one round.
template <class Visit>
void for_each_step(Schedule schedule, const Plan& plan, const Visit& visit) {
  for (int rank = 0; rank < plan.size(); ++rank) {
    const Position me = plan.position(rank, 0);
    for (Cursor cursor{schedule, me, 1}; cursor.advance();) visit(me, cursor.step());
  }
}

/// Checks what kernels/prims/ll_small.cuh takes for granted in a direct schedule.
void require_fit_for_small_kernel(Schedule schedule, const Plan& plan) {
  std::map<std::pair<int, int>, int> messages;
  std::map<int, std::set<int>> loaded_parts;
  for_each_step(schedule, plan, [&](const Position& me, const Step& step) {
    REQUIRE(schedule.at(me, 0).steps <= max_small_direct_steps);
    // It reduces all ranks at once or not at all, and talks to all peers or to one.
    REQUIRE((step.only_moves() || (step.from.everyone() && step.load)));
    for (const Peers& peers : {step.from, step.to})
      REQUIRE((peers.everyone() || peers.count() <= 1));
    for (int i = 0; i < step.to.count(); ++i) ++messages[{me.rank, step.to[i]}];
    if (step.load) loaded_parts[me.rank].insert(step.part);
  });
  for (const auto& [queue, count] : messages) REQUIRE(count == info_of(schedule.algorithm).hops);
  for (const auto& [rank, parts] : loaded_parts) REQUIRE(parts.size() == 1);
}

}  // namespace

TEST_CASE("every schedule is sound for 1 to 130 ranks, in place and out of place") {
  // The shape and the root take turns as the ranks grow.
  for (int size = 1; size <= max_proved_ranks; ++size) {
    const Plan plan = plan_of(static_cast<Shape>(size % shapes), size);
    const int root = (size - 1) * (size % 3) / 2;
    for (const AlgorithmId id : all_rows()) {
      for (const bool in_place : {false, true})
        require_sound({id, &plan, root, parts_of(id, size), 1, in_place});
    }
  }
}

TEST_CASE("every schedule is sound over several rounds and channels") {
  const AlgorithmId id = GENERATE(from_range(all_rows()));
  int turn = static_cast<int>(id);
  for (const int size : {1, 2, 3, 4, 5, 6, 7, 8, 9, 13, 17}) {
    for (const int channels : {1, 4}) {
      const std::uint64_t round = ScheduleChecker::largest_slice * parts_of(id, size) *
                                  static_cast<std::uint64_t>(channels);
      // These leave every slice empty, some empty and the last short, and overfill the links.
      for (const std::uint64_t count : {0 * round, round / 2, round + 1, 7 * round - 1}) {
        const Plan plan = plan_of(static_cast<Shape>(++turn % shapes), size);
        for (const bool in_place : {false, true}) {
          require_sound({id, &plan, turn % size, count, channels, in_place});
          if (has_ragged_form(id)) require_sound({id, &plan, 0, count, channels, in_place, true});
        }
      }
    }
  }
}

TEST_CASE("every schedule is sound over several rounds for many ranks") {
  const int size = GENERATE(47, max_ranks);
  const Plan plan = plan_of(Shape::shuffled, size);
  for (const AlgorithmId id : all_rows())
    require_sound({id, &plan, size / 3, 9 * parts_of(id, size), 1, true, has_ragged_form(id)});
}

TEST_CASE("rooted schedules are sound for every root and node shape") {
  for (int size = 1; size <= 10; ++size) {
    for (int shape = 0; shape < shapes; ++shape) {
      const Plan plan = plan_of(static_cast<Shape>(shape), size);
      for (const AlgorithmId id : all_rows()) {
        for (int root = 0; root < size && has_root(id); ++root)
          require_sound({id, &plan, root, 23, 2});
      }
    }
  }
}

TEST_CASE("a zero-copy step alone gives the result of its whole schedule") {
  for (int size = 1; size <= max_cached_ranks; ++size) {
    const Plan plan = plan_of(Shape::one_host, size);
    for (const AlgorithmId id : all_rows()) {
      if (!has_zero_copy_step(id)) continue;
      ScheduleCase scenario{id, &plan, size / 2, 5 * parts_of(id, size) - 1, 2};
      scenario.zero_copy = true;
      require_sound(scenario);
      scenario.in_place = true;
      // The launcher refuses zero copy to this one call.
      if (id == algorithm_id<DirectAllToAll> && size > 1) {
        CHECK_FALSE(ScheduleChecker::fault_in(scenario).empty());
      } else {
        require_sound(scenario);
      }
    }
  }
}

TEST_CASE("a direct row that has a small-message kernel fits that kernel") {
  for (int size = 2; size <= max_small_ranks; ++size) {
    const Plan plan = plan_of(Shape::shuffled, size);
    for (const AlgorithmId id : all_rows()) {
      const AlgorithmInfo& row = info_of(id);
      if (row.kernel != KernelFamily::direct || row.ll_small_messages_per_slot(size) == 0) continue;
      for (int root = 0; root < size; ++root) {
        CAPTURE(name_of(row.collective), row.variant, size, root);
        require_fit_for_small_kernel({id, root}, plan);
      }
    }
  }
}

TEST_CASE("a row keeps to its neighbours, or reduces in one step, if it says so") {
  for (int size = 2; size <= 12; ++size) {
    const Plan plan = plan_of(static_cast<Shape>(size % shapes), size);
    for (const AlgorithmId id : all_rows()) {
      const AlgorithmInfo& row = info_of(id);
      CAPTURE(row.name, name_of(row.collective), size);
      for_each_step({id, size / 2}, plan, [&](const Position& me, const Step& step) {
        if (row.single_reduction && !step.only_moves())
          REQUIRE((step.from.everyone() && step.finish));
        for (const Peers& peers : {step.from, step.to}) {
          for (int i = 0; i < peers.count() && row.neighbours_only; ++i)
            REQUIRE(neighbour_slot(me, peers[i]) >= 0);
        }
      });
    }
  }
}

TEST_CASE("a row with scratch is for the host, has one channel and claims no rank order") {
  for (const AlgorithmInfo& row : algorithm_infos) {
    CAPTURE(row.name);
    CHECK((!row.uses_scratch || (row.kernel == KernelFamily::none && !row.single_reduction &&
                                 row.links != Links::rings && row.links != Links::trees)));
  }
}

TEST_CASE("deep trees do not deadlock when their lag exceeds the window") {
  for (const int size : {31, 32, 33, 64, 65, 127, 128, 129, max_ranks}) {
    const Plan plan = plan_of(Shape::shuffled, size);
    require_sound({.algorithm = algorithm_id<TreeAllReduce>,
                   .plan = &plan,
                   .count = 40 * ScheduleChecker::largest_slice * 4,
                   .channels = 4,
                   .in_place = true});
  }
}

TEST_CASE("a ring deadlocks if a pass has as many rounds as a link has slots") {
  const Plan plan = plan_of(Shape::one_host, 4);
  const auto fault_at = [&](int rounds_per_pass) {
    return ScheduleChecker::fault_in({.algorithm = algorithm_id<RingAllReduce>,
                                      .plan = &plan,
                                      .count = 100,
                                      .rounds_per_pass = rounds_per_pass});
  };
  CHECK(fault_at(schedule_window - 1).empty());
  CHECK(fault_at(schedule_window) == "rank 0 is deadlocked");
}

TEST_CASE("the schedules of 100,000 ranks are sound") {
  const auto node = ccl::testing::routes_of({.links_to_nvswitch = 12}, false);
  const Plan plan = ccl::testing::routing_of({12'500, &node}).plan;
  REQUIRE(plan.size() == 100'000);
  require_sound({.algorithm = algorithm_id<TreeAllReduce>, .plan = &plan, .count = 2});
  CHECK(ccl::testing::fault_in_ring_part(plan, 1, 54'321).empty());
}

TEST_CASE("a ring by host enters each host once") {
  for (const Shape shape : {Shape::equal_hosts, Shape::unequal_hosts, Shape::interleaved_hosts}) {
    const std::vector<int> hosts = hosts_of(shape, 23);
    const Plan plan = ccl::testing::routing_of_hosts(hosts).plan;
    int crossings = 0;
    for (std::size_t rank = 0; rank < hosts.size(); ++rank) {
      const int next = plan.position(static_cast<int>(rank), 0).next;
      crossings += hosts[rank] != hosts[static_cast<std::size_t>(next)] ? 1 : 0;
    }
    CHECK(crossings == *std::max_element(hosts.begin(), hosts.end()) + 1);
  }
}

TEST_CASE("at most one rank has children in both trees") {
  for (int size = 1; size <= max_ranks; ++size) {
    const Plan plan = ccl::testing::routing_of_hosts(hosts_of(Shape::one_host, size)).plan;
    const auto has_children = [&](int rank, int tree) {
      return plan.position(rank, tree).children.count() > 0;
    };
    int busy = 0;
    for (int rank = 0; rank < size; ++rank) busy += has_children(rank, 0) && has_children(rank, 1);
    CAPTURE(size);
    CHECK(busy <= 1);
  }
}

TEST_CASE("the checker rejects broken schedules") {
  const std::string wrong_result =
      "rank 0 has a wrong result: an input is lost, doubled or wrongly scaled, or `finish` is not "
      "applied once";
  SECTION("a lost contribution") {
    CHECK(fault_with(algorithm_id<RingReduce>, [](int rank, Step& step) {
            if (rank == 2) step.load = false;
          }) == wrong_result);
  }
  SECTION("a doubled contribution") {
    CHECK(fault_with(algorithm_id<RingAllReduce>, [](int rank, Step& step) {
            if (rank == 0) step.load = true;
          }) == wrong_result);
  }
  SECTION("a contribution in the wrong place") {
    CHECK(fault_with(algorithm_id<RingReduceScatter>, [](int rank, Step& step) {
            if (rank == 1 && step.part == 0) step.part = 2;
          }) == wrong_result);
  }
  SECTION("a second finish, and none") {
    for (const bool finish : {true, false}) {
      CHECK(fault_with(algorithm_id<TreeAllReduce>,
                       [finish](int, Step& step) { step.finish = finish; }) == wrong_result);
    }
  }
  SECTION("input that is taken for a partial result, and the reverse") {
    for (const bool partial : {true, false}) {
      CHECK(fault_with(algorithm_id<HalvingDoubling>,
                       [partial](int, Step& step) { step.partial = partial; }) == wrong_result);
    }
  }
  SECTION("partners that reduce in different orders") {
    CHECK(fault_with(algorithm_id<RecursiveDoubling>, [](int, Step& step) {
            step.own_first = false;
          }) == "rank 1 reduces in another order than rank 0");
  }
  SECTION("a scan that takes its operands in the wrong order") {
    CHECK(fault_with(algorithm_id<ChainScan<Collective::scan>>, [](int rank, Step& step) {
            step.own_first = rank == 2;
          }).starts_with("rank 2 has a wrong result"));
  }
  SECTION("an exclusive scan that folds `init` twice") {
    CHECK(fault_with(algorithm_id<ChainScan<Collective::exclusive_scan>>, [](int rank, Step& step) {
            if (rank == 1) step.finish = true;
          }).starts_with("rank 2 has a wrong result"));
  }
  SECTION("a header with the count of a part") {
    CHECK(fault_with(algorithm_id<DirectScatterV>, [](int, Step& step) { step.part = 0; }) ==
          "rank 0 gives a header a count that its peer cannot know");
  }
  SECTION("a slot outside scratch") {
    CHECK(fault_with(algorithm_id<BruckAllGather>, [](int, Step& step) {
            step.slots.first += 4;
          }) == "rank 0 uses a slot outside its scratch");
  }
  SECTION("a result that is not stored") {
    CHECK(fault_with(algorithm_id<RingBroadcast>, [](int rank, Step& step) {
            if (rank == 2) step.store = false;
          }) == "rank 2 does not write an element exactly once");
  }
  SECTION("a write to a buffer that only the root has") {
    CHECK(fault_with(algorithm_id<TreeReduce>, [](int rank, Step& step) {
            if (rank == 1) step.store = true;
          }) == "rank 1 writes outside its output");
  }
  SECTION("ranks that all receive first") {
    CHECK(fault_with(algorithm_id<RingAllGather>, [](int rank, Step& step) {
            step.from = Peers::of((rank + 3) % 4);
          }) == "rank 0 is deadlocked");
  }
  SECTION("a message that no one takes, until the link is full") {
    const auto stray = [](int rank, Step& step) {
      if (rank == 3 && step.store) step.to = Peers::of(1);
    };
    const std::uint64_t window = schedule_window * ScheduleChecker::largest_slice;
    CHECK(fault_with(algorithm_id<RingBroadcast>, stray, window) == "rank 1 leaves a message");
    CHECK(fault_with(algorithm_id<RingBroadcast>, stray, window + 1) == "rank 3 is deadlocked");
  }
  SECTION("ends that disagree on a size") {
    CHECK(fault_with(algorithm_id<DirectBroadcast>, [](int rank, Step& step) {
            if (rank == 1) step.header_only = true;
          }) == "rank 1 expects a message of another size");
  }
  SECTION("a root that hears from no one") {
    CHECK(fault_with(algorithm_id<DirectBroadcast>, [](int, Step& step) {
            if (step.header_only) step.from = step.to = {};
          }) == "rank 0 hears from no one");
  }
}

TEST_CASE("in separate passes, a direct schedule has the same steps and none of them waits") {
  const int size = GENERATE(2, 3, 5);
  const std::int64_t rounds = GENERATE(1, 2, 7);
  const Plan plan = plan_of(Shape::one_host, size);
  for (const AlgorithmId id : all_rows()) {
    if (info_of(id).kernel != KernelFamily::direct) continue;
    CAPTURE(size, rounds, info_of(id).name, id);
    // The rounds of the messages on each link, in order, and how many steps there were.
    struct Traffic {
      std::map<std::pair<int, int>, std::vector<std::int64_t>> sent, received;
      int steps = 0;
    };
    const auto walk = [&](Traffic& traffic, int pass) {
      for (int rank = 0; rank < size; ++rank) {
        const Position place = plan.position(rank, 0);
        for (Cursor cursor{{id, 1}, place, rounds, pass}; cursor.advance(); ++traffic.steps) {
          const Step& step = cursor.step();
          for (int i = 0; i < step.to.count(); ++i)
            traffic.sent[{rank, step.to[i]}].push_back(cursor.round());
          for (int i = 0; i < step.from.count(); ++i)
            traffic.received[{step.from[i], rank}].push_back(cursor.round());
        }
      }
    };
    Traffic whole;
    walk(whole, all_passes);
    Traffic now;
    for (int pass = 0; pass < separate_passes(id, rounds); ++pass) {
      Traffic before = now;
      walk(now, pass);
      for (const auto& [link, messages] : now.received) REQUIRE(messages == before.sent[link]);
      for (const auto& [link, messages] : now.sent)
        REQUIRE(messages.size() - before.received[link].size() <= schedule_window);
    }
    CHECK(now.steps == whole.steps);
    CHECK(now.sent == whole.sent);
    CHECK(now.received == whole.received);
  }
}
