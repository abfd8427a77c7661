#pragma once

#include "identity.hpp"
