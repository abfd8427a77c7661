#include <stdexcept>

#include "host_peers.hpp"

namespace bench {

HostLibrary join_gloo(World& /*world*/) {
  throw std::runtime_error{"this program was built without Gloo"};
}

}  // namespace bench
