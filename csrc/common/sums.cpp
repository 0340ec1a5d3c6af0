#include "common/sums.hpp"

#include <algorithm>

#include "common/errors.hpp"

namespace shardwright {

void combine_rows(const Terms& terms, bool largest, std::span<const double> values,
                  std::size_t columns, std::span<double> totals) {
    if (columns == 0) return;
    for (Index row : terms.rows) {
        if (row < 0 || std::size_t(row) >= values.size() / columns) reject("there is no row ", row);
    }
    Index start = 0;
    double* total = totals.data();
    for (Index end : terms.ends) {
        if (end < start || end > std::ssize(terms.rows))
            reject("ends has ", end, "; it must be from ", start, " to ", terms.rows.size());
        if (start == end) std::fill_n(total, columns, 0.0);
        for (Index at = start; at < end; ++at) {
            const double *row = &values[terms.rows[at] * columns], weight = terms.weights[at];
            const auto fold = [&](auto combine) {
                for (std::size_t i = 0; i < columns; ++i) total[i] = combine(i, row[i] * weight);
            };
            if (at == start) {
                fold([](std::size_t, double term) { return term; });
            } else if (largest) {
                fold([&](std::size_t i, double term) { return std::max(total[i], term); });
            } else {
                fold([&](std::size_t i, double term) { return total[i] + term; });
            }
        }
        start = end, total += columns;
    }
}

}  // namespace shardwright
