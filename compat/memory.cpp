#include <cstddef>
#include <memory>
#include <span>

#include "group.hpp"

using compat::Comm;
using compat::guarded;
using compat::require;
using compat::required;

// What cudaMalloc gives is what ccl can share between processes.
ncclResult_t ncclMemAlloc(void** memory, size_t bytes) {
  return guarded(__func__, [&] {
    required(memory, "memory") = nullptr;
    compat::check_cuda(cudaMalloc(memory, bytes), "allocate device memory");
  });
}

ncclResult_t ncclMemFree(void* memory) {
  return guarded(__func__, [&] { compat::check_cuda(cudaFree(memory), "free device memory"); });
}

// The other ranks take no part in it, so it cannot map the buffer for them as a window does.
ncclResult_t ncclCommRegister(ncclComm_t comm, void* buffer, size_t bytes, void** handle) {
  return guarded(__func__, [&] {
    required(handle, "handle") = nullptr;
    require(buffer != nullptr, "the buffer is null");
    Comm::find(comm)->buffers.emplace(buffer, bytes);
    *handle = buffer;
  });
}

ncclResult_t ncclCommDeregister(ncclComm_t comm, void* handle) {
  return guarded(__func__, [&] {
    const std::shared_ptr<Comm> owner = Comm::find(comm);
    if (handle == nullptr) return;
    const auto entry = owner->buffers.find(handle);
    require(entry != owner->buffers.end(), "the buffer is not registered with this communicator");
    owner->buffers.erase(entry);
  });
}

ncclResult_t ncclCommWindowRegister(ncclComm_t comm, void* buffer, size_t bytes,
                                    ncclWindow_t* window, int /*flags*/) {
  return compat::grouped(__func__, [&] {
    required(window, "window") = nullptr;
    const std::shared_ptr<Comm> owner = Comm::find(comm);
    require(buffer != nullptr, "the buffer is null");
    const auto enter = [=, joined = owner->usable()] {
      const std::span memory{static_cast<std::byte*>(buffer), bytes};
      const auto made = std::make_shared<compat::Window>(
          compat::Window{buffer, joined->register_buffer(memory, compat::no_location)});
      *window =
          owner->windows.emplace(reinterpret_cast<ncclWindow_t>(made.get()), made).first->first;
    };
    return compat::submit(compat::Task{owner, enter});
  });
}

ncclResult_t ncclCommWindowDeregister(ncclComm_t comm, ncclWindow_t window) {
  return guarded(__func__, [&] {
    const std::shared_ptr<Comm> owner = Comm::find(comm);
    require(window == nullptr || owner->windows.erase(window) == 1,
            "the window is not registered with this communicator");
  });
}

ncclResult_t ncclWinGetUserPtr(ncclComm_t comm, ncclWindow_t window, void** buffer) {
  return guarded(__func__, [&] {
    required(buffer, "buffer") = nullptr;
    const std::shared_ptr<Comm> owner = Comm::find(comm);
    const auto entry = owner->windows.find(window);
    require(entry != owner->windows.end(), "the window is not registered with this communicator");
    *buffer = entry->second->buffer;
  });
}
