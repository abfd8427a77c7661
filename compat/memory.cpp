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
    compat::check_cuda(cudaMalloc(&required(memory, "memory"), bytes), "allocate device memory");
  });
}

ncclResult_t ncclMemFree(void* memory) {
  return guarded(__func__, [&] { compat::check_cuda(cudaFree(memory), "free device memory"); });
}

// The other ranks take no part in it, so it cannot map the buffer for them as a window does.
ncclResult_t ncclCommRegister(ncclComm_t comm, void* buffer, size_t bytes, void** handle) {
  return guarded(__func__, [&] {
    require(buffer != nullptr && handle != nullptr, "the buffer or the handle is null");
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
    const std::shared_ptr<Comm> owner = Comm::find(comm);
    require(buffer != nullptr && window != nullptr, "the buffer or the window is null");
    const auto registration = std::make_shared<ccl::Registration>();
    *window = reinterpret_cast<ncclWindow_t>(registration.get());
    owner->windows.emplace(*window, registration);
    const std::span memory{static_cast<std::byte*>(buffer), bytes};
    return compat::submit(compat::Task{
        owner, [=] { *registration = owner->joined().register_buffer(memory, compat::nowhere); }});
  });
}

ncclResult_t ncclCommWindowDeregister(ncclComm_t comm, ncclWindow_t window) {
  return guarded(__func__, [&] {
    const std::shared_ptr<Comm> owner = Comm::find(comm);
    require(window == nullptr || owner->windows.erase(window) == 1,
            "the window is not registered with this communicator");
  });
}
