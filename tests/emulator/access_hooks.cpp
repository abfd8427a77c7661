// Shows the emulator the plain loads and stores of kernels. With -fsanitize=kernel-address the
// compiler calls these functions before each access and links no runtime of its own. Copies of
// whole objects become calls of memcpy, which the linker's --wrap brings here.

#include "emulator.hpp"

// The linker marks the program's image, which holds the constants that kernels read.
extern "C" char __executable_start, _end;  // NOLINT(readability-identifier-naming)

namespace {

using namespace ccl::emulator;

bool is_global_access(const void* address) {
  return in_kernel &&
         reinterpret_cast<std::uintptr_t>(address) - private_memory_begin >= private_memory_bytes;
}

bool is_constant(const void* address) {
  return (address >= &coordinates && address < &coordinates + 1) ||
         (address >= &__executable_start && address < &_end);
}

void load(const void* address, std::size_t bytes) {
  if (is_global_access(address) && !is_constant(address)) before_load(address, bytes);
}

void store(void* address, std::size_t bytes) {
  if (is_global_access(address)) before_store(address, bytes);
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): the compiler and the linker choose the names.
extern "C" {

void __asan_load1_noabort(const void* address) { load(address, 1); }
void __asan_load2_noabort(const void* address) { load(address, 2); }
void __asan_load4_noabort(const void* address) { load(address, 4); }
void __asan_load8_noabort(const void* address) { load(address, 8); }
void __asan_load16_noabort(const void* address) { load(address, 16); }
void __asan_loadN_noabort(const void* address, std::size_t bytes) { load(address, bytes); }

void __asan_store1_noabort(void* address) { store(address, 1); }
void __asan_store2_noabort(void* address) { store(address, 2); }
void __asan_store4_noabort(void* address) { store(address, 4); }
void __asan_store8_noabort(void* address) { store(address, 8); }
void __asan_store16_noabort(void* address) { store(address, 16); }
void __asan_storeN_noabort(void* address, std::size_t bytes) { store(address, bytes); }

void __asan_handle_no_return() {}
void __asan_before_dynamic_init(const char* /*module*/) {}
void __asan_after_dynamic_init() {}

void* __real_memcpy(void* to, const void* from, std::size_t bytes);
void* __real_memmove(void* to, const void* from, std::size_t bytes);
void* __real_memset(void* to, int value, std::size_t bytes);

void* __wrap_memcpy(void* to, const void* from, std::size_t bytes) {
  store(to, bytes);
  load(from, bytes);
  return __real_memcpy(to, from, bytes);
}

void* __wrap_memmove(void* to, const void* from, std::size_t bytes) {
  store(to, bytes);
  load(from, bytes);
  return __real_memmove(to, from, bytes);
}

void* __wrap_memset(void* to, int value, std::size_t bytes) {
  store(to, bytes);
  return __real_memset(to, value, bytes);
}
}
// NOLINTEND(readability-identifier-naming)
