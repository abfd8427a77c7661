#pragma once

#include <ccl/detail/device/quick_work.hpp>

#include "ending.cuh"
#include "peer_connection.cuh"

// What the kernels for small calls share. Their time goes into instructions and round trips to the
// cache, so they set up all their messages at once, and each thread sees one word through them.
namespace ccl::inline v1::detail::kernels {

/// Reads and writes 0, 4 or 8 bytes of a user's buffer.
struct ByHalves {
  __device__ __forceinline__ static Word load(std::uintptr_t address, std::uint32_t bytes) {
    const auto* const halves = global<std::uint32_t>(reinterpret_cast<std::byte*>(address));
    return (bytes != 0 ? halves[0] : 0) | Word{bytes == 8 ? halves[1] : 0} << 32;
  }

  __device__ __forceinline__ static void store(std::uintptr_t address, std::uint32_t bytes,
                                               Word word) {
    auto* const halves = global<std::uint32_t>(reinterpret_cast<std::byte*>(address));
    if (bytes != 0) halves[0] = static_cast<std::uint32_t>(word);
    if (bytes == 8) halves[1] = static_cast<std::uint32_t>(word >> 32);
  }
};

/// Up to 8 bytes at any address. Loops keep the code short, and calls would spill registers.
struct ByBytes {
  __device__ __forceinline__ static Word load(std::uintptr_t address, std::uint32_t bytes) {
    const auto* const at = global<std::uint8_t>(reinterpret_cast<std::byte*>(address));
    Word word = 0;
#pragma unroll 1
    for (std::uint32_t i = 0; i < bytes; ++i) word |= Word{at[i]} << 8 * i;
    return word;
  }

  __device__ __forceinline__ static void store(std::uintptr_t address, std::uint32_t bytes,
                                               Word word) {
    auto* const at = global<std::uint8_t>(reinterpret_cast<std::byte*>(address));
#pragma unroll 1
    for (std::uint32_t i = 0; i < bytes; ++i) at[i] = static_cast<std::uint8_t>(word >> 8 * i);
  }
};

/// Whether a call has messages to a peer, and from it.
struct Traffic {
  bool out;
  bool in;
};

/// A block's queues, each of which carries `Hops` messages or none in each direction. The last warp
/// attends to them, and has no words unless the block is full.
template <int Hops>
class QuickChannel {
 public:
  __device__ __forceinline__ QuickChannel(const DeviceComm& own, const QuickWork& call)
      : device_comm{own},
        work{call},
        // Past the end of every part if the thread has no word.
        offset{threadIdx.x * sizeof(Word) < call.slice_bytes
                   ? blockIdx.x * call.slice_bytes + threadIdx.x * std::uint32_t{sizeof(Word)}
                   : call.part_bytes},
        peer_{static_cast<int>(threadIdx.x + 32 - blockDim.x)} {}

  /// Posts the headers. `traffic` takes a peer and the channel's ring. Like every wait, it returns
  /// false on all threads if the communicator has failed.
  template <class TrafficOf>
  __device__ __forceinline__ bool open(const TrafficOf& traffic) {
    return !__syncthreads_or(attends() && !open_queue(traffic));
  }

  __device__ __forceinline__ void send(int hop, int rank, std::uint32_t line, Word word) const {
    const Slot slot = shared().outgoing[hop][rank];
    store_line(slot.lines, line, word, slot.flag);
  }

  __device__ __forceinline__ Line look(int hop, int rank, std::uint32_t line) const {
    return load_line(shared().incoming[hop][rank].lines, line);
  }

  __device__ __forceinline__ bool has_arrived(int hop, int rank, const Line& line) const {
    return line.has(shared().incoming[hop][rank].flag);
  }

  /// Returns once `poll` has stopped naming a rank that it waits for, on all threads. If this is
  /// the `first` wait of its hop, that hop's signatures have then been checked too.
  template <class Poll>
  __device__ __forceinline__ bool receive(int hop, bool first, const Poll& poll) const {
    bool done = true;
    if (first && receives_) {
      if (hop > 0) connection().release();
      Header<4> header = make_header(shared().task.signature, 0);
      done = connection().template receive<false>(header);
      if (hop == 0) shared().weights[peer_] = header.words[header.weight];
    } else if (first && hop == 0 && peer_ == device_comm.rank) {
      device_comm.channels[blockIdx.x].calls = shared().task.signature.sequence;
    }
    for (WaitPolicy wait_policy; done;) {
      const int awaited = poll();
      if (awaited < 0) break;
      done = !wait_policy.is_exhausted(shared().task, awaited);
    }
    return !__syncthreads_or(!done);
  }

