#pragma once

#include "exit.cuh"
#include "ordered.cuh"
#include "primitives.cuh"

namespace ccl::inline v1::detail::kernels {

/// The LL protocol for calls of one round on at most `max_small_ranks`. Their time goes into
/// instructions and round trips to the cache. So all headers are posted at once, and each thread
/// keeps one word of each part in registers through all the steps. A thread loads all of its input
/// before it stores any output, so calls work in place.
///
/// A direct algorithm sends the same messages as under `LL`, so ranks may mix the two. A ring
/// aggregates each lap into one message, with a row of lines for each step, so that no slot needs
/// to be freed in between. The block's last warp serves the connections, and has no words unless
/// the block is full.
template <class Row, class Reduction>
class LLSmall {
 public:
  CCL_DEVICE LLSmall(const DeviceComm& comm, const Work& call, const Reduction& reduction)
      : work{call}, comm_{comm}, reduction_{reduction} {
    const auto slice_bytes = static_cast<std::uint32_t>(work.slicing.slice_bytes);
    const std::uint32_t in_slice = threadIdx.x * sizeof(Word);
    offset_ = blockIdx.x * slice_bytes + in_slice;
    if (in_slice >= slice_bytes || offset_ >= part_bytes()) offset_ = total();
  }

  /// Loads the input and posts the headers. Like every wait, it returns false on all threads if the
  /// communicator has failed.
  CCL_DEVICE bool begin() {
    int loaded_part = -1;
    if constexpr (!is_ring) {
      for_each_step_of(position(), [&](const Step& step) {
        if (step.load) loaded_part = step.part;
        holds_all_parts_ |= step.action == Action::scatter;
      });
    }
    if (holds_all_parts_) {
      load_all_parts();
    } else if (loaded_part >= 0) {
      inputs_[0] = is_bytewise() ? load<ByBytes>(loaded_part) : load<ByHalves>(loaded_part);
    }
    return !__syncthreads_or(is_connection_thread() && !post_headers());
  }

  /// A header-only step does nothing: `begin` posts all headers, and the first receive checks them.
  template <unsigned ShapeBits>
  CCL_DEVICE bool run(const Step& step) {
    if constexpr (ShapeBits == Shape::scatter)
      for_each_peer([&](int peer) { send(peer, bytes(peer), inputs_[peer]); });
    if constexpr (ShapeBits == Shape::gather) return gather();
    Word word = 0;
    if constexpr (ShapeBits & Shape::load)
      word = holds_all_parts_ ? select(inputs_, step.part) : inputs_[0];
    if constexpr (ShapeBits & Shape::recv) {
      if (!receive_step(step, ShapeBits & Shape::load, word)) return false;
    }
    if constexpr (ShapeBits & Shape::send) send(step.to, bytes(step.part), word);
    if constexpr (ShapeBits & Shape::store)
      is_bytewise() ? store<ByBytes>(step.part, word) : store<ByHalves>(step.part, word);
    return true;
  }

  /// A rank that has only sent must still check the header that it receives.
  CCL_DEVICE bool check_headers() {
    return has_received_ || receive([] { return -1; });
  }

  CCL_DEVICE void end(bool ok) const {
    if (!ok) {
      if (is_connection_thread() && peer_ != comm_.rank) connection().close();
      return exit_block(comm_, collective_queue_set, false, &work, 1);
    }
    if (peer_ < 0) return;
    count_block_exit(comm_.exits[collective_queue_set]);
    if (peer_sends_) connection().release().send();
  }

  CCL_DEVICE static bool next_pass(int /*last_lag*/) { return false; }

  /// A direct schedule needs the ring only for its header-only steps, which `run` skips.
  CCL_DEVICE Position position() const {
    if constexpr (!is_ring) return {.rank = comm_.rank, .size = comm_.size};
    return {comm_.rank,        comm_.size,   shared().ring, shared().ring_position,
            shared().previous, shared().next};
  }

  const Work& work;

 private:
  using RankWords = Word[max_small_ranks];

