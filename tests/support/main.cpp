#if __has_include(<catch2/catch_session.hpp>)
#include <catch2/catch_session.hpp>
#include <catch2/interfaces/catch_interfaces_capture.hpp>
#else
#define CATCH_CONFIG_FAST_COMPILE
#define CATCH_CONFIG_RUNNER
#include <catch2/catch.hpp>
#endif

#include <cstdlib>
#include <iostream>
#include <set>
#include <string>

#include "skip.hpp"

namespace {

// By name, since a case with sections or generators is entered more than once.
std::set<std::string>& skipped_cases() {
  static std::set<std::string> names;
  return names;
}

}  // namespace

void ccl::testing::report_skip(std::string_view reason) {
  const std::string name = Catch::getResultCapture().getCurrentTestName();
  // tests/conftest.py looks for this prefix.
  if (skipped_cases().insert(name).second) {
    std::cout << "SKIPPED: " << name << ": " << reason << '\n';
  }
}

int main(int argc, char** argv) {
  // Tests listen on loopback only, however they were started.
  ::setenv("CCL_SOCKET_IFNAME", "lo", 0);
  // Ranks that share a GPU deadlock if their streams share a hardware queue.
  ::setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);

  const int status = Catch::Session{}.run(argc, argv);
  if (!skipped_cases().empty()) {
    std::cout << skipped_cases().size() << " of these test cases skipped\n";
  }
  return status;
}
