// An alias has to be declared where its function is defined.
#define CCL_TWIN(name) [[gnu::alias("nccl" #name)]] decltype(nccl##name) pnccl##name;

// These files all use the runtime's private headers, so they are compiled together with it.
#include <ccl/impl/src.cuh>

// NOLINTBEGIN(bugprone-suspicious-include)
#include "comm.cpp"
#include "errors.cpp"
#include "group.cpp"
#include "lifecycle.cpp"
#include "memory.cpp"
#include "operations.cpp"
#include "options.cpp"
#include "queries.cpp"
#include "refusals.cpp"
#include "regrouping.cpp"
#include "suspension.cpp"
// NOLINTEND(bugprone-suspicious-include)