  static constexpr bool is_ring = Row::links == Links::rings;
  static constexpr bool reduces_all_ranks =
      !is_ring && (Reduces<Reduction> || Row::collective == Collective::all_reduce);
  /// Whether the algorithm cuts the buffer into parts, of which the last may be short or empty.
  static constexpr bool cuts_buffer = Row::parts(max_small_ranks) > 1;
  /// Each queue that is used at all carries this many messages.
  static constexpr int messages = is_ring ? 2 : Row::hops;

  struct alignas(16) Slot {
    std::byte* lines;
    std::uint32_t flag;
  };

  struct Shared {
    Queue queues[max_small_ranks];
    Slot outgoing[messages][max_small_ranks];
    Slot incoming[messages][max_small_ranks];
    Weight weights[max_small_ranks];
    WaitContext context;
    int ring[max_small_ranks];
    int ring_position, previous, next;
  };

  /// Visits the steps of a direct schedule, or the first two of a ring, which name both neighbours.
  template <class Visit>
  CCL_DEVICE void for_each_step_of(const Position& me, const Visit& visit) const {
    const auto entry = [&](int index) { return Row::at(me, work.schedule.root, index); };
    const int steps = is_ring ? 2 : entry(0).steps;
#pragma unroll
    for (int index = 0; index < max_small_direct_steps; ++index) {
      if (index < steps) visit(entry(index).step);
    }
  }

  CCL_DEVICE bool post_headers() {
    const ChannelState& state = comm_.channels[blockIdx.x];
    Position me = state.position;
    me.rank = comm_.rank;
    me.size = comm_.size;
    me.ring = state.ring;
    const bool failed = state.failed != 0;
    Signature call = work.signature;
    call.sequence = state.calls + 1;
    const int ring_member = state.ring[peer_];
    Queue queue = load_queue(global_queue());
    // Clearing what only other protocols use saves its loads and its registers.
    queue.simple_inbox = queue.simple_outbox = nullptr;
    queue.simple_slot_bytes = 0;
    queue.proxied = false;
    // All connection threads store the same values here.
    shared().context = {comm_.extras, call};
    if constexpr (is_ring) {
      shared().ring_position = me.ring_position;
      shared().previous = me.previous;
      shared().next = me.next;
      shared().ring[peer_] = ring_member;
    }
    shared().weights[peer_] = work.weight;
    bool sends = false;
    for_each_step_of(me, [&](const Step& step) {
      const auto names_peer = [&](const Peers& peers) {
        return peers.everyone() ? peer_ != comm_.rank : peers.index_of(peer_) >= 0;
      };
      sends |= names_peer(step.to);
      peer_sends_ |= names_peer(step.from);
    });
    PeerConnection connection{queue, global_queue(), shared().context, peer_};
    const bool ready = !failed && (!sends || connection.reserve(messages));
#pragma unroll
    for (int i = 0; i < messages; ++i) {
      shared().outgoing[i][peer_] = {connection.outgoing_payload(true), connection.outgoing_flag()};
      shared().incoming[i][peer_] = {connection.incoming_payload(true), connection.incoming_flag()};
      if (ready && sends) connection.post(make_header(call, i == 0 ? work.weight : 0));
      ++queue.received;
    }
    queue.received -= messages;
    shared().queues[peer_] = queue;
    return ready;
  }

  CCL_DEVICE void send(int peer, std::uint32_t count, Word word) const {
    if (count == 0) return;
    const Slot slot = shared().outgoing[message_][peer];
    store_line(slot.lines, line(), word, slot.flag);
  }

  CCL_DEVICE void send(const Peers& to, std::uint32_t count, Word word) const {
    if constexpr (!is_ring) {
      if (to.everyone()) return for_each_peer([&](int peer) { send(peer, count, word); });
    }
    send(to[0], count, word);
  }

