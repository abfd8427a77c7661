#pragma once

#include "init.hpp"

namespace ccl::inline v1::detail {

/// `Communicator::split`. The ranks of each colour bootstrap through all-gathers on the parent, in
/// which all colours take part. The new communicator shares the parent's Family.
///
/// Joining normally waits on the control plane, and so for its connections. If every rank has
/// those already, the ranks meet in one more all-gather instead, and wake no thread.
class Split {
 public:
  /// Returns an empty slot for a negative colour.
  static Result<CoreSlot> run(Core& parent, int color, int key) {
    Split split{parent};
    if (const MaybeError error = split.find_members(color, key)) return *error;
    Origin origin = parent.control().attribution().derive(split.name(color), split.members_);
    // All ranks of the parent count its splits alike.
    const Key of_split{parent.control().attribution().context(), ++parent.splits};
    origin.context = siphash(of_split, Encoder{}.value(color).take());
    if (color < 0) {
      if (const auto offers = split.exchange({}); !offers) return offers.error();
      if (const MaybeError error = split.finish()) return *error;
      return CoreSlot{};
    }
    const auto exchange = [&](ByteView offer, const Config&) { return split.exchange(offer); };
    const auto on_exchanged = [&](Membership& child) { return split.on_exchanged(child); };
    const auto on_failure = [&](RelatedComms& child, const Error& error) {
      return split.first_cause(child, error);
    };
    Result<CoreSlot> child = join_child(parent, split.members_, exchange,
                                        {.split_of = &parent,
                                         .on_exchanged = on_exchanged,
                                         .origin = std::move(origin),
                                         .on_failure = on_failure});
    (void)split.finish();
    if (child) (*child)->membership.related_comms.activate();
    return child;
  }

 private:
  /// What each rank tells the others beside its PeerInfo.
  struct Offer {
    Bytes peer_info;
    bool can_keep_sockets = false;
    std::vector<SpareLink::Id> spare_links{};

    void serialize(Archive& archive) { archive(peer_info, can_keep_sockets, spare_links); }
  };

  /// How many live splits may keep a socket for each link.
  static constexpr long max_splits_with_sockets = 16;

  explicit Split(Core& parent) : parent_{parent} {}

  [[nodiscard]] std::string name(int color) const {
    const std::string place =
        call_site_text(parent_.task_location.file_name(), parent_.task_location.line());
    return text("the split with colour {}{}{}", color, place.empty() ? "" : " at ", place);
  }

  [[gnu::cold]] Error first_cause(RelatedComms& child, const Error& error) const {
    // If the parent has failed, that is why some rank never joined, and so is the real cause.
    if (const MaybeError failure = parent_.failure()) return *failure;
    if (error.code() != Errc::invalid_argument) {
      child.activate();
      child.record_failure(error);
    }
    return parent_.control().attribution().consequence(error, {});
  }

  MaybeError find_members(int color, int key) {
    const Result<Bytes> all = parent_.all_gather(Encoder{}.value(color).value(key).take());
    if (!all) return all.error();
    Decoder in{*all};
    std::vector<std::pair<int, int>> keyed;
    for (int rank = 0; rank < parent_.size(); ++rank) {
      const bool member = in.value<int>() == color && color >= 0;
      const int order = in.value<int>();
      if (member) keyed.emplace_back(order, rank);
    }
    std::sort(keyed.begin(), keyed.end());
    for (const auto& [order, rank] : keyed) members_.push_back(rank);
    return {};
  }

  /// Returns each member's `own`, and sets `flag` to whether all ranks of the parent have set it.
  Result<std::vector<Bytes>> all_gather(ByteView own, bool& flag) const {
    const Result<Bytes> heads = parent_.all_gather(pack(own.size(), std::exchange(flag, false)));
    if (!heads) return heads.error();
    std::size_t longest = 0;
    bool all_set = true;
    for (Decoder in{*heads}; !in.finished();) {
      longest = max(longest, in.value<std::size_t>());
      all_set = in.value<std::uint8_t>() != 0 && all_set;
    }

    Bytes padded = Encoder{}.bytes(own).take();
    padded.resize(padded.size() + longest - own.size());
    const Result<Bytes> all = parent_.all_gather(padded);
    if (!all) return all.error();
    flag = all_set;
    std::vector<Bytes> entries;
    entries.reserve(members_.size());
    for (const int rank : members_) {
      entries.push_back(copy_bytes(
          Decoder{ByteView{*all}.subspan(static_cast<std::size_t>(rank) * padded.size())}.bytes()));
    }
    return entries;
  }

