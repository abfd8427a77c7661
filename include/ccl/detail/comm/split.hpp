#pragma once

#include "init.hpp"

namespace ccl::inline v1::detail {

/// `Communicator::split`. The ranks of each colour bootstrap through all-gathers on the parent, in
/// which all colours take part.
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
      return CoreSlot{};
    }
    const auto exchange = [&](ByteView offer, const Config&) { return split.exchange(offer); };
    const auto on_failure = [&](RelatedComms& child, const Error& error) {
      return split.first_cause(child, error);
    };
    Result<CoreSlot> child = join_child(
        parent, split.members_, exchange,
        {.split_of = &parent.membership, .origin = std::move(origin), .on_failure = on_failure});
    if (child) (*child)->membership.related_comms.activate();
    return child;
  }

 private:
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

  Result<std::vector<Bytes>> exchange(ByteView offer) const {
    const Result<Bytes> sizes = parent_.all_gather(Encoder{}.value(offer.size()).take());
    if (!sizes) return sizes.error();
    std::size_t longest = 0;
    for (Decoder in{*sizes}; !in.finished();) longest = max(longest, in.value<std::size_t>());

    Bytes padded = Encoder{}.bytes(offer).take();
    padded.resize(padded.size() + longest - offer.size());
    const Result<Bytes> all = parent_.all_gather(padded);
    if (!all) return all.error();
    std::vector<Bytes> offers;
    for (const int rank : members_) {
      const ByteView own =
          Decoder{ByteView{*all}.subspan(static_cast<std::size_t>(rank) * padded.size())}.bytes();
      offers.emplace_back(own.begin(), own.end());
    }
    return offers;
  }

  Core& parent_;
  /// The parent's ranks that have this colour, in their new order.
  std::vector<int> members_;
};

}  // namespace ccl::inline v1::detail
