#pragma once

#include <memory>
#include <string>

#include "../transport_context.hpp"

namespace ccl::inline v1 {

/// A `Transport` between the processes of one host, through shared memory that has no name in
/// /dev/shm.
class Shm {
 public:
  static std::string name() { return "Shm"; }
  Result<Bytes> open(TransportContext& context);
  Reach reach(TransportContext& context, int peer, ByteView address) const;
  static Result<std::unique_ptr<Link>> connect(TransportContext& context, const LinkSpec& spec,
                                               ByteView address);

 private:
  uid_t user_ = 0;
  /// Why this rank cannot use shared memory, if it cannot.
  std::string obstacle_;
};

}  // namespace ccl::inline v1

#if defined(CCL_INCLUDE_IMPL)
#include "../impl/shm.hpp"
#endif
