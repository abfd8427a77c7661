#pragma once

#include <cstddef>

/// How often it has called `operator new`, which allocations.cpp replaces.
std::size_t allocations_on_this_thread();
