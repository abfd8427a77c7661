// One rank, in a library that has its own copy of ccl. It exports only these functions.

#include <algorithm>
#include <ccl/ccl.hpp>
#include <cstring>
#include <memory>
#include <string>
#include <vector>

extern "C" [[gnu::visibility("default")]] void generate_id(void* bytes) {
  const ccl::UniqueId id = ccl::UniqueId::generate();
  std::memcpy(bytes, &id, sizeof id);
}

extern "C" [[gnu::visibility("default")]] void* start_request() {
  static auto comm = ccl::Communicator<>::from_environment({.rank = 0, .size = 1});
  static std::vector<int> data(100);
  return new ccl::Request{comm.all_reduce(data, ccl::sum, ccl::async)};
}

extern "C" [[gnu::visibility("default")]] void finish_request(void* request) {
  std::unique_ptr<ccl::Request> { static_cast<ccl::Request*>(request) } -> wait();
}

/// Returns what went wrong, or null.
extern "C" [[gnu::visibility("default")]] const char* run_one_of_two(const void* bytes, int rank) {
  ccl::UniqueId id;
  std::memcpy(static_cast<void*>(&id), bytes, sizeof id);
  ccl::Communicator<> comm{id, rank, 2, {.timeout = std::chrono::seconds{60}}};
  const int peer = 1 - rank;
  if (comm.describe().find("same process") == std::string::npos) return "it took the long way";

  std::vector<int> sum(1 << 20, rank + 1);
  comm.all_reduce(sum, ccl::sum);
  if (std::ranges::count(sum, 3) != std::ssize(sum)) return "wrong all_reduce";

  // Both receive first, so this ends only if the group starts its calls together.
  const std::vector<int> own(sum.size(), rank);
  std::vector<int> other(sum.size(), -1);
  ccl::group([&] {
    comm.recv(other, peer);
    comm.send(own, peer);
    comm.all_reduce(sum, ccl::sum);
  });
  if (std::ranges::count(other, peer) != std::ssize(other)) return "wrong recv in a group";
  return std::ranges::count(sum, 6) == std::ssize(sum) ? nullptr : "wrong all_reduce in a group";
}
