#pragma once

#include "algorithm.hpp"

// Point-to-point transfers. The peer takes the place of the root.
//
//   Send:  input --> peer          Receive:  peer --> output
namespace ccl::inline v1::detail {

CCL_HOST_DEVICE constexpr ScheduleEntry send_to(int peer, int part = 0) {
  return {1, {.to = Peers::of(peer), .part = part, .load = true}};
}

CCL_HOST_DEVICE constexpr ScheduleEntry receive_from(int peer, int part = 0) {
  return {1, {.from = Peers::of(peer), .part = part, .store = true}};
}

struct Send : AlgorithmDefaults {
  static constexpr const char* name = "direct";
  static constexpr Collective collective = Collective::transfer;
  static constexpr KernelFamily kernel = KernelFamily::sendrecv;
  static constexpr Links links = Links::all_pairs;
  static constexpr bool single_reduction = true;
  static constexpr bool overwrites_sent_input = false;

  CCL_HOST_DEVICE static constexpr ScheduleEntry at(const Position& /*at*/, int peer, int /*i*/) {
    return send_to(peer);
  }
  static constexpr Cost cost(const CostInput& in) { return {.part = in.bytes, .sent = in.bytes}; }
};

struct Receive : Send {
  CCL_HOST_DEVICE static constexpr ScheduleEntry at(const Position& /*at*/, int peer, int /*i*/) {
    return receive_from(peer);
  }
};

}  // namespace ccl::inline v1::detail
