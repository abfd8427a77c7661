#pragma once

#include <cstddef>
#include <vector>

#include "collectives.hpp"

namespace bench {

/// This rank, the number of ranks, and the root of a call.
struct Position {
  int rank;
  int ranks;
  int root;

  [[nodiscard]] int next() const { return (rank + 1) % ranks; }
  [[nodiscard]] int previous() const { return (rank + ranks - 1) % ranks; }
};

/// A range of elements.
struct Extent {
  std::size_t offset = 0;
  std::size_t count = 0;
};

/// A range of the output, and where its values come from.
struct Piece {
  Extent extent;
  /// See `Pattern::Part`.
  int source;
  std::size_t first;
};

/// A rank's buffers for one call.
struct Layout {
  /// The offsets apply in place, where both buffers are parts of one.
  Extent in{};
  Extent out{};
  /// The count that the table shows: the whole message or, where it is divided, a rank's mean part.
  std::size_t reported_count = 0;
  /// The counts of the `_v` collectives.
  std::vector<std::size_t> counts{};
  /// It is empty on a rank that gets no result.
  std::vector<Piece> expected{};
};

/// `bytes` is the most that the larger buffer may have.
Layout lay_out(Kind kind, std::size_t bytes, std::size_t element_size, Position place);

}  // namespace bench