  /// Waits until `poll` returns -1 on all threads, in place of a rank that it waits for. A
  /// message's header is checked before any of its data is used or passed on.
  template <class Poll>
  CCL_DEVICE bool receive(const Poll& poll) {
    bool ok = true;
    if (row_ == 0 && peer_sends_) {
      if (message_ > 0) connection().release().send();
      Header<> header = make_header(shared().context.signature, 0);
      ok = connection().template receive<false>(header);
      if (message_ == 0) shared().weights[peer_] = header.weight();
    } else if (row_ == 0 && message_ == 0 && peer_ == comm_.rank) {
      comm_.channels[blockIdx.x].calls = shared().context.signature.sequence;
    }
    for (WaitPolicy wait; ok;) {
      const int awaited = poll();
      if (awaited < 0) break;
      ok = !wait.should_abort(shared().context, awaited);
    }
    has_received_ = true;
    if (is_ring && ++row_ == comm_.size - 1) row_ = 0;
    if (messages > 1 && row_ == 0) ++message_;
    return !__syncthreads_or(!ok);
  }

  /// Receives a word from each peer whose `count_of` bytes is not 0, loading from all at once.
  template <class CountOf>
  CCL_DEVICE bool receive_all(const CountOf& count_of, RankWords& words) {
    return receive([&] {
      const Slot* const slots = shared().incoming[message_];
      Line lines[max_small_ranks]{};
      for_each_peer([&](int peer) {
        if (count_of(peer) != 0) lines[peer] = load_line(slots[peer].lines, line());
      });
      int awaited = -1;
      for_each_peer([&](int peer) {
        if (count_of(peer) != 0 && !lines[peer].has(slots[peer].flag)) awaited = peer;
      });
#pragma unroll
      for (int rank = 0; rank < max_small_ranks; ++rank) words[rank] = lines[rank].word();
      return awaited;
    });
  }

  /// Reduces `word`, this rank's input, with a word from every peer, in rank order. That is the
  /// only reduction in a direct algorithm. A barrier has no `Reduction`, and no bytes.
  CCL_DEVICE bool receive_step(const Step& step, bool /*loads*/, Word& word)
    requires(reduces_all_ranks)
  {
    invariant(step.from.everyone());
    const std::uint32_t count = bytes(step.part);
    RankWords words;
    if (!receive_all([&](int) { return count; }, words)) return false;
    if constexpr (is_ordered_reduction<Reduction>) {
      const auto word_of = [&](int rank) { return rank == comm_.rank ? word : words[rank]; };
      word = fold_small(reduction_, comm_.size, word_of, shared().weights, elements(count));
    } else if constexpr (Reduces<Reduction>) {
      Pack<Reduction, Word> totals;
      for_each_rank([&](int rank) {
        totals.add(reduction_, {rank == comm_.rank ? word : words[rank]}, shared().weights[rank],
                   rank == 0, elements(count));
      });
      word = totals.result(reduction_, step.finish).unit[0];
    }
    return true;
  }

  /// Receives a word from one peer. If the step `loads`, it is reduced with `word`.
  CCL_DEVICE bool receive_step(const Step& step, bool loads, Word& word)
    requires(!reduces_all_ranks)
  {
    const std::uint32_t count = bytes(step.part);
    const int peer = step.from[0];
    [[maybe_unused]] const Word own = word;
    [[maybe_unused]] const bool is_raw_input = !has_received_;
    const auto poll = [&] {
      if (count == 0) return -1;
      const Slot slot = shared().incoming[message_][peer];
      const Line got = load_line(slot.lines, line());
      word = got.word();
      return got.has(slot.flag) ? -1 : peer;
    };
    if (!receive(poll)) return false;
    if constexpr (Reduces<Reduction>) {
      if (!loads) return true;
      Pack<Reduction, Word> totals;
      totals.add(reduction_, {word}, is_raw_input ? shared().weights[peer] : 0, true,
                 elements(count));
      totals.add(reduction_, {own}, work.weight, false, elements(count));
      word = totals.result(reduction_, step.finish).unit[0];
    }
    return true;
  }

  CCL_DEVICE static int elements(std::uint32_t count) {
    return static_cast<int>(count / sizeof(typename Reduction::Value));
  }

  /// Returns `words[index]` without indexing, which would move the array out of the registers.
  CCL_DEVICE static Word select(const RankWords& words, int index) {
    Word word = words[0];
#pragma unroll
    for (int i = 1; i < max_small_ranks; ++i) word = i == index ? words[i] : word;
    return word;
  }

