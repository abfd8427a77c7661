// usage: loader LIBRARY LIBRARY MAKER. Runs a rank in each library, as threads, with an ID from the
// maker, which it closes first. It includes nothing of ccl.

#include <dlfcn.h>

#include <array>
#include <cstdio>
#include <cstdlib>
#include <thread>

namespace {

template <class Function>
Function* find(void* library, const char* name) {
  void* const function = library != nullptr ? ::dlsym(library, name) : nullptr;
  if (function == nullptr) {
    std::puts(::dlerror());
    std::exit(1);
  }
  return reinterpret_cast<Function*>(function);
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 4) return 2;
  std::array<char, 128> id{};
  void* const maker = ::dlopen(argv[3], RTLD_NOW | RTLD_LOCAL);
  find<void(void*)>(maker, "generate_id")(id.data());
  ::dlclose(maker);

  // A request may end in another library than the one that made it.
  for (int turn = 0; turn < 3; ++turn) {
    void* const request =
        find<void*()>(::dlopen(argv[1], RTLD_NOW | RTLD_LOCAL), "start_request")();
    find<void(void*)>(::dlopen(argv[2], RTLD_NOW | RTLD_LOCAL), "finish_request")(request);
  }

  const auto run_rank = [&](int rank) {
    void* const library = ::dlopen(argv[1 + rank], RTLD_NOW | RTLD_LOCAL);
    const auto run = find<const char*(const void*, int)>(library, "run_one_of_two");
    const char* const fault = run(id.data(), rank);
    std::puts(fault != nullptr ? fault : "correct");
  };
  const std::jthread first{run_rank, 0};
  const std::jthread second{run_rank, 1};
}
