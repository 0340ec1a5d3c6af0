#include "burst/curves.hpp"

#include <algorithm>

#include "common/errors.hpp"

namespace shardwright::burst {
namespace {

struct Reading {
    PassTimes times;
    Origin origin;
};

/// The measurements of one way to cut a layer, by batch.
struct Curve {
    std::span<const Timing> rows;

    Index size() const { return rows.size(); }
    double batch(Index row) const { return rows[row].part.batch; }
    const PassTimes& times(Index row) const { return rows[row].times; }

    Curve cut_as(const Part& wanted) const {
        const auto alike = [&](const Timing& row) {
            return std::ranges::equal(row.part.ways, wanted.ways);
        };
        const auto first = std::ranges::find_if(rows, alike);
        return {{first, std::find_if_not(first, rows.end(), alike)}};
    }
};

/// More samples never take less time, nor more time each.
Seconds extend(double near, Seconds near_time, double far, Seconds far_time, double batch) {
    double slope = near_time / near;
    if (far != near) slope = std::min(slope, std::max(0.0, (near_time - far_time) / (near - far)));
    return near_time + slope * (batch - near);
}

/// Linear between the measured batches, and along the nearest trend beyond them.
Reading read(const Curve& curve, double batch) {
    Index fitting = 0;
    while (fitting < curve.size() && curve.times(fitting).forward < infinity) ++fitting;
    if (fitting == 0 || (fitting < curve.size() && batch >= curve.batch(fitting))) {
        return {{infinity, infinity}, measured};
    }
    Index above = 0;
    while (above < fitting - 1 && curve.batch(above) < batch) ++above;
    const double near = curve.batch(above);
    const auto [forward, backward] = curve.times(above);
    if (near == batch) return {{forward, backward}, measured};
    if (above > 0 && near > batch) {
        const PassTimes below = curve.times(above - 1);
        const double weight = (batch - curve.batch(above - 1)) / (near - curve.batch(above - 1));
        return {{below.forward + weight * (forward - below.forward),
                 below.backward + weight * (backward - below.backward)},
                interpolated};
    }

    // Neighbouring batches differ mostly by noise, so the trend is taken over a factor of two.
    const Index step = above == 0 ? 1 : -1;
    Index far = above;
    while (far + step >= 0 && far + step < fitting && curve.batch(far) > near / 2 &&
           curve.batch(far) < near * 2) {
        far += step;
    }
    return {{extend(near, forward, curve.batch(far), curve.times(far).forward, batch),
             extend(near, backward, curve.batch(far), curve.times(far).backward, batch)},
            extrapolated};
}

void check(std::span<const Timing> timings) {
    for (std::size_t row = 0; row < timings.size(); ++row) {
        const auto [forward, backward] = timings[row].times;
        if (timings[row].part.batch < 1 || !(forward >= 0 && backward >= 0) ||
            (forward < infinity) != (backward < infinity)) {
            reject("measurement ", row, " needs a batch from 1, and two times from 0 or two inf");
        }
    }
}

}  // namespace

void read_curves(std::span<const Timing> timings, std::span<const CurveQuery> queries,
                 std::span<PassTimes> found, std::span<Index> origin) {
    check(timings);
    for (std::size_t at = 0; at < queries.size(); ++at) {
        const auto& [first, end, part] = queries[at];
        if (first < 0 || first > end || end > std::ssize(timings)) {
            reject("query ", at, " is of rows ", first, " to ", end, "; there are ",
                   timings.size());
        }
        const Curve all{timings.subspan(first, end - first)};
        Reading reading{{0, 0}, unmeasured};
        if (const Curve own = all.cut_as(part); own.size()) {
            reading = read(own, part.batch);
        } else if (const Curve whole = all.cut_as({{1, 1, 1, 1}, 1}); whole.size()) {
            reading = {read(whole, part.batch).times, whole_layer};
        }
        found[at] = reading.times;
        origin[at] = reading.origin;
    }
}

}  // namespace shardwright::burst
