#pragma once

#include <cstddef>
#include <span>

#include "common/units.hpp"

namespace shardwright {

/// Weighted rows of a table. Sum i has the terms from `ends[i - 1]` up to `ends[i]`.
struct Terms {
    std::span<const Index> ends, rows;
    std::span<const double> weights;
};

/// Adds up each sum's terms in their order, or takes the largest. A sum of no terms is 0.
/// `values` and `totals` both have rows of `columns` entries.
void combine_rows(const Terms& terms, bool largest, std::span<const double> values,
                  std::size_t columns, std::span<double> totals);

}  // namespace shardwright