  /// Returns whether some word of the user's buffers does not lie in whole, aligned halves.
  CCL_DEVICE bool is_bytewise() const {
    return (static_cast<std::uint32_t>(work.input | work.output) | total() | part_bytes()) % 4 != 0;
  }
  template <class Access>
  CCL_DEVICE Word load(int part) const {
    return Access::load(work.input + offset(part), bytes(part));
  }
  template <class Access>
  CCL_DEVICE void store(int part, Word word) const {
    Access::store(work.output + offset(part), bytes(part), word);
  }

  CCL_DEVICE void load_all_parts() {
    if (!is_bytewise())
      return for_each_rank([&](int part) { inputs_[part] = load<ByHalves>(part); });
#pragma unroll 1
    for (int part = 0; part < comm_.size; ++part) {
      const Word word = load<ByBytes>(part);
#pragma unroll
      for (int i = 0; i < max_small_ranks; ++i) inputs_[i] = i == part ? word : inputs_[i];
    }
  }

  CCL_DEVICE bool gather() {
    RankWords words;
    if (!receive_all([&](int peer) { return bytes(peer); }, words)) return false;
    if (!is_bytewise()) {
      for_each_peer([&](int peer) { store<ByHalves>(peer, words[peer]); });
      return true;
    }
#pragma unroll 1
    for (int peer = 0; peer < comm_.size; ++peer) {
      if (peer != comm_.rank) store<ByBytes>(peer, select(words, peer));
    }
    return true;
  }

  /// Unrolls the loop, so that arrays indexed by rank stay in registers.
  template <class Visit>
  CCL_DEVICE void for_each_rank(const Visit& visit) const {
#pragma unroll
    for (int rank = 0; rank < max_small_ranks; ++rank) {
      if (rank > 0 && rank % 2 == 0 && rank >= comm_.size) break;
      if (rank == 0 || rank < comm_.size) visit(rank);
    }
  }

  template <class Visit>
  CCL_DEVICE void for_each_peer(const Visit& visit) const {
    for_each_rank([&](int rank) {
      if (rank != comm_.rank) visit(rank);
    });
  }

  CCL_DEVICE std::uint32_t total() const { return static_cast<std::uint32_t>(work.slicing.total); }
  CCL_DEVICE std::uint32_t part_bytes() const {
    return static_cast<std::uint32_t>(work.slicing.part_bytes);
  }
  /// Where this thread's word of a part lies in the buffers, and how many of its bytes exist.
  CCL_DEVICE std::uint32_t offset(int part) const { return part * part_bytes() + offset_; }
  CCL_DEVICE std::uint32_t bytes(int part) const {
    const std::uint32_t begin = cuts_buffer ? offset(part) : offset_;
    const std::uint32_t end = cuts_buffer ? total() : part_bytes();
    return begin < end ? min(end - begin, 8U) : 0;
  }
  /// The line of the current message that holds this thread's word.
  CCL_DEVICE std::uint32_t line() const {
    const auto slice_bytes = static_cast<std::uint32_t>(work.slicing.slice_bytes);
    return row_ * divide_up<std::uint32_t>(slice_bytes, sizeof(Word)) + threadIdx.x;
  }

  CCL_DEVICE bool is_connection_thread() const { return peer_ >= 0 && peer_ < comm_.size; }
  CCL_DEVICE Queue& global_queue() const {
    __builtin_assume(comm_.size <= max_small_ranks);
    return *comm_.queue(static_cast<int>(blockIdx.x), peer_);
  }
  CCL_DEVICE PeerConnection connection() const {
    return {shared().queues[peer_], global_queue(), shared().context, peer_};
  }
  CCL_DEVICE static Shared& shared() { return shared_variable<Shared>(); }

  const DeviceComm& comm_;
  const Reduction& reduction_;
  /// The offset of this thread's word within a part, or past all parts if it has none.
  std::uint32_t offset_;
  int peer_ = static_cast<int>(threadIdx.x + warp_size - blockDim.x);
  bool peer_sends_ = false;
  /// The input: a word of every part, or only the one that the schedule loads.
  bool holds_all_parts_ = is_ring;
  RankWords inputs_{};
  /// The message and its row that are sent and received next.
  int message_ = 0;
  int row_ = 0;
  bool has_received_ = false;
};

}  // namespace ccl::inline v1::detail::kernels
