#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "../../util/lists.hpp"
#include "loopback.hpp"

namespace ccl::inline v1::detail {

/// The memory that a rank has registered, for its links to look up. Any thread.
class MemoryRegistry {
 public:
  struct Keys {
    std::uint32_t local;
    std::uint32_t remote;
    bool on_device;
  };

  /// Device memory is accepted only if every port passes a test of it.
  [[gnu::cold]] Result<std::shared_ptr<void>> add(const VerbsPorts& ports, const Memory& memory) {
    auto entry = std::make_shared<Entry>(Entry{memory.bytes, memory.on_device, ports, {}});
    for (const auto& port : ports) {
      Result<MemoryRegion> region = port->pin(memory);
      if (!region) return region.error();
      const KeyedAddress start{reinterpret_cast<std::uintptr_t>(memory.bytes.data()),
                               (*region)->rkey};
      entry->regions.push_back(std::move(*region));
      if (!memory.on_device) continue;
      Result<Loopback> loopback = Loopback::create(port);
      if (!loopback) return loopback.error();
      if (MaybeError error = loopback->test(start)) return *error;
    }
    const std::lock_guard lock{mutex_};
    std::erase_if(entries_, [](const auto& known) { return known.expired(); });
    entries_.emplace_back(entry);
    return std::shared_ptr<void>{std::move(entry)};
  }

  /// Empty unless all of `bytes` is registered with the port.
  std::optional<Keys> find(const VerbsPort& port, ByteView bytes) {
    const auto address = [](ByteView view) {
      return reinterpret_cast<std::uintptr_t>(view.data());
    };
    const std::lock_guard lock{mutex_};
    for (const auto& known : entries_) {
      const std::shared_ptr<const Entry> entry = known.lock();
      if (!entry || address(bytes) < address(entry->bytes) ||
          address(bytes) + bytes.size() > address(entry->bytes) + entry->bytes.size()) {
        continue;
      }
      for (const MemoryRegion& region : entry->regions) {
        if (region->pd == port.domain.get())
          return Keys{region->lkey, region->rkey, entry->on_device};
      }
    }
    return {};
  }

 private:
  struct Entry {
    ByteView bytes;
    bool on_device;
    VerbsPorts ports;
    std::vector<MemoryRegion> regions;
  };

  std::mutex mutex_;
  std::vector<std::weak_ptr<const Entry>> entries_;
};

}  // namespace ccl::inline v1::detail
