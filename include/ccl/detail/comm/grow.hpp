#pragma once

#include "../bootstrap/newcomer_queue.hpp"
#include "init.hpp"

// The members' side of growing. Newcomers wait in the NewcomerQueue of whichever member they have
// reached, and newcomer.hpp is their side. The members talk through collectives on the parent:
//
//   count     how many newcomers each has, which gives every newcomer its rank
//   exchange  the PeerInfos of members and newcomers, with which all join the grown communicator
//   vote      whether each member has joined; if not, they drop whoever was at fault and start over
//   commit    that every member knows the vote to be unanimous
//
// If the parent fails in the last two, some members may have returned while others have not. So
// each accepts the grown communicator between them, as the first proposal of the parent's shrink
// (fault/shrink/messages.hpp). That shrink then leads all survivors to the same communicator.
//
// A barrier on the grown communicator tells the newcomers that all members have committed. A
// newcomer for which it fails leaves, and waits again.

namespace ccl::inline v1::detail {

[[gnu::cold]] inline MaybeError start_newcomer_queue(Core& core) {
  if (core.admission.queue) return {};
  const auto queue = NewcomerQueue::start(core.membership.peer_info(core.rank()).shared_settings);
  if (!queue) return queue.error();
  core.admission.queue = *queue;
  return {};
}

/// Has the first rank of each host take newcomers at CCL_COMM_ID, if the job has one. The calls
/// that need this are collective, so a failure is only a warning.
[[gnu::cold]] inline void serve_comm_id(Core& core) {
  const Membership& membership = core.membership;
  const Config& config = membership.config;
  core.serves_comm_id = true;
  if (!config.comm_id || !core.admission.may_use_comm_id) return;
  for (int rank = 0; rank < core.rank(); ++rank) {
    if (membership.peer_info(rank).peer.network == membership.self.network) return;
  }
  const Result<RootContact> contact = contact_at(*config.comm_id, config);
  const Result<Key> key = contact ? newcomer_key(*contact) : contact.error();
  if (const MaybeError error = key ? start_newcomer_queue(core) : key.error())
    return membership.log.warn("newcomers cannot reach this rank: {}", error->what());
  using Role = JoinAddress::Role;
  core.admission.queue->serve(*contact, *key, config,
                              core.rank() == 0 ? Role::first_member : Role::member);
}

/// Returns how many newcomers wait at this rank.
inline int own_newcomers(Core& core) {
  if (!core.serves_comm_id) serve_comm_id(core);
  return core.admission.queue ? core.admission.queue->size() : 0;
}

/// `Communicator::grow`, on the calling thread.
class Grow {
 public:
  [[gnu::cold]] static Result<CoreSlot> run(Core& parent) {
    Grow grow{parent};
    const ScopeExit restore{[&] { parent.membership.diagnosis.set_timeout(grow.timeout_); }};
    while (true) {
      if (MaybeError error = grow.count()) return *error;
      if (grow.size_ > parent.size()) grow.extend_timeout();
      const Result<MaybeError> objection = grow.vote(grow.join());
      if (!objection) return grow.leave_undecided(objection.error());
      if (!*objection) return grow.commit();
      if (parent.grown) parent.grown->control().fail(as_failure(**objection));
      parent.grown.reset();
      if (grow.size_ == parent.size()) return parent.control().fail(as_failure(**objection));
      grow.refuse_culprit(**objection);
    }
  }

 private:
  using Milliseconds = std::chrono::milliseconds;

