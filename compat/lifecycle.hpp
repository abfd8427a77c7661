#pragma once

#include "nccl.h"

namespace compat {

/// Makes a rank on the current device, at once or at the end of the group. `config` may be null.
ncclResult_t join(ncclComm_t* place, int size, const ncclUniqueId& id, int rank,
                  const ncclConfig_t* config);

}  // namespace compat
