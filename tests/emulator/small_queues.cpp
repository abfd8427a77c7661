// Gives ccl few blocks and small slots, unless the environment says otherwise. Short messages then
// take many rounds and fill the queues, which is where the protocols can go wrong. It is done here
// and not by the test runner, since ranks that are processes inherit no settings.

#include <cstdlib>

namespace {

[[gnu::constructor]] void use_small_queues() {
  ::setenv("CCL_MAX_CTAS", "2", 0);
  ::setenv("CCL_DEVICE_CHUNK_SIZE", "16K", 0);
}

}  // namespace
