#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

#include "../../bytes.hpp"
#include "../../result.hpp"
#include "../util/codec.hpp"
#include "../util/deadline.hpp"
#include "../util/siphash.hpp"
#include "../util/text.hpp"
#include "call_site.hpp"

namespace ccl::inline v1::detail {

inline constexpr int max_rendezvous_ranks = 16384;
inline constexpr std::size_t max_rendezvous_offer = 8192;
inline constexpr std::size_t max_rendezvous_name = 256;
inline constexpr std::size_t max_withdrawal_text = 1024;
/// Holds any frame but the table.
inline constexpr std::size_t max_rendezvous_frame = max_rendezvous_offer + 4096;

/// How long joining may make no progress before that is worth a warning.
inline std::chrono::milliseconds quiet_time(std::chrono::milliseconds timeout) {
  constexpr std::chrono::milliseconds longest{30'000};
  return timeout.count() == 0 || timeout > 2 * longest ? longest : timeout / 2;
}

/// The one frame that a rank sends to the root.
struct JoinRequest {
  Key nonce{};  ///< Tells a rank that dials again from another that claims its number.
  std::uint64_t process = 0;
  std::uint64_t thread = 0;
  int rank = 0;
  int size = 0;
  std::chrono::milliseconds timeout{};
  std::string name{};
  std::string origin{};  ///< Host and process id, for messages.
  Bytes offer{};
  MaybeError withdrawal{};  ///< Why this rank cannot take part.
  CallSite site{};

  [[nodiscard, gnu::cold]] Bytes encode() const {
    Encoder out;
    out.value(nonce).value(process).value(thread).value(rank).value(size).value(timeout.count());
    out.string(name).string(origin).bytes(offer).value(
        static_cast<std::uint8_t>(withdrawal ? 1 : 0));
    if (withdrawal) out.error(*withdrawal);
    site.encode(out);
    return out.take();
  }

  [[gnu::cold]] static std::optional<JoinRequest> decode(ByteView frame) {
    Decoder in{frame};
    JoinRequest join{in.value<Key>(),
                     in.value<std::uint64_t>(),
                     in.value<std::uint64_t>(),
                     in.value<int>(),
                     in.value<int>(),
                     std::chrono::milliseconds{in.value<std::chrono::milliseconds::rep>()},
                     in.string(),
                     in.string()};
    const ByteView offered = in.bytes();
    join.offer = Bytes(offered.begin(), offered.end());
    if (in.value<std::uint8_t>() != 0) join.withdrawal = in.error();
    join.site = CallSite::decode(in);
    if (!in.finished() || join.rank < 0 || join.rank >= join.size ||
        join.size > max_rendezvous_ranks || join.timeout.count() < 0 ||
        join.name.size() > max_rendezvous_name || offered.size() > max_rendezvous_offer) {
      return std::nullopt;
    }
    return join;
  }
};

/// The first byte of a frame from the root.
enum class RootReply : std::uint8_t {
  wait = 1,   ///< Then a rank that lives in the root's process, or -1. More frames follow.
  come_back,  ///< Then the same. The root hangs up.
  table,      ///< Then every rank's offer.
  failure,    ///< Then the error.
  warning     ///< Then who is late. More frames follow.
};

[[gnu::cold]] inline Bytes status_reply(RootReply kind, int host) {
  return Encoder{}.value(kind).value(host).take();
}

[[gnu::cold]] inline Bytes failure_reply(const Error& error) {
  return Encoder{}.value(RootReply::failure).error(error).take();
}

[[gnu::cold]] inline Error used_up_error() {
  return invalid_argument("the ID is used up: each communicator needs a new one");
}

}  // namespace ccl::inline v1::detail
