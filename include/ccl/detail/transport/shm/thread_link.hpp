#pragma once

#include <memory>
#include <utility>

#include "../../os/mapping.hpp"
#include "../link_alarm.hpp"
#include "slot_link.hpp"

namespace ccl::inline v1::detail {

/// A link between two ranks of one process, or from a rank to itself.
class ThreadLink final : public SlotLink {
 public:
  static Result<std::unique_ptr<Link>> connect(TransportContext& context, const LinkSpec& spec,
                                               std::uint32_t first_count = 0) {
    const auto allocate = [&]() -> Result<std::shared_ptr<Mapping>> {
      Result<Mapping> memory = Mapping::anonymous(memory_needed(spec));
      if (!memory) return memory.error();
      return std::make_shared<Mapping>(std::move(*memory));
    };
    auto memory = spec.peer == context.rank()
                      ? allocate()
                      : context.share<Mapping>(spec.peer, spec.channel, allocate);
    if (!memory) return memory.error();
    return std::unique_ptr<Link>{
        std::make_unique<ThreadLink>(context, spec, std::move(*memory), first_count)};
  }

  ThreadLink(TransportContext& context, const LinkSpec& spec, std::shared_ptr<Mapping> memory,
             std::uint32_t first_count)
      : SlotLink{spec, first_count},
        context_{context},
        peer_{spec.peer},
        memory_{std::move(memory)},
        errors_{context, spec.peer} {
    attach(memory_->data(), context.rank() < peer_ ? 0 : 1, context.rank() > peer_ ? 0 : 1);
  }
  ~ThreadLink() override { set_closed_flag(); }

  bool flush() override { return true; }

  Wakeup arm(Need need) override {
    set_sleep_flag(need);
    // A peer that left without creating its end of the link has not set the closed flag.
    if (context_.has_left(peer_) ? would_block(*this, need) : closed_by_peer(need))
      errors_.peer_closed();
    return {};
  }

 private:
  void wake_peer() override { context_.wake(peer_); }

  TransportContext& context_;
  int peer_;
  std::shared_ptr<Mapping> memory_;
  LinkAlarm errors_;
};

}  // namespace ccl::inline v1::detail
