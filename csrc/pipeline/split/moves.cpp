#include "pipeline/split/moves.hpp"

#include <utility>

namespace shardwright::pipeline {

Moves::Moves(Stages& stages, const Capacity& capacity)
    : stages_(stages), split_(stages.split()), chunks_(capacity.chunks()) {
    for (Index c = 0; c < chunks_; ++c) classes_.push_back(stages.class_of(c));
    const Index layers = stages.setting().tables->layers();
    for (const Index shift : shifts) {
        for (Index c = 0, start = 0; c < chunks_; start += split_[c++]) {
            const auto class_with = [&](Index early, Index late) {
                const Index first = start + early, size = split_[c] + late - early;
                const bool valid = !(early && c == 0) && !(late && c + 1 == chunks_) &&
                                   first >= 0 && first + size <= layers &&
                                   size >= capacity.least_layers(c);
                return valid ? stages.find_class(c, first, size) : nullptr;
            };
            roles_.push_back(
                {class_with(0, shift), class_with(shift, shift), class_with(shift, 0)});
        }
    }
}

Moves::Terms Moves::terms_of(const Limit& limit) const {
    const Witness& witness = *limit.witness;
    Terms terms{0, std::vector<double>(roles_.size()), std::vector<double>(roles_.size())};
    // Minus infinity, from a path that does not exist in some split, must stay out of the sums.
    const auto part_of = [&](Index chunk, PricedChunk* priced_as) {
        return std::max(witness.part(stages_, chunk, priced_as), -4 * limit.most);
    };
    std::array<double, shifts.size()> between = {};
    for (Index c = 0; c < chunks_; ++c) {
        const bool counts = witness.involves(c);
        const double now = counts ? part_of(c, classes_[c]) : 0;
        terms.now += now;
        // With equal layers, a chunk's twelve roles have only four classes.
        std::array<std::pair<PricedChunk*, double>, 2 * shifts.size() + 1> known;
        known.fill({nullptr, 0});
        for (std::size_t s = 0; s < shifts.size(); ++s) {
            const auto change = [&](PricedChunk* other) {
                if (!counts || !other || other == classes_[c]) return 0.0;
                auto& [index, part] = known[other->number % known.size()];
                if (std::exchange(index, other) != other) part = part_of(c, other);
                return part - now;
            };
            const std::size_t at = s * chunks_ + c;
            terms.last[at] = between[s] + change(roles_[at].last);
            between[s] += change(roles_[at].between);
            terms.first[at] = change(roles_[at].first) - between[s];
        }
    }
    return terms;
}

std::optional<Split> Moves::best(std::span<const Limit> limits, double least) {
    terms_.resize(limits.size());
    while (order_.size() < limits.size()) order_.insert(order_.begin(), order_.size());
    const auto excess_after = [&](std::size_t a, std::size_t b) {
        double sum = 0;
        for (auto i = order_.begin(); i != order_.end(); ++i) {
            if (limits[*i].most == infinity) continue;
            Terms& terms = terms_[*i];
            if (terms.first.empty()) terms = terms_of(limits[*i]);
            sum += limits[*i].excess(terms.now + terms.first[a] + terms.last[b]);
            if (sum < least) continue;
            std::rotate(order_.begin(), i, i + 1);
            break;
        }
        return sum;
    };

    std::optional<Split> chosen;
    for (std::size_t a = 0; a < roles_.size() && least > 0; ++a) {
        const std::size_t shift = a / chunks_;
        for (std::size_t b = a + 1; roles_[a].first && b < (shift + 1) * chunks_; ++b) {
            if (!roles_[b].last) continue;
            const double sum = excess_after(a, b);
            if (sum >= least) continue;
            least = sum;
            chosen = split_;
            (*chosen)[a % chunks_] += shifts[shift], (*chosen)[b % chunks_] -= shifts[shift];
        }
    }
    return chosen;
}

}  // namespace shardwright::pipeline
