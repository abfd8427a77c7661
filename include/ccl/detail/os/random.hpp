#pragma once

#include <sys/random.h>

#include "../../result.hpp"
#include "../util/siphash.hpp"
#include "../util/text.hpp"

namespace ccl::inline v1::detail {

inline Result<Key> random_key() {
  Key key{};
  // The kernel never returns fewer bytes for a request of up to 256.
  while (::getrandom(key.data(), sizeof key, 0) < 0) {
    if (errno != EINTR) return system_error(errno, "cannot get random bytes");
  }
  return key;
}

}  // namespace ccl::inline v1::detail
