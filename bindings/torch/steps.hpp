#pragma once

#include <optional>
#include <vector>

#include "calls.hpp"
#include "generator.hpp"
#include "view.hpp"

// Turns PyTorch's calls into ccl's. ccl takes contiguous buffers, so lists of tensors and strided
// tensors are staged: copied through a buffer of bounded size, one chunk at a time. The calls that
// a rank makes never depend on its own layout, since the other ranks may have different ones.
namespace ccl_torch {

/// The input and the output each have a part for each rank, a single part, or none.
struct Collective {
  Signature signature;
  std::vector<View> in;
  std::vector<View> out;
};

/// The work that one call of PyTorch's needs.
struct Steps {
  /// Each request must be done before the next is asked for.
  Generator<ccl::Request> requests;
  /// It is empty for a collective.
  std::optional<Endpoint> endpoint;
  /// Whether ccl's own ordering of calls is too little, since there are several requests or a
  /// collective is staged.
  bool exclusive = true;
};

/// `shared` and the tensors must outlive the steps.
Steps steps_of(SharedCommunicator& shared, Collective collective);
Steps steps_of(SharedCommunicator& shared, Generator<Collective> collectives);
Steps steps_of(SharedCommunicator& shared, Endpoint endpoint, ccl::DataType type, View message);

}  // namespace ccl_torch
