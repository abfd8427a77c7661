#include "layout.hpp"

#include <algorithm>

#include "../common/pattern.hpp"

namespace bench {
namespace {

constexpr int every_rank = Pattern::Part::every_rank;

/// One for each rank.
using Counts = std::vector<std::size_t>;

/// Each part is a multiple of 16 bytes, as in nccl-tests, so that both programs time the same
/// calls.
Counts equal_parts(std::size_t bytes, std::size_t element_size, std::size_t ranks) {
  Counts counts(ranks, bytes / ranks / 16 * 16 / element_size);
  return counts;
}

/// The parts are in the ratio 1 : 2 : 3 and so on, at whatever alignment that gives.
Counts uneven_parts(std::size_t total, std::size_t ranks) {
  const auto start = [&](std::size_t i) { return total * i * (i + 1) / (ranks * (ranks + 1)); };
  Counts counts(ranks);
  for (std::size_t i = 0; i < ranks; ++i) counts[i] = start(i + 1) - start(i);
  return counts;
}

/// Returns what `rank` sends to each rank. Ranks i and j swap part i + j, so all send and receive
/// the same total, and the counts of input and output agree, which the in-place call needs.
Counts pairwise(Counts counts, int rank) {
  std::ranges::rotate(counts, counts.begin() + rank);
  return counts;
}

std::size_t offset_of(const Counts& counts, int rank) {
  std::size_t offset = 0;
  for (std::size_t i = 0; i < static_cast<std::size_t>(rank); ++i) offset += counts[i];
  return offset;
}

Extent part_of(const Counts& counts, int rank) {
  return {offset_of(counts, rank), counts[static_cast<std::size_t>(rank)]};
}

Layout undivided(std::size_t count, int source) {
  const Extent all{0, count};
  return {.in = all, .out = all, .reported_count = count, .expected = {{all, source, 0}}};
}

Layout divided(const Counts& counts, Position place) {
  const Extent all{0, offset_of(counts, place.ranks)};
  return {.in = all, .out = all, .reported_count = all.count / counts.size(), .counts = counts};
}

Layout gathered(const Counts& counts, Position place) {
  Layout layout = divided(counts, place);
  layout.in = part_of(counts, place.rank);
  for (int rank = 0; rank < place.ranks; ++rank) {
    layout.expected.push_back({part_of(counts, rank), rank, 0});
  }
  return layout;
}

Layout scattered(const Counts& counts, Position place, int source) {
  Layout layout = divided(counts, place);
  layout.out = part_of(counts, place.rank);
  layout.expected.push_back({{0, layout.out.count}, source, layout.out.offset});
  return layout;
}

Layout exchanged(const Counts& counts, Position place) {
  Layout layout = divided(pairwise(counts, place.rank), place);
  for (int rank = 0; rank < place.ranks; ++rank) {
    layout.expected.push_back(
        {part_of(layout.counts, rank), rank, offset_of(pairwise(counts, rank), place.rank)});
  }
  return layout;
}

Layout at_root_only(Layout layout, Position place) {
  if (place.rank != place.root) layout.expected.clear();
  return layout;
}

}  // namespace

Layout lay_out(Kind kind, std::size_t bytes, std::size_t element_size, Position place) {
  const auto ranks = static_cast<std::size_t>(place.ranks);
  const std::size_t count = bytes / element_size;
  const Counts equal = equal_parts(bytes, element_size, ranks);
  const Counts uneven = uneven_parts(count, ranks);
  switch (kind) {
    case Kind::all_reduce:
      return undivided(count, every_rank);
    case Kind::reduce:
      return at_root_only(undivided(count, every_rank), place);
    case Kind::broadcast:
      return undivided(count, place.root);
    case Kind::all_gather:
      return gathered(equal, place);
    case Kind::reduce_scatter:
      return scattered(equal, place, every_rank);
    case Kind::all_to_all:
      return exchanged(equal, place);
    case Kind::gather:
      return at_root_only(gathered(equal, place), place);
    case Kind::scatter:
      return scattered(equal, place, place.root);
    case Kind::all_gather_v:
      return gathered(uneven, place);
    case Kind::reduce_scatter_v:
      return scattered(uneven, place, every_rank);
    case Kind::all_to_all_v:
      return exchanged(uneven, place);
    case Kind::sendrecv:
      return undivided(count, place.previous());
    case Kind::barrier:
      break;
  }
  return {};
}

}  // namespace bench