  /// How long a newcomer may hold the members up before the exchange, and at each step after it.
  /// Those steps include loading kernels.
  static constexpr Milliseconds longest_offer_wait{5000};
  static constexpr Milliseconds longest_join_wait{30'000};
  /// Each holds a thread and descriptors, and a job that heals may shrink any number of times.
  static constexpr int max_ancestors = 8;

  explicit Grow(Core& parent) : parent_{parent} {
    if (own_newcomers(parent) > 0) candidates_ = queue().list();
    parent.control().loop().run_now([this] { timeout_ = parent_.membership.diagnosis.timeout(); });
  }

  [[nodiscard]] NewcomerQueue& queue() const { return *parent_.admission.queue; }

  /// Some members may wait in the parent while others wait for a newcomer. Those must give up
  /// first.
  void extend_timeout() const {
    constexpr Milliseconds time_to_diagnose{2000};
    if (deadline_after(timeout_) == Clock::time_point::max()) return;
    parent_.membership.diagnosis.set_timeout(timeout_ + newcomer_timeout_ + time_to_diagnose);
  }

  /// Returns every member's `own`, one after another.
  [[nodiscard]] Result<Bytes> all_gather(ByteView own) const {
    const Result<Bytes> heads =
        parent_.all_gather(pack(static_cast<std::int64_t>(own.size())), ElementKind::growth);
    if (!heads) return heads.error();
    std::vector<std::int64_t> sizes;
    std::int64_t total = 0;
    for (Decoder in{*heads}; !in.finished();) total += sizes.emplace_back(in.value<std::int64_t>());
    Bytes all(static_cast<std::size_t>(total));
    if (all.empty()) return all;
    const CountList counts{&sizes, [](void* range, std::vector<std::int64_t>& list) {
                             list = *static_cast<std::vector<std::int64_t>*>(range);
                           }};
    const MaybeError error = parent_.run_on_host({.collective = Collective::all_gather_v,
                                                  .input = {own.data(), own.size()},
                                                  .output = {all.data(), all.size()},
                                                  .counts = &counts,
                                                  .element = ElementKind::growth});
    if (error) return *error;
    return all;
  }

  /// Settles the new size, the newcomers' ranks, how long they may take, and the ranks' interfaces.
  MaybeError count() {
    const Membership& membership = parent_.membership;
    const auto is_local = [](const SocketAddress& one) {
      return one.is_unix() || one.is_loopback();
    };
    SocketAddress address;
    newcomers_.clear();
    for (const int newcomer : candidates_) {
      const SocketAddress known = queue().address_of(newcomer);
      if (known.empty()) continue;
      newcomers_.push_back(newcomer);
      if (address.empty() || is_local(address)) address = known;
    }
    const Result<Bytes> all = all_gather(pack(timeout_.count(), count_of(newcomers_), address));
    if (!all) return all.error();

    // A job that has kept to one host listens wherever its newcomers may come from.
    root_ = membership.root;
    bool stays_local = membership.in_process || is_local(root_);
    size_ = parent_.size();
    Decoder in{*all};
    for (int member = 0; member < parent_.size(); ++member) {
      const Milliseconds timeout{in.value<Milliseconds::rep>()};
      if (timeout.count() != 0) newcomer_timeout_ = std::min(newcomer_timeout_, timeout);
      const int count = std::min(in.value<int>(), std::max(max_size_ - size_, 0));
      address = SocketAddress::decode(in);
      if (stays_local && !address.empty()) {
        root_ = address;
        stays_local = is_local(address);
      }
      if (member == parent_.rank()) {
        first_rank_ = size_;
        newcomers_.resize(static_cast<std::size_t>(count));
      }
      size_ += count;
    }
    return {};
  }

  Result<CoreSlot> join() {
    const Key token = derive_key(parent_.membership.family->key,
                                 pack(parent_.control().attribution().context(), ++parent_.splits));
    Ticket ticket{derive_key(token, bytes_of("ticket")), token, first_rank_, size_, root_,
                  parent_.admission.may_use_comm_id};
    for (const int newcomer : newcomers_) {
      queue().send_ticket(newcomer, ticket);
      ++ticket.rank;
    }
    const bool has_newcomers = size_ > parent_.size();
    const AnyBootstrap bootstrap{
        .rank = parent_.rank(),
        .size = size_,
        .exchange = [this](ByteView offer, const Config&) { return exchange(offer); },
        .sockets = has_newcomers ? control_sockets() : parent_.sockets};
    const InitOptions options{
        .token = token,
        .root = root_,
        .check_cancelled = [this] { return parent_.control().health().recorded(); },
        .on_exchanged =
            [&](Membership& child) {
              child.diagnosis.set_timeout(has_newcomers ? newcomer_timeout_ : timeout_);
              return Agree{};
            }};
    return Init::run(bootstrap, options, parent_.membership.config, parent_.factory);
  }

  Result<std::vector<Bytes>> exchange(ByteView offer) {
    Encoder own;
    own.value(parent_.rank()).bytes(offer);
    const Milliseconds limit = std::min(newcomer_timeout_, longest_offer_wait);
    RunningClock clock;
    const Clock::time_point deadline = clock.now() + limit;
    for (int index = 0; index < count_of(newcomers_); ++index) {
      Bytes peer_info;
      while (!queue().take_offer(item(newcomers_, index), peer_info) &&
             !parent_.control().health().failed()) {
        if (clock.now() >= deadline) {
          refuse(index, {Errc::timeout, text("it did not answer within {}", duration_text(limit))});
        }
        std::this_thread::sleep_for(std::chrono::microseconds{200});
      }
      own.value(first_rank_ + index).bytes(peer_info);
    }
    const Result<Bytes> all = all_gather(own.take());
    if (!all) return all.error();
    std::vector<Bytes> table(static_cast<std::size_t>(size_));
    Decoder in{*all};
    (void)read_table(in, table);
    if (const int lost = index_of(table, Bytes{}); lost >= 0)
      return rank_error(Errc::peer_lost, lost, "rank {} was lost while the ranks joined", lost);
    for (const int newcomer : newcomers_) queue().send_table(newcomer, table);
    return table;
  }

  /// Returns why some member has not joined, if any has not. An error that blames a newcomer is
  /// preferred.
  Result<MaybeError> vote(Result<CoreSlot> child) {
    const MaybeError own = child ? (*child)->control().health().recorded() : child.error();
    if (child) parent_.grown = std::move(*child);
    const Result<Bytes> all = all_gather(own ? Encoder{}.error(*own).take() : Bytes{});
    if (!all) return all.error();
    MaybeError objection;
    for (Decoder in{*all}; in.ok() && !in.finished();) {
      const Error error = in.error();
      if (!objection || (blames_newcomer(error) && !blames_newcomer(*objection))) objection = error;
    }
    return objection;
  }

  [[nodiscard]] bool blames_newcomer(const Error& error) const {
    return error.culprit().value_or(-1) >= parent_.size();
  }

  /// If it is not clear which newcomer is at fault, the next attempt has only half of them. One
  /// that seems lost may have given up because of another, and so gets a second attempt. So does
  /// one whose attempt a member has failed.
  void refuse_culprit(const Error& error) {
    const int count = size_ - parent_.size();
    const bool is_clear = blames_newcomer(error) || count == 1;
    max_size_ = is_clear ? max_rendezvous_ranks : parent_.size() + count / 2;
    const int index = (count == 1 ? parent_.size() : error.culprit().value_or(-1)) - first_rank_;
    if (!is_clear || index < 0 || index >= count_of(newcomers_)) return;
    const int newcomer = item(newcomers_, index);
    const bool is_at_fault = blames_newcomer(error) && error.code() != Errc::peer_lost;
    if (is_at_fault || index_of(suspects_, newcomer) >= 0) refuse(index, error);
    suspects_.push_back(newcomer);
  }

  void refuse(int index, const Error& cause) {
    const Error refusal{cause.code(), text("the job has gone on without the newcomer that was to "
                                           "be rank {}: {}",
                                           first_rank_ + index, cause.what())};
    parent_.membership.log.warn("{}", refusal.what());
    queue().remove(item(newcomers_, index), refusal);
  }

  /// Leaves the grown communicator, if there is one, to the parent's shrink. Its failure sends the
  /// members that have committed into a shrink too, and the newcomers back to the queue.
  Error leave_undecided(const Error& failure) {
    if (parent_.grown) {
      parent_.grown->control().fail_explained(
          {failure.code(), failure.what(), failure.culprit(), failure.culprit()});
    }
    return failure;
  }

  /// Other members may finish this collective and then give up on a member in the grown
  /// communicator. This rank must join their shrink in time, whatever its own timeout is.
  [[nodiscard]] Result<Bytes> await_commit() const {
    ControlPlane& control = parent_.control();
    const auto follow_failure = [&] {
      const MaybeError failure = parent_.grown->control().health().recorded();
      const int culprit = failure ? failure->culprit().value_or(-1) : -1;
      if (!control.is_rank(culprit) || !parent_.membership.recovery.is_behind_a_grow()) return;
      control.fail_explained(
          {failure->code(), failure->what(), culprit, control.attribution().job_rank(culprit)});
    };
    Timer timer;
    control.loop().run_now([&] { timer = control.loop().every(Milliseconds{20}, follow_failure); });
    const ScopeExit cancel{[&] { control.loop().run_now([&] { timer = {}; }); }};
    return all_gather({});
  }

  Result<CoreSlot> commit() {
    Recovery& recovery = parent_.membership.recovery;
    recovery.accept_grow();
    if (const Result<Bytes> all = await_commit(); !all) return leave_undecided(all.error());
    recovery.commit_grow();
    for (const int newcomer : newcomers_) queue().remove(newcomer);
    CoreSlot child = std::move(parent_.grown);
    const auto& ancestors = parent_.ancestors;
    child->ancestors.assign(ancestors.end() - std::min(count_of(ancestors), max_ancestors),
                            ancestors.end());
    child->admission = std::exchange(parent_.admission, {});
    // If this fails, so does the program's next call.
    (void)child->membership.agreement.agree(0);
    child->membership.diagnosis.set_timeout(timeout_of(child->membership.config));
    return child;
  }

  Core& parent_;
  Milliseconds timeout_{};  ///< The parent's own.
  /// No more than any member's timeout, or that member would give up on one that waits.
  Milliseconds newcomer_timeout_ = longest_join_wait;
  /// The newcomers that were in this rank's queue at the start.
  std::vector<int> candidates_;
  std::vector<int> suspects_;
  // These describe the current attempt.
  int max_size_ = max_rendezvous_ranks;
  std::vector<int> newcomers_;
  int first_rank_ = 0;  ///< Of this rank's newcomers.
  int size_ = 0;
  SocketAddress root_;
};

}  // namespace ccl::inline v1::detail
