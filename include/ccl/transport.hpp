#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "bytes.hpp"
#include "link.hpp"
#include "result.hpp"

namespace ccl::inline v1 {

class TransportContext;

namespace detail {

class SharedOutbox;
class SwapBuffers;
class WorkerPool;

/// Further parameters of ccl's own links through memory. Both ends get the same.
struct MemoryLinkSpec {
  /// How much memory each way may take, if more than it needs makes it faster.
  std::size_t preferred_buffer_bytes = 0;
  /// This rank's shared outbox, if the link should refer to payloads in it.
  SharedOutbox* outbox = nullptr;
  /// The threads that share long copies with the link's user, if there are any.
  WorkerPool* workers = nullptr;
  /// How many swap buffers the link's memory has for each end.
  std::size_t swap_buffers = 0;
  /// Whether the link carries host calls, whose waits end when the rank's doorbell rings.
  bool is_host_link = false;
  /// The swap buffers that the link shares with other links of this rank, if it does.
  SwapBuffers* common_swap = nullptr;
};

}  // namespace detail

/// A transport's verdict on a peer. Both ranks must come to the same one.
struct Reach {
  bool reached = false;
  /// The name of the transport that carries the data, or empty if none does.
  std::string transport{};
  /// Why it was chosen, or why the peer is out of reach.
  std::string reason{};
  /// Whether messages cost a few cache misses rather than a system call or a wire.
  bool in_memory = false;
  /// Whether the network card moves the data, so that a message takes microseconds and no system
  /// call.
  bool offloaded = false;
  /// Whether its links take the device memory that `register_memory` has accepted.
  bool takes_device_memory = false;

  /// Returns the verdict for a peer that is out of reach.
  static Reach no(std::string reason) { return {.reason = std::move(reason)}; }
};

/// Describes the link that `connect` is to make.
struct LinkSpec {
  int peer = 0;
  /// Tells apart the links between one pair of ranks.
  std::uint32_t channel = 0;
  /// No message will have more bytes than this.
  std::size_t largest_payload = 0;
  /// The NICs that the plan gives this end, or none if any will do.
  std::vector<std::string> nics{};
  /// Memory that the peer may `put` into. Both ends give equally much, or none. It is on the device
  /// only if `register_memory` has accepted that.
  std::span<std::byte> landing{};
  /// Not part of the interface. A transport that wraps another passes it on.
  detail::MemoryLinkSpec internal{};
  /// Whether the link may be polled for a message that never comes. Both ends get the same.
  bool may_never_receive = false;
  /// If it is set, larger payloads are `put` where that is possible, from memory that was
  /// registered together with the landing. It is at most `largest_payload`, and both ends get the
  /// same.
  std::optional<std::size_t> largest_posted{};
};

/// Memory that links will `lend` from or `put` into.
struct Memory {
  ByteView bytes{};
  /// If any NIC is named, only those need to reach it.
  std::vector<std::string> nics{};
  bool is_landing = false;
  bool on_device = false;
  /// A dma-buf descriptor for device memory, or -1 if there is none.
  int dma_buf = -1;
};

/// A way to join pairs of ranks. A communicator owns one, and calls:
/// - `open` before the ranks meet. What it returns is given to the others as `address`.
/// - `reach` for each peer, after they have met. It may be asked again, and must answer the same.
/// - `connect` on both ranks when they first need a link, not necessarily at the same time. It
///   returns at once; the link finishes connecting in `Link::flush`.
///
/// It may also have:
/// - `std::vector<std::string> nics(TransportContext&)`, which names the network interfaces or RDMA
///   devices that it can use. The plan then picks among those.
/// - `static bool reaches_all(const TransportContext&)`, which is asked after `open` and must be
///   the same on all ranks. If it is true, the later members of a stack are never called.
/// - `Result<std::shared_ptr<void>> register_memory(TransportContext&, const Memory&)`. The memory
///   stays registered while the result lives, which may be longer than the transport.
///
/// It takes one call at a time, but its links may be in use on other threads meanwhile.
/// The context outlives the transport, and the transport its links.
template <class T>
concept Transport =
    std::default_initializable<T> && requires(T transport, TransportContext& context, int peer,
                                              ByteView address, const LinkSpec& spec) {
      { T::name() } -> std::convertible_to<std::string>;
      { transport.open(context) } -> std::same_as<Result<Bytes>>;
      { transport.reach(context, peer, address) } -> std::same_as<Reach>;
      { transport.connect(context, spec, address) } -> std::same_as<Result<std::unique_ptr<Link>>>;
    };

}  // namespace ccl::inline v1
