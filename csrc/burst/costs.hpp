#pragma once

#include <algorithm>
#include <initializer_list>
#include <span>
#include <string>

#include "common/errors.hpp"
#include "common/units.hpp"

namespace shardwright::burst {

/// Rejects NaN and negative entries by position. `inner` holds the lengths of all axes but the
/// first.
inline void check_costs(const std::string& name, std::span<const Seconds> costs,
                        std::initializer_list<std::size_t> inner) {
    const auto bad = std::ranges::find_if(costs, [](Seconds cost) { return !(cost >= 0); });
    if (bad == costs.end()) return;
    std::size_t flat = bad - costs.begin();
    std::string position;
    for (auto axis = std::rbegin(inner); axis != std::rend(inner); flat /= *axis++) {
        position = ", " + std::to_string(flat % *axis) + position;
    }
    reject(name, "[", flat, position, "] is ", *bad,
           "; it must be at least 0, or inf to forbid it");
}

/// Sums taken in different orders differ by rounding, so a gain must exceed that to count.
inline bool improves(Seconds time, Seconds best) { return time < best * (1 - 1e-13); }

/// Whether a plan is as fast as a bound that carries the rounding of many such sums.
inline bool meets(Seconds time, Seconds bound) { return time * (1 - 1e-11) <= bound; }

}  // namespace shardwright::burst
