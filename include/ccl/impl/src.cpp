// The host runtime of the targets `ccl::compiled` and `ccl-compiled`.
#include "src.hpp"
