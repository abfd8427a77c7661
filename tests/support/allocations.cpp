#include "allocations.hpp"

#include <cstdlib>

static thread_local std::size_t allocations = 0;

std::size_t allocations_on_this_thread() { return allocations; }

void* operator new(std::size_t bytes) {
  ++allocations;
  return std::malloc(bytes);
}
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, std::size_t /*bytes*/) noexcept { operator delete(memory); }
