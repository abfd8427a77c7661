// Nearly all of a compiler's time goes into ccl's headers, so the host code is compiled at once.
// NOLINTBEGIN(bugprone-suspicious-include)
#include "comm.cpp"
#include "errors.cpp"
#include "group.cpp"
#include "lifecycle.cpp"
#include "memory.cpp"
#include "operations.cpp"
// NOLINTEND(bugprone-suspicious-include)
