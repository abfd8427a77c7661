#pragma once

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
    return std::unique_ptr<Link>{new ThreadLink{context, spec, std::move(*memory), first_count}};
  }

  ThreadLink(TransportContext& context, const LinkSpec& spec, std::shared_ptr<Mapping> memory,
             std::uint32_t first_count)
      : SlotLink{context, spec, first_count}, memory_{std::move(memory)} {
    attach(memory_->data());
  }
  ~ThreadLink() override { set_closed_flag(); }

  bool flush() override { return true; }

  Wakeup arm(Need need) override {
    // A peer that left without creating its end of the link has not set the closed flag.
    prepare_to_sleep(need, context().has_left(peer()));
    return {};
  }

 private:
  void wake_peer() override { context().wake(peer()); }

  std::shared_ptr<Mapping> memory_;
};

}  // namespace ccl::inline v1::detail
