#include "sharding/problem.hpp"

#include "common/errors.hpp"

namespace shardwright::sharding {
namespace {

bool within(Index value, Index least, Index most) { return least <= value && value <= most; }

}  // namespace

Index Plan::message_end(Index unit) const {
    do ++unit;
    while (unit < std::ssize(choices) && choices[unit].joins);
    return unit;
}

Index Plan::message_start(Index unit) const {
    while (unit > 0 && choices[unit].joins) --unit;
    return unit;
}

const char* broken_rule(const Problem& problem, const Plan& plan, Index unit) {
    const Choice& choice = plan.choices[unit];
    const Freedom& may = problem.freedom[unit];
    if (!problem.allows(unit, choice.mode)) return "has a mode that it may not take";
    if (!within(choice.recompute, 0, may.recompute != 0)) return "may not be recomputed";
    const bool may_join = may.join && unit > problem.regime.flat_buffers;
    if (!within(choice.joins, 0, may_join)) return "may not join the unit before it";
    for (Index depth : {choice.forward_lead, choice.backward_lead, choice.reduce_delay}) {
        if (!within(depth, 0, max_depth)) return "has a lead or a delay out of range";
    }
    if (!within(choice.cut, 0, cut_parts - 1)) return "has a cut out of range";
    if (!choice.joins) return nullptr;

    Choice shared = plan.choices[unit - 1];
    shared.recompute = choice.recompute;
    shared.joins = 1;
    if (shared != choice) return "differs from the rest of its message";
    if (unit - plan.message_start(unit) >= problem.longest) return "makes its message too long";
    return nullptr;
}

void check(const Problem& problem, const Plan& plan) {
    if (!within(plan.reduce_buffers, 1, max_depth)) {
        reject("reduce_buffers is ", plan.reduce_buffers, "; it must be from 1 to ", max_depth);
    }
    if (!within(plan.stays_gathered, 0, 1)) {
        reject("stays_gathered is ", plan.stays_gathered, "; it must be 0 or 1");
    }
    for (Index unit = 0; unit < problem.units(); ++unit) {
        if (const char* rule = broken_rule(problem, plan, unit)) reject("unit ", unit, " ", rule);
    }
}

void check(const Limits& limits) {
    if (!within(limits.lead, 0, max_depth) || !within(limits.reduce_delay, 0, max_depth) ||
        !within(limits.reduce_buffers, 1, max_depth)) {
        reject("the limits on leads, delays and reduce buffers must be at most ", max_depth,
               ", and allow one reduce buffer");
    }
    if (!within(limits.stays_gathered, 0, 1)) reject("the limit on stays_gathered must be 0 or 1");
}

void check(const Regime& regime) {
    if (regime.micro_batches < 1) {
        reject("micro_batches is ", regime.micro_batches, "; it must be at least 1");
    }
    if (!within(regime.least_mode, replicate, regather) || !within(regime.flat_buffers, 0, 1)) {
        reject("least_mode must be a mode, and flat_buffers 0 or 1");
    }
}

}  // namespace shardwright::sharding
