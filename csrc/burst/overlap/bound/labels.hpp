#pragma once

#include <algorithm>
#include <ranges>
#include <utility>
#include <vector>

namespace shardwright::burst {

/// Merges labels that others beat, or beat but for `grain`. That grows until at most `most` are
/// left.
///
/// Less is better in each of a label's fields. It has a `key()` to sort by, says whether it `beats`
/// another, and can `merge` by taking the least of each field, which keeps a bound sound.
template <class Label>
void thin(std::vector<Label>& labels, std::size_t most, double grain) {
    std::vector<std::pair<double, const Label*>> sorted;
    for (const Label& label : labels) sorted.emplace_back(label.key(), &label);
    std::ranges::sort(sorted);

    std::vector<Label> kept;
    const auto keep = [&](const Label& label) {
        for (Label& other : kept | std::views::reverse) {
            if (other.beats(label, grain)) return other.merge(label);
        }
        kept.push_back(label);
    };
    for (const auto& [_, label] : sorted) {
        keep(*label);
        while (kept.size() > most) {
            grain = std::max(1.5 * grain, 1e-300);
            for (const Label& earlier : std::exchange(kept, {})) keep(earlier);
        }
    }
    labels = std::move(kept);
}

}  // namespace shardwright::burst
