#include "burst/overlap/passes.hpp"

#include "common/errors.hpp"

namespace shardwright::burst {

namespace {

constexpr double most = 1e100;  // so that no sum overflows
constexpr Index most_gpus = 1 << 22;

}  // namespace

void check_passes(std::span<const Passes> table, std::span<const Index> bucket) {
    for (std::size_t cell = 0; cell < table.size(); ++cell) {
        const Passes& p = table[cell];
        const auto& [forward, backward] = p.paced;
        for (double amount : {forward[0], forward[1], backward[0], backward[1], p.sync,
                              p.sync_latency, p.last_sync, p.update, p.held}) {
            if (!(amount >= 0 && amount <= most)) {
                reject("entry ", cell, " of passes holds ", amount, "; it must be from 0 to 1e100");
            }
        }
        if (!(p.amplification >= 0)) reject("entry ", cell, " of passes has no amplification");
    }
    if (!std::ranges::is_sorted(bucket)) reject("bucket must never fall");
}

void check_step(const Tables& tables, std::span<const Passes> table, const Gradients& gradients) {
    check_passes(table, gradients.bucket);
    if (std::ranges::any_of(tables.transfer, [](Seconds time) { return time > most; })) {
        reject("a transfer must take at most 1e100");
    }
    if (tables.gpus > most_gpus) reject("gpus is ", tables.gpus, "; the limit is ", most_gpus);
}

}  // namespace shardwright::burst
