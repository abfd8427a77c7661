#pragma once

#include "../os/identity.hpp"
