#pragma once

#include <array>
#include <list>
#include <mutex>

#include "../os/mapping.hpp"
#include "../util/function.hpp"
#include "../util/search.hpp"

namespace ccl::inline v1::detail {

/// One end of a shared-memory link whose split has been destroyed. A later split uses it again if
/// both ranks offer it, which proves that neither still touches the memory.
struct SpareLink {
  struct Id {
    std::uint64_t context;  ///< That of the split which has used it last.
    std::uint32_t channel;
    int peer;  ///< Its job rank.

    friend bool operator==(const Id&, const Id&) = default;
  };

  Id id;
  /// The sizes that determine what lies where in the memory.
  std::array<std::size_t, 2> layout;
  Descriptor socket;
  Mapping memory;
  /// Undoes what this end has written, and discards what it has been sent.
  Function<void()> reset;
};

/// A few spare links. Any thread may use this object.
class SpareLinks {
 public:
  [[gnu::cold]] void add(SpareLink&& link) {
    const std::lock_guard lock{mutex_};
    erase_where(links_, [&](const SpareLink& old) {
      return old.id.peer == link.id.peer && old.id.channel == link.id.channel;
    });
    if (links_.size() == max_links) links_.pop_front();
    links_.push_back(std::move(link));
  }

  [[gnu::cold]] std::list<SpareLink> take_if(const Function<bool(const SpareLink&)>& test) {
    const std::lock_guard lock{mutex_};
    std::list<SpareLink> taken;
    for (auto link = links_.begin(); link != links_.end();) {
      const auto current = link++;
      if (test(*current)) taken.splice(taken.end(), links_, current);
    }
    return taken;
  }

 private:
  static constexpr std::size_t max_links = 16;

  std::mutex mutex_;
  std::list<SpareLink> links_;  ///< Oldest first.
};

}  // namespace ccl::inline v1::detail
