// A transport of your own. This one joins threads through queues under a lock.

#include <array>
#include <ccl/ccl.hpp>
#include <cstring>
#include <deque>
#include <iostream>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

/// What the two ends of a link share: a queue each way.
struct Wire {
  struct alignas(ccl::Link::alignment) Block {
    std::array<std::byte, ccl::Link::alignment> bytes;
  };

  struct Packet {
    ccl::Envelope envelope;
    std::vector<Block> payload;
  };

  static std::vector<Block> room_for(std::size_t bytes) {
    return std::vector<Block>(bytes / sizeof(Block) + 1);
  }

  std::mutex mutex;
  std::array<std::deque<Packet>, 2> queues;
};

/// No member may block.
class QueueLink final : public ccl::Link {
 public:
  QueueLink(ccl::TransportContext& context, const ccl::LinkSpec& spec, std::shared_ptr<Wire> wire)
      : context_{context},
        peer_{spec.peer},
        wire_{std::move(wire)},
        out_{wire_->queues[context.rank() < peer_ ? 0 : 1]},
        in_{wire_->queues[context.rank() < peer_ ? 1 : 0]},
        scratch_{Wire::room_for(spec.largest_payload)} {}

  std::byte* reserve(std::size_t /*bytes*/) override {
    const std::lock_guard lock{wire_->mutex};
    return out_.size() < window ? scratch_.data()->bytes.data() : nullptr;
  }

  bool post(const ccl::Envelope& envelope, const std::byte* payload) override {
    Wire::Packet packet{envelope, Wire::room_for(envelope.payload_bytes)};
    if (envelope.payload_bytes != 0)
      std::memcpy(packet.payload.data(), payload, envelope.payload_bytes);
    const std::lock_guard lock{wire_->mutex};
    out_.push_back(std::move(packet));
    context_.wake(peer_);
    return true;
  }

  ccl::Message poll() override {
    const std::lock_guard lock{wire_->mutex};
    if (in_.empty()) return {};
    return {&in_.front().envelope, in_.front().payload.data()->bytes.data()};
  }

  void release() override {
    const std::lock_guard lock{wire_->mutex};
    in_.pop_front();
    context_.wake(peer_);
  }

  bool flush() override { return true; }

  /// There is no descriptor to sleep on: the peer calls `wake`.
  ccl::Wakeup arm(ccl::Need /*need*/) override { return {}; }

 private:
  ccl::TransportContext& context_;
  int peer_;
  std::shared_ptr<Wire> wire_;
  std::deque<Wire::Packet>& out_;
  std::deque<Wire::Packet>& in_;
  std::vector<Wire::Block> scratch_;
};

struct Queues {
  static std::string name() { return "Queues"; }

  /// What peers need to know of this rank: nothing here.
  static ccl::Result<ccl::Bytes> open(ccl::TransportContext& /*context*/) { return ccl::Bytes{}; }

  static ccl::Reach reach(ccl::TransportContext& context, int peer, ccl::ByteView /*address*/) {
    if (context.peer(peer).process != context.self().process)
      return ccl::Reach::no("another process");
    return {.reached = true, .transport = name(), .reason = "same process", .in_memory = true};
  }

  static ccl::Result<std::unique_ptr<ccl::Link>> connect(ccl::TransportContext& context,
                                                         const ccl::LinkSpec& spec,
                                                         ccl::ByteView /*address*/) {
    auto wire =
        context.share<Wire>(spec.peer, spec.channel, [] { return std::make_shared<Wire>(); });
    if (!wire) return wire.error();
    return std::unique_ptr<ccl::Link>{std::make_unique<QueueLink>(context, spec, *wire)};
  }
};

static_assert(ccl::Transport<Queues>);

int main() {
  bool correct = false;
  // It can stand alone, or before others in a stack, such as ccl::Stack<Queues, ccl::Tcp>.
  ccl::run_local<Queues>(3, [&](ccl::Communicator<Queues>& comm) {
    std::vector<int> values(100'000, comm.rank() + 1);
    comm.all_reduce(values, ccl::sum);
    const bool all_correct =
        comm.all_reduce(values == std::vector<int>(values.size(), 6), ccl::logical_and);
    if (comm.rank() != 0) return;
    correct = all_correct;
    std::cout << "sum " << values[0] << " by " << Queues::name()
              << (correct ? ", correct\n" : ", WRONG\n");
  });
  return correct ? 0 : 1;
}
