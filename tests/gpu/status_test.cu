#include <string>

#include "../support/catch.hpp"
#include "../support/environment.hpp"
#include "../support/skip.hpp"
#include "../support/status_tool.hpp"
#include "floats.cuh"

using namespace ccl::testing;

TEST_CASE("ccl-status and the trace show whom a kernel waits for") {
  CCL_NEEDS_GPU();
  if (status_tool().empty()) CCL_SKIP("ccl-status has not been built");
  const TemporaryDirectory folder;
  const std::size_t count = GENERATE(+small, +large);
  ccl::detail::Latch has_asked;
  const auto body = [&](GpuCommunicator& comm, const Workbench& bench) {
    const ccl::detail::ScopeExit release{[&] { has_asked.open(); }};
    const std::span<float> data = filled(bench, count, 1);
    comm.barrier();
    if (comm.rank() == 1)
      expect_status({R"("culprit":1)", "in device call 1, all_reduce(", "status_test.cu:"});
    comm.all_reduce(data, ccl::sum, bench.stream());
    expect_all(bench, data, 2);
    // Rank 1 must stay, and must not wait in a call, which would count against rank 0.
    if (comm.rank() == 1) return has_asked.wait();
    expect_status({R"("culprit":null,"straggler":1)"});
  };
  const ccl::Config config{.trace_file = folder.path("trace-%r.json")};
  REQUIRE_NOTHROW(run_on_gpus(2, room, body, config));
  const std::string trace = folder.read("trace-0.json");
  for (const char* words : {R"("ph":"i","name":"all_reduce")", R"("protocol":)", "kernel waits"})
    CHECK(trace.find(words) != std::string::npos);
}