  /// Receives a word from each peer that `expects` one, loading from all at once.
  template <class Expects>
  __device__ __forceinline__ bool collect(int hop, const Expects& expects,
                                          Word (&words)[max_quick_ranks]) const {
    return receive(hop, true, [&] {
      Line lines[max_quick_ranks]{};
      each_peer([&](int rank) {
        if (expects(rank)) lines[rank] = look(hop, rank, threadIdx.x);
      });
      int awaited = -1;
      each_peer([&](int rank) {
        if (expects(rank) && !has_arrived(hop, rank, lines[rank])) awaited = rank;
      });
#pragma unroll
      for (int rank = 0; rank < max_quick_ranks; ++rank) words[rank] = lines[rank].word();
      return awaited;
    });
  }

  __device__ __forceinline__ void close() const {
    if (peer_ < 0) return;
    count_out(device_comm.extras->endings[collective_line]);
    if (receives_) connection().release();
  }

  __device__ __forceinline__ void fail() const {
    if (attends() && peer_ != device_comm.rank) connection().close();
    end_block(device_comm, collective_line, false,
              [&] { poison(work.output, {0, work.written_bytes}); });
  }

  __device__ __forceinline__ static Weight weight_of(int rank) { return shared().weights[rank]; }
  __device__ __forceinline__ static ShortRing ring() { return {shared().ring}; }

  /// How much exists of this thread's word, in a part that has `bytes`.
  __device__ __forceinline__ std::uint32_t word_bytes(std::uint32_t bytes) const {
    return offset < bytes ? min(bytes - offset, 8U) : 0;
  }

  /// Calls `use` with the way to reach the user's buffers.
  template <class Use>
  __device__ __forceinline__ void with_access(const Use& use) const {
    work.bytewise ? use(ByBytes{}) : use(ByHalves{});
  }

  /// Unrolled, so that arrays indexed by rank stay in registers.
  template <class Visit>
  __device__ __forceinline__ void each_rank(const Visit& visit) const {
#pragma unroll
    for (int rank = 0; rank < max_quick_ranks; ++rank) {
      if (rank > 0 && rank % 2 == 0 && rank >= device_comm.size) break;
      if (rank == 0 || rank < device_comm.size) visit(rank);
    }
  }

  template <class Visit>
  __device__ __forceinline__ void each_peer(const Visit& visit) const {
    each_rank([&](int rank) {
      if (rank != device_comm.rank) visit(rank);
    });
  }

  const DeviceComm& device_comm;
  const QuickWork& work;
  /// Of this thread's word within a part.
  std::uint32_t offset;

 private:
  struct alignas(16) Slot {
    std::byte* lines;
    std::uint32_t flag;
  };

  struct Shared {
    Queue queues[max_quick_ranks];
    Slot outgoing[Hops][max_quick_ranks];
    Slot incoming[Hops][max_quick_ranks];
    Weight weights[max_quick_ranks];
    Task task;
    std::uint32_t ring;
  };

  template <class TrafficOf>
  __device__ __forceinline__ bool open_queue(const TrafficOf& traffic_of) {
    const uint4 state = *reinterpret_cast<const uint4*>(&device_comm.channels[blockIdx.x]);
    const std::uint32_t calls = state.x;
    const bool failed = state.y != 0;
    Queue queue = load_queue(home());
    Signature call = work.signature;
    call.sequence = calls + 1;
    // All the attending threads store the same.
    shared().task = {device_comm.extras, call};
    shared().ring = state.z;
    shared().weights[peer_] = work.weight;
    const Traffic traffic =
        peer_ != device_comm.rank ? traffic_of(peer_, ShortRing{state.z}) : Traffic{};
    receives_ = traffic.in;
    PeerConnection connection{device_comm, queue, home(), shared().task, peer_};
    const bool ready = !failed && (!traffic.out || connection.reserve(Hops));
#pragma unroll
    for (int hop = 0; hop < Hops; ++hop) {
      shared().outgoing[hop][peer_] = {connection.outgoing_payload(true),
                                       connection.outgoing_flag()};
      shared().incoming[hop][peer_] = {connection.incoming_payload(true),
                                       connection.incoming_flag()};
      if (ready && traffic.out) connection.post(make_header(call, hop == 0 ? work.weight : 0));
      ++queue.received;
    }
    queue.received -= Hops;
    shared().queues[peer_] = queue;
    return ready;
  }

  __device__ __forceinline__ bool attends() const { return peer_ >= 0 && peer_ < device_comm.size; }

  __device__ __forceinline__ Queue& home() const {
    return device_comm.queues[blockIdx.x * device_comm.size + peer_];
  }

  __device__ __forceinline__ PeerConnection connection() const {
    return {device_comm, shared().queues[peer_], home(), shared().task, peer_};
  }

  __device__ __forceinline__ static Shared& shared() { return shared_variable<Shared>(); }

  int peer_;
  bool receives_ = false;
};

}  // namespace ccl::inline v1::detail::kernels
