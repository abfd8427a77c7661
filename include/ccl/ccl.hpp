#pragma once

// All of ccl for host memory. cuda.cuh adds device memory.

#include "bootstrap/in_process.hpp"
#include "bootstrap/socket.hpp"
#include "communicator.hpp"
#include "data_type.hpp"
#include "group.hpp"
#include "local_rank.hpp"
#include "ops.hpp"
#include "run_local.hpp"
#include "unique_id.hpp"
#include "version.hpp"
