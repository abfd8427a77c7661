#include <fmt/core.h>

#include <array>
#include <ccl/ccl.hpp>
#include <chrono>
#include <cstdint>
#include <vector>

#include "../common/host_data.hpp"
#include "../common/processes.hpp"
#include "devices.hpp"
#include "sweep.hpp"

namespace bench {
namespace {

class HostRank {
 public:
  HostRank(const Options& options, ccl::Communicator<>& comm) : comm_{comm} {
    for (std::vector<std::byte>& buffer : buffers_) buffer.resize(buffer_capacity(options));
  }

  ccl::Communicator<>& comm() { return comm_; }
  static HostData data() { return {}; }
  RawSpan buffer(std::size_t which) { return buffers_[which]; }
  static std::string device() { return "cpu"; }

  template <class T>
  void move(const Call& call) {
    move_data<T>(comm_, call);
  }

  template <class T, class Op>
  void reduce(const Call& call, Op op) {
    reduce_data<T>(comm_, call, op);
  }

  template <class Body>
  static double seconds_per_call(int calls, bool /*timed*/, const Body& call) {
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < calls; ++i) call();
    return std::chrono::duration<double>{std::chrono::steady_clock::now() - start}.count() / calls;
  }

 private:
  ccl::Communicator<>& comm_;
  std::array<std::vector<std::byte>, 2> buffers_;
};

template <class T>
void add_type(Catalogue<HostRank>& cases, ElementInfo element) {
  using enum Reduction;
  cases.add<T, sum, prod, min, max, avg>(element);
}

Catalogue<HostRank> catalogue() {
  Catalogue<HostRank> cases;
  add_type<std::int8_t>(cases, {"int8", 7});
  add_type<std::uint8_t>(cases, {"uint8", 7});
  add_type<std::int32_t>(cases, {"int32", 24});
  add_type<std::uint32_t>(cases, {"uint32", 24});
  add_type<std::int64_t>(cases, {"int64", 24});
  add_type<std::uint64_t>(cases, {"uint64", 24});
  add_type<ccl::float16>(cases, {"half", 11});
  add_type<ccl::bfloat16>(cases, {"bfloat16", 8});
  add_type<float>(cases, {"float", 24});
  add_type<double>(cases, {"double", 24});
  return cases;
}

}  // namespace

bool run_on_cpu(const Options& options) {
  const auto cases = catalogue().select(options);
  const auto start = std::chrono::steady_clock::now();
  const auto sweep = [&](ccl::Communicator<>& comm) {
    const std::chrono::duration<double, std::milli> joining =
        std::chrono::steady_clock::now() - start;
    if (comm.rank() == 0 && !options.json)
      fmt::print("# started and joined in {:.1f} ms\n", joining.count());
    HostRank rank{options, comm};
    return Sweep{options, rank}.run(cases);
  };
  const ccl::Config config{.timeout = options.timeout};
  if (options.ranks) return run_processes(*options.ranks, config, sweep);
  auto comm = ccl::Communicator<>::from_environment(config);
  return sweep(comm);
}

std::string describe_cpu_cases() { return catalogue().describe(); }

}  // namespace bench
