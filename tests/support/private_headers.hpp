#pragma once

// tests/meson.build includes this before every test file. The tests link the compiled runtime, so
// the public headers do not bring in the private types that many of them use.

#include <ccl/ccl.hpp>
#include <ccl/detail/comm/launched_job.hpp>
#include <ccl/detail/comm/request_state.hpp>
#include <ccl/detail/comm/shrink.hpp>
#include <ccl/detail/comm/split.hpp>
#include <ccl/detail/comm/thread_job.hpp>
#include <ccl/detail/transport/shm/thread_link.hpp>