  /// Returns whether this rank could skip the agreements. Kernels need the second, and so does the
  /// comparison of the ranks' executables, unless the parent has found them all equal.
  [[nodiscard]] bool is_ready_to_skip() const {
    if (parent_.device || !parent_.compares_types) return false;
    if (members_.empty()) return true;
    ControlPlane& control = parent_.control();
    bool is_connected = true;
    control.loop().run_now([&] {
      for (const int neighbour : neighbours(index_of(members_, parent_.rank()), count_of(members_)))
        is_connected = is_connected && control.shares_connection(item(members_, neighbour));
    });
    return is_connected;
  }

  [[nodiscard]] bool can_keep_sockets() const {
    const long splits = parent_.membership.family->socket_allowance.use_count() - 1;
    // Each pair of ranks has about four links, and the program may have half of the descriptors.
    return splits < max_splits_with_sockets &&
           8 * static_cast<std::size_t>(splits) * members_.size() <= resource_limit(RLIMIT_NOFILE);
  }

  [[nodiscard]] int job_rank(int rank) const {
    return parent_.control().attribution().job_rank(rank);
  }

  Result<std::vector<Bytes>> exchange(ByteView peer_info) {
    spare_links_ = parent_.membership.family->spare_links.take_if([this](const SpareLink& link) {
      return find_in(members_, [&](int rank) { return job_rank(rank) == link.id.peer; }) != nullptr;
    });
    Offer own{copy_bytes(peer_info), can_keep_sockets()};
    for (const SpareLink& link : spare_links_) own.spare_links.push_back(link.id);
    must_meet_ = is_ready_to_skip();
    Result<std::vector<Bytes>> entries = all_gather(pack(own), must_meet_);
    if (!entries) return entries;
    for (int member = 0; member < count_of(members_); ++member) {
      Decoder in{item(*entries, member)};
      Offer offer;
      if (!unpack(in, offer)) offer = {};
      keeps_sockets_ = keeps_sockets_ && offer.can_keep_sockets;
      erase_where(spare_links_, [&](const SpareLink& link) {
        const SpareLink::Id other_end{link.id.context, link.id.channel, job_rank(parent_.rank())};
        return link.id.peer == job_rank(item(members_, member)) &&
               index_of(offer.spare_links, other_end) < 0;
      });
      item(*entries, member) = std::move(offer.peer_info);
    }
    return entries;
  }

  Agree on_exchanged(Membership& child) {
    child.saves_descriptors = !keeps_sockets_;
    if (keeps_sockets_) {
      child.socket_allowance = child.family->socket_allowance;
      for (SpareLink& link : spare_links_) {
        link.reset();
        child.spare_links.add(std::move(link));
      }
    }
    if (!must_meet_) return {};
    return [this, &child](std::uint64_t flags, Agreement::PerRankBytes& gathered) {
      Result<std::uint64_t> agreed = meet(flags, gathered);
      // The error's ranks are the parent's.
      if (!agreed)
        child.control.fail_explained(child.control.attribution().consequence(agreed.error(), {}));
      return agreed;
    };
  }

  Result<std::uint64_t> meet(std::uint64_t flags, Agreement::PerRankBytes& gathered) {
    must_meet_ = false;
    Encoder own;
    own.value(flags);
    if (!gathered.empty()) own.raw(item(gathered, index_of(members_, parent_.rank())));
    const Result<std::vector<Bytes>> entries = all_gather(own.take(), must_meet_);
    if (!entries) return entries.error();
    for (int member = 0; member < count_of(gathered); ++member) {
      Decoder in{item(*entries, member)};
      flags &= in.value<std::uint64_t>();
      item(gathered, member) = copy_bytes(in.rest());
    }
    return flags;
  }

  /// Takes part in the meeting, with no flags, if this rank has no communicator to get it there.
  MaybeError finish() {
    if (!must_meet_) return {};
    Agreement::PerRankBytes nothing;
    const Result<std::uint64_t> agreed = meet(0, nothing);
    return agreed ? MaybeError{} : agreed.error();
  }

  Core& parent_;
  /// The parent's ranks that have this colour, in their new order.
  std::vector<int> members_;
  std::list<SpareLink> spare_links_;
  bool keeps_sockets_ = true;
  /// Whether all ranks of the parent are going to call `meet`.
  bool must_meet_ = false;
};

}  // namespace ccl::inline v1::detail
