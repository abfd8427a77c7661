#pragma once

#include <mutex>

#include "loopback.hpp"

namespace ccl::inline v1::detail {

/// The memory regions that a rank has registered, in which its links look up their keys. Any thread
/// may call it.
class MemoryRegistry {
 public:
  struct Keys {
    std::uint32_t lkey;
    std::uint32_t rkey;
    bool on_device;
  };

  /// Registers memory with every port, until the returned handle is destroyed. Device memory is
  /// accepted only if every port passes a loopback test of it.
  [[gnu::cold]] Result<std::shared_ptr<void>> add(const VerbsPorts& ports, const Memory& memory) {
    auto entry = std::make_shared<Entry>(Entry{memory.on_device, ports, {}});
    for (const auto& port : ports) {
      Result<MemoryRegion> mr = port->register_memory(memory);
      if (!mr) return mr.error();
      const RemoteAddress start{address_of(memory.bytes), (*mr)->rkey};
      entry->mrs.push_back(std::move(*mr));
      if (!memory.on_device) continue;
      Result<Loopback> loopback = Loopback::create(*port);
      if (!loopback) return loopback.error();
      if (MaybeError error = loopback->test(start)) return *error;
    }
    const std::lock_guard lock{mutex_};
    std::erase_if(entries_, [](const auto& known) { return known.entry.expired(); });
    entries_.push_back({memory.bytes, entry});
    return std::shared_ptr<void>{std::move(entry)};
  }

  /// Returns nothing unless all of `bytes` is registered with the port.
  std::optional<Keys> find(const VerbsPort& port, ByteView bytes) {
    const std::lock_guard lock{mutex_};
    for (const auto& known : entries_) {
      if (address_of(bytes) < address_of(known.bytes) ||
          address_of(bytes) + bytes.size() > address_of(known.bytes) + known.bytes.size()) {
        continue;
      }
      const std::shared_ptr<const Entry> entry = known.entry.lock();
      if (!entry) continue;
      for (const MemoryRegion& mr : entry->mrs) {
        if (mr->pd == port.pd.get()) return Keys{mr->lkey, mr->rkey, entry->on_device};
      }
    }
    return {};
  }

 private:
  struct Entry {
    bool on_device;
    VerbsPorts ports;
    std::vector<MemoryRegion> mrs;
  };

  /// Every message searches these, so the bounds are checked without locking the entry.
  struct Known {
    ByteView bytes;
    std::weak_ptr<const Entry> entry;
  };

  std::mutex mutex_;
  std::vector<Known> entries_;
};

}  // namespace ccl::inline v1::detail
