#include "sharding/improve.hpp"

#include <algorithm>
#include <random>

#include "sharding/moves.hpp"

namespace shardwright::sharding {
namespace {

/// Times closer than this share differ only by the order in which they were summed.
constexpr double rounding = 1e-12;

bool faster(const Price& price, const Price& than) {
    return price.step < than.step * (1 - rounding);
}

/// Calls `visit(move, moved plan, its price)` for each valid move, unit by unit. The visitor may
/// change `plan`, and returns whether it has.
template <class Visit>
void sweep(Workspace& space, const Plan& plan, Bytes cap, Visit visit) {
    std::vector<Move> moves;
    Plan trial;
    for (Index unit = 0; unit < space.problem.units() && !space.exhausted(); ++unit) {
        moves.clear();
        add_moves(plan, space.limits, unit, moves);
        for (const Move& move : moves) {
            trial = plan;
            if (apply(move, space.problem, trial) && visit(move, trial, space.price(trial, cap))) {
                break;
            }
        }
    }
}

struct Ranked {
    double rate;  ///< the lower, the better
    Move move;
};

void sort(std::vector<Ranked>& moves) { std::ranges::stable_sort(moves, {}, &Ranked::rate); }

/// Seconds lost for each byte of excess removed; infinite if none is.
double cost_of_saving(const Price& from, const Price& to) {
    const Bytes saved = from.area_over_cap - to.area_over_cap;
    return saved > 0 ? (faster(from, to) ? to.step - from.step : 0) / saved : infinity;
}

}  // namespace

void polish(Workspace& space, Plan plan, Bytes cap) {
    Price now = space.price(plan, cap);
    for (bool gained = true; gained && !space.exhausted();) {
        gained = false;
        sweep(space, plan, cap, [&](const Move&, const Plan& trial, const Price& price) {
            const bool leaner = !faster(now, price) && price.area < now.area;
            if (price.peak > cap || !(faster(price, now) || leaner)) return false;
            plan = trial;
            now = price;
            return gained = true;
        });
    }
}

bool squeeze(Workspace& space, Plan& plan, Bytes cap, Index spared) {
    // A move is ranked against the plan as it was. It is put off if it has since become this much
    // dearer, and so is any move that much dearer than one which was put off.
    constexpr double drift = 1.5;
    Price now = space.price(plan, cap);
    while (now.peak > cap && !space.exhausted()) {
        std::vector<Ranked> savings;
        sweep(space, plan, cap, [&](const Move& move, const Plan&, const Price& price) {
            const double rate = cost_of_saving(now, price);
            if (rate < infinity && move.unit != spared) savings.push_back({rate, move});
            return false;
        });
        if (savings.empty()) break;
        sort(savings);
        double put_off = infinity;
        for (const auto& [rate, move] : savings) {
            if (now.peak <= cap || rate > drift * put_off) break;
            Plan trial = plan;
            if (!apply(move, space.problem, trial)) continue;
            const Price price = space.price(trial, cap);
            if (const double actual = cost_of_saving(now, price); actual <= drift * rate) {
                plan = std::move(trial);
                now = price;
            } else {
                put_off = std::min(put_off, actual);
            }
        }
    }
    return now.peak <= cap;
}

void exchange(Workspace& space, Bytes cap) {
    for (bool gained = true; gained && !space.exhausted();) {
        const Priced best = *space.frontier.fastest_within(cap);
        std::vector<Ranked> gains;
        sweep(space, best.plan, cap, [&](const Move& move, const Plan&, const Price& price) {
            if (price.peak > cap && faster(price, best.price)) {
                gains.push_back({(price.step - best.price.step) / (price.peak - cap), move});
            }
            return false;
        });
        sort(gains);
        gained = false;
        for (const Ranked& gain : gains) {
            Plan trial = best.plan;
            apply(gain.move, space.problem, trial);
            if (squeeze(space, trial, cap, gain.move.unit)) polish(space, trial, cap);
            gained = faster(space.frontier.fastest_within(cap)->price, best.price);
            if (gained || space.exhausted()) break;
        }
    }
}

void shake(Workspace& space, Bytes cap, Seconds good_enough) {
    constexpr unsigned most_moves = 6;
    std::mt19937 random;
    std::vector<Move> moves;
    while (!space.exhausted() && space.frontier.fastest_within(cap)->price.step > good_enough) {
        Plan plan = space.frontier.fastest_within(cap)->plan;
        for (unsigned left = 2 + random() % (most_moves - 1); left > 0; --left) {
            moves.clear();
            add_moves(plan, space.limits, Index(random() % plan.choices.size()), moves);
            Plan trial = plan;
            if (apply(moves[random() % moves.size()], space.problem, trial)) plan = trial;
        }
        if (squeeze(space, plan, cap)) polish(space, plan, cap);
    }
}

}  // namespace shardwright::sharding
