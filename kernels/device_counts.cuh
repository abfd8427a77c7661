#pragma once

#include <ccl/detail/device/kernel_set.hpp>

#include "prims/step_loop.cuh"

// The start of an all_to_all_v whose counts are in device memory. Each block swaps the counts with
// its peers by itself, so blocks never wait for each other. It then knows what the host would have
// planned, and runs the usual schedule.
namespace ccl::inline v1::detail::kernels {

template <class Row>
inline constexpr bool serves<DeviceCounts, Row> = std::is_same_v<Row, DirectAllToAll>;

class CountExchange {
 public:
  CCL_DEVICE CountExchange(const Channel& channel, const Work& work, const DeviceCounts& counts)
      : channel_{channel}, work_{work}, counts_{counts} {}

  /// All threads call it. It returns false if the counts do not fit or a wait was aborted.
  CCL_DEVICE bool run() const {
    return !__syncthreads_or(Channel::is_connection_thread() && !plan());
  }

  /// The call with its parts and slices, once `run` has succeeded.
  CCL_DEVICE static const Work& planned() { return shared().work; }

  /// A failed call writes zeros, so that a kernel which follows it stays within its buffers.
  CCL_DEVICE void write_counts(bool ok) const {
    if (blockIdx.x != 0) return;
    for (int peer = static_cast<int>(threadIdx.x); peer < size(); peer += blockDim.x) {
      const std::uint64_t count = ok ? parts()[size() + peer].bytes / element_size() : 0;
      if (counts_.output.count_size == sizeof count) {
        reinterpret_cast<std::uint64_t*>(counts_.output.address)[peer] = count;
      } else {
        reinterpret_cast<std::uint32_t*>(counts_.output.address)[peer] =
            static_cast<std::uint32_t>(count);
      }
    }
  }

 private:
  /// A header's last word has a part's size, and above that the slice which its sender would like.
  static constexpr int slice_shift = 48;
  static constexpr std::uint64_t granule = 512;

  struct Shared {
    Work work;
    Extent parts[2 * max_cached_ranks];
    /// In granules, the longest slice that each connection thread's peers would like.
    std::uint32_t slices[warp_size];
  };

  struct Sizes {
    std::uint64_t total = 0;
    std::uint64_t largest = 0;
  };

  CCL_DEVICE bool plan() const {
    Extent* const sent = parts();
    Extent* const received = sent + size();
    for (int peer = lane(); peer < size(); peer += warp_size)
      sent[peer].bytes = min(read_count(peer), counts_.input_capacity + 1) * element_size();
    const Sizes input = pack(sent);
    if (input.total > counts_.input_capacity * element_size())
      return refuse(FaultKind::input_too_small, input.total, counts_.input_capacity);

    // Short parts are spread over all blocks. The ranks take the longest slice that any would like.
    const auto channels = static_cast<std::uint64_t>(work_.slicing.channels);
    const std::uint64_t wanted =
        min(divide_up(input.largest, channels * granule), work_.slicing.slice_bytes / granule);
    if (warp_any(!post_sizes(sent, wanted) || !receive_sizes(received, wanted))) return false;
    const Sizes output = pack(received);
    if (output.total > counts_.output_capacity * element_size())
      return refuse(FaultKind::output_too_small, output.total, counts_.output_capacity);

    if (lane() != 0) return true;
    std::uint32_t slice = 1;
    for (const std::uint32_t other : shared().slices) slice = max(slice, other);
    shared().work = work_;
    Slicing& slicing = shared().work.slicing;
    slicing.table = sent;
    slicing.slice_bytes = slice * granule;
    slicing.rounds = static_cast<std::int64_t>(divide_up(
        max<std::uint64_t>(max(input.largest, output.largest), 1), slicing.slice_bytes * channels));
    return true;
  }

  /// A negative count becomes a huge one.
  CCL_DEVICE std::uint64_t read_count(int peer) const {
    const CountArray& array = counts_.input;
    if (array.count_size == sizeof(std::uint64_t))
      return reinterpret_cast<const std::uint64_t*>(array.address)[peer];
    const std::int32_t count = reinterpret_cast<const std::int32_t*>(array.address)[peer];
    return array.is_signed ? static_cast<std::uint64_t>(count) : static_cast<std::uint32_t>(count);
  }

  /// Puts the parts end to end, once the warp has written their sizes.
  CCL_DEVICE Sizes pack(Extent* list) const {
    sync_warp();
    Sizes sizes;
    for (int peer = 0; peer < size(); ++peer) {
      if (peer % warp_size == lane()) list[peer].offset = sizes.total;
      sizes.total += list[peer].bytes;
      sizes.largest = max(sizes.largest, list[peer].bytes);
    }
    return sizes;
  }

  CCL_DEVICE bool post_sizes(const Extent* sent, std::uint64_t wanted) const {
    for (int peer = lane(); peer < size(); peer += warp_size) {
      if (peer == channel_.comm.rank) continue;
      PeerConnection connection = channel_.connect(peer);
      if (!connection.reserve()) return false;
      if (connection.is_proxied()) {
        connection.post_size(0, false);
        Channel::note_proxied_send(peer);
      }
      connection.post(
          make_header(channel_.signature(work_), sent[peer].bytes | wanted << slice_shift));
    }
    return true;
  }

  CCL_DEVICE bool receive_sizes(Extent* received, std::uint64_t wanted) const {
    for (int peer = lane(); peer < size(); peer += warp_size) {
      Header<> header = make_header(channel_.signature(work_), parts()[peer].bytes);
      if (peer != channel_.comm.rank) {
        PeerConnection connection = channel_.connect(peer);
        if (!connection.receive<false>(header)) return false;
        connection.release().send();
      }
      received[peer].bytes = header.weight() % (Word{1} << slice_shift);
      wanted = max(wanted, header.weight() >> slice_shift);
    }
    shared().slices[lane()] = static_cast<std::uint32_t>(wanted);
    return true;
  }

  /// Every block finds the same, and the first knows the call's number.
  CCL_DEVICE bool refuse(FaultKind kind, std::uint64_t bytes, std::uint64_t capacity) const {
    if (blockIdx.x != 0 || lane() != 0) return false;
    Fault& fault = channel_.comm.extras->status_block->fault;
    fault.count = bytes / element_size();
    fault.capacity = capacity;
    report(workspace().context, kind, channel_.comm.rank,
           same_bits<SignatureWords>(channel_.signature(work_)));
    return false;
  }

  /// With many ranks, the block's table is in device memory.
  CCL_DEVICE Extent* parts() const {
    if (size() <= max_cached_ranks) return shared().parts;
    return const_cast<Extent*>(work_.slicing.table) + 2 * size() * static_cast<int>(blockIdx.x);
  }

  CCL_DEVICE int size() const { return channel_.comm.size; }
  CCL_DEVICE std::uint64_t element_size() const { return work_.signature.element_size; }
  CCL_DEVICE static Shared& shared() { return shared_variable<Shared>(); }

  const Channel& channel_;
  const Work& work_;
  const DeviceCounts& counts_;
};

}  // namespace ccl::inline v1::detail::kernels
