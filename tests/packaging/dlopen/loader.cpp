// usage: loader LIBRARY LIBRARY. Runs a rank in each, as threads. It includes nothing of ccl.

#include <dlfcn.h>

#include <array>
#include <cstdio>
#include <cstdlib>
#include <thread>

namespace {

template <class Function>
Function* load(const char* path, const char* name) {
  void* const library = ::dlopen(path, RTLD_NOW | RTLD_LOCAL);
  void* const function = library != nullptr ? ::dlsym(library, name) : nullptr;
  if (function == nullptr) {
    std::puts(::dlerror());
    std::exit(1);
  }
  return reinterpret_cast<Function*>(function);
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3) return 2;
  std::array<char, 128> id{};
  load<void(void*)>(argv[1], "generate_id")(id.data());

  const auto run_rank = [&](int rank) {
    const auto run = load<const char*(const void*, int)>(argv[1 + rank], "run_one_of_two");
    const char* const fault = run(id.data(), rank);
    std::puts(fault != nullptr ? fault : "correct");
  };
  const std::jthread first{run_rank, 0};
  const std::jthread second{run_rank, 1};
}
