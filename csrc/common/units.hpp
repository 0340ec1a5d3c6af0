#pragma once

#include <cstdint>
#include <limits>

namespace shardwright {

using Seconds = double;
using Bytes = double;
using Index = std::int32_t;

inline constexpr double infinity = std::numeric_limits<double>::infinity();
inline constexpr Index none = -1;

}  // namespace shardwright
