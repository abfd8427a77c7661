#pragma once

#include <ccl/ccl.hpp>

#include "conjugate_gradient.hpp"

namespace solver {

/// All the communication that the solver needs.
struct Ranks {
  ccl::Communicator<>& comm;

  /// Swaps the strip's outer rows with the neighbours'. Until the request is done, the caller may
  /// read the strip's own rows, but must not change them or use the halo.
  ccl::Request start_halo_exchange(Strip& strip) const {
    const int rank = comm.rank();
    const auto swap_rows = [&] {
      if (rank > 0) {
        comm.recv(strip.row(0), rank - 1);
        comm.send(strip.row(1), rank - 1);
      }
      if (rank + 1 < comm.size()) {
        comm.recv(strip.row(strip.rows + 1), rank + 1);
        comm.send(strip.row(strip.rows), rank + 1);
      }
    };
    return ccl::group(swap_rows, ccl::async);
  }

  [[nodiscard]] double sum(double value) const { return comm.all_reduce(value, ccl::sum); }
};

}  // namespace solver
