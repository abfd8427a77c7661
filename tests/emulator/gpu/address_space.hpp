#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <utility>

namespace ccl::emulator {

/// A range of addresses that CUDA knows.
struct Allocation {
  /// From cudaMalloc, cudaIpcOpenMemHandle, cuMemMap, or one of the ways to pin host memory.
  enum class Kind { malloc, ipc, mapped, pinned };

  Kind kind;
  std::uintptr_t begin;
  std::size_t bytes;
  int device;
  /// The file behind device memory, through which other processes map it.
  int file = -1;
  std::uint64_t id = 0;

  [[nodiscard]] bool contains(std::uintptr_t address, std::size_t count) const {
    return address >= begin && address + count <= begin + bytes;
  }
};

/// All allocations of the process, and which GPUs may access each.
class AddressSpace {
 public:
  /// It is never destroyed, since a communicator may outlive any static.
  static AddressSpace& get() {
    static AddressSpace& only = *new AddressSpace;
    return only;
  }

  /// `owner` is released when the allocation is removed.
  void add(Allocation allocation, std::shared_ptr<void> owner) {
    const std::lock_guard lock{mutex_};
    allocation.id = ++last_id_;
    entries_.emplace(allocation.begin, Entry{allocation, std::move(owner), {}});
  }

  /// Returns false if no allocation of that kind begins there.
  bool remove(std::uintptr_t begin, Allocation::Kind kind) {
    const std::lock_guard lock{mutex_};
    const auto entry = entries_.find(begin);
    if (entry == entries_.end() || entry->second.allocation.kind != kind) return false;
    entries_.erase(entry);
    return true;
  }

  void remove_all_of(int device) {
    const std::lock_guard lock{mutex_};
    std::erase_if(entries_, [&](auto& entry) { return entry.second.allocation.device == device; });
  }

  /// Returns false if the address is in no allocation.
  bool grant_access(std::uintptr_t address, int device) {
    const std::lock_guard lock{mutex_};
    Entry* const entry = entry_at(address);
    if (entry != nullptr) entry->granted.insert(device);
    return entry != nullptr;
  }

  /// Returns false if it was already enabled.
  bool enable_peer_access(int from, int to) {
    const std::lock_guard lock{mutex_};
    return peer_access_.emplace(from, to).second;
  }

  std::optional<Allocation> find(const void* address) {
    const std::lock_guard lock{mutex_};
    const Entry* const entry = entry_at(reinterpret_cast<std::uintptr_t>(address));
    return entry != nullptr ? std::optional{entry->allocation} : std::nullopt;
  }

  bool is_accessible(const Allocation& allocation, int device) {
    const std::lock_guard lock{mutex_};
    if (allocation.kind == Allocation::Kind::pinned) return true;
    if (allocation.kind == Allocation::Kind::malloc)
      return allocation.device == device || peer_access_.contains({device, allocation.device});
    return entries_.at(allocation.begin).granted.contains(device);
  }

  std::size_t bytes_in_use(int device) {
    const std::lock_guard lock{mutex_};
    std::size_t bytes = 0;
    for (const auto& [begin, entry] : entries_) {
      if (entry.allocation.kind != Allocation::Kind::pinned && entry.allocation.device == device)
        bytes += entry.allocation.bytes;
    }
    return bytes;
  }

 private:
  struct Entry {
    Allocation allocation;
    std::shared_ptr<void> owner;
    std::set<int> granted;
  };

  Entry* entry_at(std::uintptr_t address) {
    auto next = entries_.upper_bound(address);
    if (next == entries_.begin()) return nullptr;
    Entry& entry = (--next)->second;
    return entry.allocation.contains(address, 1) ? &entry : nullptr;
  }

  std::mutex mutex_;
  std::map<std::uintptr_t, Entry> entries_;
  std::set<std::pair<int, int>> peer_access_;
  std::uint64_t last_id_ = 0;
};

}  // namespace ccl::emulator
