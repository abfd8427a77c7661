#pragma once

#include "init.hpp"

namespace ccl::inline v1::detail {

/// `Communicator::shrink`, on the calling thread. It joins the communicator that each ballot of the
/// protocol in fault/shrink/ proposes, and keeps the one that is decided.
class Shrink {
 public:
  [[gnu::cold]] static Result<CoreSlot> run(Core& parent, const std::vector<int>& excluded) {
    for (const int rank : excluded) {
      if (rank < 0 || rank >= parent.size() || rank == parent.rank())
        return invalid_argument("shrink: rank {} of {} cannot exclude rank {}", parent.rank(),
                                parent.size(), rank);
    }
    if (!has_failed(parent)) return invalid_argument("shrink: the communicator has not failed");
    if (!parent.membership.recovery.begin(excluded))
      return invalid_argument("shrink: it was called on this communicator before");

    RelatedComms& related_comms = parent.membership.related_comms;
    related_comms.begin_shrink(excluded);
    // A rank that is left out must not keep newcomers from the others.
    Admission admission = std::exchange(parent.admission, {});
    const Core* const grown = parent.grown.get();
    Result<CoreSlot> child = run_rounds(parent);
    if (!child) {
      related_comms.end_shrink(nullptr);
      return parent.control().attribution().locate(child.error());
    }
    (*child)->admission = std::move(admission);
    // A grown communicator has all the parent's ranks, and has failed with it.
    related_comms.end_shrink(child->get() == grown ? &parent.control() : &(*child)->control());
    if (child->get() == grown) return run(**child, excluded);
    (*child)->membership.related_comms.activate();
    return child;
  }

 private:
  static Result<CoreSlot> run_rounds(Core& parent) {
    Recovery& recovery = parent.membership.recovery;
    std::vector<std::pair<std::uint64_t, CoreSlot>> joined;
    if (parent.grown) joined.emplace_back(grow_ballot, std::move(parent.grown));
    for (std::uint64_t ballot = 0;;) {
      const Result<Proposal> proposal = recovery.next_update(ballot);
      if (!proposal) return proposal.error();
      ballot = proposal->ballot;
      if (!proposal->is_decided) {
        Result<CoreSlot> child = join(parent, *proposal);
        recovery.report(ballot, child ? (*child)->failure() : child.error());
        if (child) joined.emplace_back(ballot, std::move(*child));
        continue;
      }
      for (auto& [made_in, child] : joined) {
        if (made_in == ballot) return inherit(std::move(child), parent, *proposal);
      }
      if (ballot == grow_ballot)
        return Error{Errc::mismatch,
                     "shrink: the others shrink the communicator that grow() returned"};
      return Error{
          Errc::timeout,
          text("shrink: the other ranks went on without rank {}, which did not take part in time",
               parent.rank()),
          parent.rank()};
    }
  }

  /// The program may have learnt of the failure before the library, or in a related communicator.
  static bool has_failed(Core& parent) {
    if (const MaybeError cause = parent.membership.related_comms.sibling_failure())
      parent.control().fail_explained(parent.control().attribution().consequence(*cause, {}));
    RunningClock clock;
    const auto deadline = clock.now() + std::chrono::seconds{1};
    while (!parent.failure() && clock.now() < deadline) {
      std::this_thread::sleep_for(std::chrono::milliseconds{1});
    }
    return parent.failure().has_value();
  }

  static Result<CoreSlot> join(Core& parent, const Proposal& proposal) {
    Recovery& recovery = parent.membership.recovery;
    return join_child(
        parent, proposal.members,
        [&](ByteView offer, const Config&) { return recovery.exchange(proposal.ballot, offer); },
        {.check_cancelled = [&] { return recovery.check_cancelled(proposal.ballot); },
         .origin =
             parent.control().attribution().derive(name(parent, proposal), proposal.members)});
  }

  static std::string name(Core& parent, const Proposal& proposal) {
    constexpr const char* shrunk = " after shrinking to ";
    const std::string& old = parent.control().attribution().name();
    return text("{}{}{}", old.substr(0, old.find(shrunk)), shrunk, proposal.members.size());
  }

  static CoreSlot inherit(CoreSlot child, Core& parent, const Proposal& proposal) {
    child->ancestors = parent.ancestors;
    parent.has_successor = proposal.may_omit_live_ranks;
    if (parent.has_successor) child->ancestors.push_back(parent.own_membership);
    return child;
  }
};

}  // namespace ccl::inline v1::detail
