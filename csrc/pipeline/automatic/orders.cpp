#include "pipeline/automatic/orders.hpp"

#include <map>
#include <mutex>
#include <string_view>
#include <tuple>

#include "pipeline/step/replay.hpp"

namespace shardwright::pipeline {
namespace {

/// How many forward passes may be dispatched for one split and placement, over all policies.
/// It bounds the time in a way that, unlike a clock, gives the same schedule on every machine.
constexpr std::int64_t pass_budget = 1 << 18;

std::int64_t passes_of(const Outline& outline) {
    return std::int64_t{outline.chunks()} * outline.micro_batches();
}

class OrderSearch {
  public:
    OrderSearch(Stages& stages, const Placement& placement, bool blocking_sends,
                const std::function<void()>& poll)
        : stages_(stages),
          placement_(placement),
          any_(placement.front().outline),
          blocking_sends_(blocking_sends),
          poll_(poll),
          trials_left_(pass_budget / passes_of(any_)) {}

    Built first() {
        build(policy_);
        return best_;
    }

    Built tuned() {
        const std::int64_t for_guides = trials_left_ / 4;
        trials_left_ -= for_guides;
        for (std::size_t before = -1; before != tried_.size();) {
            before = tried_.size();
            vary(&Policy::depth, {1.5, 1.0, 2.0, 0.75, 1.25, 0.5, 4.0});
            vary(&Policy::preference,
                 {Preference::alternate, Preference::backward, Preference::forward});
            vary(&Policy::backlog, {1.0, 0.0, 0.25, 2.0, infinity});
            vary(&Policy::least_gap, {0.0, 0.5, 1.0});
            if (any_.chunks() > any_.ranks()) vary(&Policy::oldest_first, {true, false});
        }
        trials_left_ += for_guides;
        for (Index index = 0; index < std::ssize(placement_) && trials_left_ > 0; ++index) {
            const auto& [kind, outline] = placement_[index];
            if (kind == ScheduleKind::gpipe || kind == ScheduleKind::looped_bfs) continue;
            const Schedule guide = outline.whole();
            for (double gap : {0.0, 1.0}) build({.least_gap = gap, .guide = &guide}, index);
        }
        return best_;
    }

  private:
    Measures build(const Policy& policy, Index guide = none) {
        if (trials_left_ == 0) return no_measures;
        --trials_left_, best_.work += passes_of(any_);
        poll_();
        // The margin lets a tie finish, as it may need less memory.
        const Seconds deadline = (1 + 1e-9) * policy_measures_.step_time - stages_.closing();
        auto schedule = dispatch(stages_, any_, blocking_sends_, policy, deadline);
        if (!schedule) return no_measures;
        if (schedule->ops == policy_order_) return policy_measures_;

        latest_order_ = schedule->ops;
        Measures measures;
        replay(Outline(std::move(*schedule)), blocking_sends_, {&stages_, 1}, {&measures, 1});
        if (beats(measures, best_.measures)) {
            best_ = {measures, policy, guide, best_.work};
            best_.policy.guide = nullptr;
        }
        return measures;
    }

    template <class Value>
    void vary(Value Policy::* rule, std::initializer_list<Value> values) {
        for (Value value : values) {
            Policy policy = policy_;
            policy.*rule = value;
            if (std::ranges::find(tried_, policy) != tried_.end()) continue;
            tried_.push_back(policy);
            const Measures measures = build(policy);
            if (!beats(measures, policy_measures_)) continue;
            policy_ = policy, policy_measures_ = measures;
            policy_order_.swap(latest_order_);
        }
    }

    Stages& stages_;
    const Placement& placement_;
    const Outline& any_;
    const bool blocking_sends_;
    const std::function<void()>& poll_;
    std::int64_t trials_left_;
    std::vector<Policy> tried_;
    Policy policy_;
    Measures policy_measures_ = no_measures;
    std::vector<std::vector<Op>> policy_order_, latest_order_;
    Built best_;
};

/// All that `dispatch` and `replay` read.
std::vector<double> costs_of(Stages& stages, const Outline& outline) {
    std::vector<double> costs{1.0 * outline.ranks(), 1.0 * outline.chunks(),
                              1.0 * outline.micro_batches(), stages.closing()};
    for (Index rank = 0; rank < outline.ranks(); ++rank) {
        costs.insert(costs.end(),
                     {stages.resident(rank), stages.peak(rank, -infinity),
                      stages.setting().memory_limit(rank), stages.rank(rank).late_reduce});
    }
    std::vector<PricedChunk*> seen;
    for (Index chunk = 0; chunk < outline.chunks(); ++chunk) {
        PricedChunk* const priced = stages.class_of(chunk);
        const auto place = std::ranges::find(seen, priced) - seen.begin();
        costs.insert(costs.end(), {1.0 * outline.rank_of(chunk), stages.send(chunk, Work::forward),
                                   double(place)});
        if (place < std::ssize(seen)) continue;
        seen.push_back(priced);
        for (Index kind = 0; kind < pass_kinds; ++kind) {
            const auto& [compute, link] = priced->pass(PassKind(kind));
            costs.insert(costs.end(), {compute.after_start, compute.after_link, link.after_start,
                                       link.after_link});
        }
        for (Index work = 0; work < work_kinds; ++work) {
            const auto& [rise, net] = priced->growth(Work(work));
            costs.insert(costs.end(), {rise, net});
        }
    }
    return costs;
}

class Memo {
  public:
    std::optional<Built> find(const std::vector<double>& costs) {
        const std::lock_guard lock(mutex_);
        const auto found = known_.find(costs);
        return found == known_.end() ? std::nullopt : std::optional(found->second);
    }

    void keep(const std::vector<double>& costs, const Built& built) {
        const std::lock_guard lock(mutex_);
        if ((figures_ += costs.size()) > most_figures) known_.clear(), figures_ = costs.size();
        known_.emplace(costs, built);
    }

  private:
    static constexpr std::size_t most_figures = 1 << 20;

    std::mutex mutex_;
    std::map<std::vector<double>, Built> known_;
    std::size_t figures_ = 0;
};

}  // namespace

bool beats(const Measures& a, const Measures& b) {
    const auto merit = [](const Measures& measures) {
        const auto [peak, excess] = measures.memory;
        return std::tuple(std::max(excess, 0.0), measures.step_time, peak);
    };
    return merit(a) < merit(b);
}

bool is_buildable(const Outline& outline) { return passes_of(outline) <= pass_budget; }

Built build_order(Stages& stages, const Placement& placement, bool blocking_sends, bool first_only,
                  const std::function<void()>& poll) {
    static Memo memo;
    std::vector<double> costs = costs_of(stages, placement.front().outline);
    costs.insert(costs.end(), {1.0 * blocking_sends, 1.0 * first_only});
    if (const auto known = memo.find(costs)) return *known;

    OrderSearch search(stages, placement, blocking_sends, poll);
    Built built = first_only ? search.first() : search.tuned();
    built.costs_hash = std::hash<std::string_view>{}(
        {reinterpret_cast<const char*>(costs.data()), costs.size() * sizeof(double)});
    memo.keep(costs, built);
    return built;
}

Outline order_of(const Built& built, Stages& stages, const Placement& placement,
                 bool blocking_sends) {
    Policy policy = built.policy;
    Schedule guide;
    if (built.guide != none) guide = placement[built.guide].outline.whole(), policy.guide = &guide;
    return Outline(
        dispatch(stages, placement.front().outline, blocking_sends, policy, infinity).value());
}

}  // namespace shardwright::pipeline
