#include "burst/overlap/proposals.hpp"

#include <numeric>
#include <optional>
#include <set>

#include "burst/costs.hpp"
#include "burst/overlap/lanes.hpp"
#include "burst/overlap/replay.hpp"
#include "burst/sequential.hpp"
#include "common/errors.hpp"

namespace shardwright::burst {
namespace {

/// A guess at what decides the step, which makes it a sum that can be minimised exactly.
struct Guess {
    Blend blend;
    /// The share of the reductions that backward does not hide.
    double exposed_sync;
    /// Whether a block's other branches hide some of a move within it.
    bool hides_moves = false;
};

constexpr Guess guesses[] = {
    {{0, 0}, 0.02},       {{0, 0}, 1},       {{0.5, 0.5}, 0.3},         {{0.8, 0.8}, 0.02},
    {{0.95, 0.95}, 0.02}, {{0.95, 0.95}, 1}, {{0.05, 0.9}, 0.02, true}, {{0.5, 0.95}, 0.02, true}};

/// They hide this share of it, but no more than that share of the block's own time.
constexpr double hidden_share = 0.75, most_hidden_share = 0.15;

/// Stages are tried where the update and exposed reductions take at least this share of a step.
constexpr double least_tail = 0.04;
constexpr Index stages_for_time[] = {2, 3, 4, 6, 8};
constexpr Index stages_for_memory[] = {2, 3, 4, 5, 6, 7, 8, 12, 16, 24, 32, 48, 64};

/// Each edge has its part of a send, as if all that read the same tensor had the same ranks.
/// Some of a move within one of `hiding` does not count.
std::vector<Exposure> exposures(const Step& step, std::span<const Block> hiding) {
    const Graph& graph = step.graph;
    const auto tensor = step.gradients.tensor;
    std::vector<Exposure> found;
    for (Index edge = 0; edge < std::ssize(tensor); ++edge) {
        const auto is_alike = [&](Index other) { return tensor[other] == tensor[edge]; };
        found.push_back({1.0 / std::ranges::count_if(graph.outputs(graph.src(edge)), is_alike)});
    }
    for (const auto [fork, join] : hiding) {
        Seconds busy = 0;
        for (Index task = fork + 1; task < join; ++task) {
            Seconds least = infinity;
            for (Index choice = 0; choice < graph.choices(); ++choice) {
                const Passes& passes = step.passes(task, choice);
                if (passes.amplification < infinity) least = std::min(least, passes.paced.slower());
            }
            busy += least;
        }
        for (Index edge = graph.first_input(fork + 1); edge < graph.first_input(join + 1); ++edge) {
            found[edge].hidden_share = hidden_share;
            found[edge].most_hidden = most_hidden_share * busy;
        }
    }
    return found;
}

class Proposer {
  public:
    Proposer(const Step& step, Index room, std::span<Seconds> own, Bytes most_held, Seconds cutoff,
             Work& work)
        : step_(step),
          graph_(step.graph),
          room_(room),
          own_(own),
          most_held_(most_held),
          cutoff_(cutoff),
          work_(work),
          replay_(step.graph, step.gradients) {}

    void run(std::span<const double> limits, std::int64_t work_cap, Dealers& dealers) {
        // A guess's best choices are also its best under any limit that they meet.
        std::vector<double> reached(std::size(guesses), infinity);
        std::set<std::vector<Index>> chosen;
        bool is_first = true;
        if (work_cap > 0) lanes_.emplace(step_, room_, dealers, work_);
        exposures_[false] = exposures(step_, {});
        exposures_[true] = exposures(step_, dealt_blocks());
        for (double limit : limits) {
            const Ceilings ceilings{limit, most_held_};
            const auto is_allowed = [&](Index task, Index choice) {
                return ceilings.allow(step_.passes(task, choice));
            };
            if (least_passes(is_allowed) >= cutoff_) return;
            for (std::size_t at = 0; at < reached.size(); ++at) {
                if (!is_first && reached[at] <= limit) continue;
                if (guesses[at].hides_moves && dealt_blocks().empty()) continue;
                if (work_.spent() > work_cap && !(is_first && (at == 0 || work_cap == 0))) return;
                const auto [choice, is_best] = choose(at, ceilings);
                if (choice.empty()) continue;
                Placement placement{choice, std::vector<Index>(graph_.tasks()), {}};
                placement.order = placement.first;
                std::iota(placement.order.begin(), placement.order.end(), 0);
                const Ceilings own{amplification(placement), most_held_};
                reached[at] = is_best ? own.amplification : infinity;
                if (!chosen.insert(choice).second || !has_a_chance(placement, own)) continue;
                try_out(placement, work_cap > 0);
                if (!lanes_) continue;
                try_out(lanes_->side_by_side(placement, {}), true);
                try_out(lanes_->side_by_side(placement, own), true);
            }
            is_first = false;
        }
    }

    std::vector<Proposal> found;

  private:
    std::span<const Block> dealt_blocks() const {
        return lanes_ ? lanes_->blocks() : std::span<const Block>{};
    }

    /// With every task at the fastest of the choices that it `may_have`, along the longest path or
    /// spread over all the room.
    Seconds least_passes(auto may_have) const {
        std::vector<Paced> finish(graph_.tasks());
        Paced area{};
        for (Index task = 0; task < graph_.tasks(); ++task) {
            Paced least = Paced::never(), least_area = least;
            for (Index choice = 0; choice < graph_.choices(); ++choice) {
                if (!may_have(task, choice)) continue;
                const Paced& own = step_.passes(task, choice).paced;
                least = min(least, own);
                least_area = min(least_area, own * graph_.width(task, choice));
            }
            area += least_area;
            finish[task] += least;
            for (Index edge : graph_.outputs(task)) {
                finish[graph_.dst(edge)] = max(finish[graph_.dst(edge)], finish[task]);
            }
        }
        return max(finish.back(), area * (1.0 / room_)).slower();
    }

    /// Whether any lanes could bring it under the cutoff.
    bool has_a_chance(const Placement& placement, Ceilings ceilings) const {
        const auto width = [&](Index task) { return graph_.width(task, placement.choice[task]); };
        std::vector<Index> widest;
        for (Index task = 0; task < graph_.tasks(); ++task) widest.push_back(width(task));
        for (const auto [fork, join] : dealt_blocks()) {
            for (Index task = fork + 1; task < join; ++task) {
                widest[task] = std::max({width(task), width(fork), width(join)});
            }
        }
        const auto may_have = [&](Index task, Index choice) {
            return graph_.width(task, choice) <= widest[task] &&
                   ceilings.allow(step_.passes(task, choice));
        };
        return least_passes(may_have) < cutoff_;
    }

    /// [task, choice]. A block's tasks share what its branches would gain side by side.
    std::vector<Seconds> guessed_times(Guess guess, Ceilings loosest) {
        std::vector<double> share(step_.table.size(), 1);
        if (lanes_) share = lanes_->shares(guess.blend, loosest);
        for (std::size_t cell = 0; cell < share.size(); ++cell) {
            const Passes& p = step_.table[cell];
            share[cell] *= guess.blend.both(p.paced);
            share[cell] += guess.exposed_sync * (p.sync + p.last_sync) + p.update;
        }
        return share;
    }

    SequentialChoices choose(std::size_t guess, Ceilings ceilings) {
        // The limits fall, so the first call has the loosest.
        if (guessed_[guess].empty()) guessed_[guess] = guessed_times(guesses[guess], ceilings);
        for (std::size_t cell = 0; cell < own_.size(); ++cell) {
            own_[cell] = ceilings.allow(step_.table[cell]) ? guessed_[guess][cell] : infinity;
        }
        try {
            return choose_sequential(graph_, work_, exposures_[guesses[guess].hides_moves]);
        } catch (const InvalidArray&) {  // its few tries on a tangled graph were all forbidden
            return {{}, false};
        }
    }

    double amplification(const Placement& placement) const {
        double highest = 0;
        for (Index task = 0; task < graph_.tasks(); ++task) {
            highest = std::max(highest, step_.passes(task, placement.choice[task]).amplification);
        }
        return highest;
    }

    void try_out(const Placement& placement, bool in_stages_too) {
        if (!is_allowed(placement) || !seen_.insert(placement).second) return;
        const Outcome outcome = offer(placement, 0);
        // Stages cannot shorten the passes; `offer` holds them to that.
        if (!in_stages_too || outcome.passes >= cutoff_) return;
        if (outcome.step - outcome.passes >= least_tail * outcome.step) {
            stage(placement, outcome, stages_for_time,
                  [](const Passes& p) { return p.update + p.sync; });
        }
        if (outcome.held > most_held_ / 2) {
            stage(placement, outcome, stages_for_memory, [](const Passes& p) { return p.held; });
        }
    }

    void stage(const Placement& placement, const Outcome& outcome, std::span<const Index> counts,
               double (*load_of)(const Passes&)) {
        const Index used = extent(graph_, placement);
        std::vector<double> load(graph_.tasks());
        for (Index task = 0; task < graph_.tasks(); ++task) {
            load[task] = load_of(step_.passes(task, placement.choice[task]));
        }
        std::set<Placement> tried{placement};
        for (Index stages : counts) {
            for (Index room : {used, room_for(graph_, used, stages)}) {
                const Placement staged = in_stages(step_, placement, load, stages, room);
                if (is_allowed(staged) && tried.insert(staged).second)
                    offer(staged, outcome.passes);
            }
        }
    }

    bool is_allowed(const Placement& placement) const {
        if (extent(graph_, placement) > graph_.gpus()) return false;
        for (Index task = 1; task + 1 < graph_.tasks(); ++task) {
            const Ranks ranks{placement.first[task], graph_.width(task, placement.choice[task])};
            if (!graph_.allows(ranks)) return false;
        }
        return true;
    }

    Outcome offer(const Placement& placement, Seconds floor) {
        tasks_.clear();
        sends_.clear();
        for (Index task = 0; task < graph_.tasks(); ++task) {
            const Index choice = placement.choice[task];
            tasks_.push_back(
                {&step_.passes(task, choice), {placement.first[task], graph_.width(task, choice)}});
        }
        for (Index edge = 0; edge < graph_.first_input(graph_.tasks()); ++edge) {
            sends_.push_back(step_.one_way(edge, transfer(graph_, placement, edge)));
        }
        const Outcome outcome = replay_.run(tasks_, sends_, placement.order);
        work_.spend(graph_.tasks() * 64);
        if (meets(floor, outcome.passes) && outcome.step < cutoff_ && outcome.held <= most_held_) {
            found.push_back({outcome.step, placement});
        }
        return outcome;
    }

    const Step& step_;
    const Graph& graph_;
    Index room_;
    std::span<Seconds> own_;
    Bytes most_held_;
    Seconds cutoff_;
    Work& work_;
    Replay replay_;
    /// [whether a guess hides moves]
    std::vector<Exposure> exposures_[2];
    std::optional<Lanes> lanes_;
    std::vector<Seconds> guessed_[std::size(guesses)];
    std::set<Placement> seen_;
    std::vector<Assigned> tasks_;
    std::vector<Seconds> sends_;
};

}  // namespace

Proposals propose(const Tables& tables, const Gradients& gradients, std::span<const Passes> passes,
                  Index room, std::span<const double> limits, Bytes most_held, Seconds cutoff,
                  std::int64_t work_cap, Dealers& dealers, Interrupt interrupt) {
    if (room < 1 || room > tables.gpus) reject("room is ", room, "; it must be 1 to the GPUs");
    std::vector<Seconds> own(passes.size());
    Tables guessed = tables;
    guessed.own = own;
    const Graph graph(guessed);
    const Step step{graph, gradients, passes};
    Work work(interrupt);
    Proposer proposer(step, room, own, most_held, cutoff, work);
    proposer.run(limits, work_cap, dealers);
    std::ranges::stable_sort(proposer.found, {}, &Proposal::step);
    return {std::move(proposer.found), work.spent()};
}

}  // namespace shardwright::burst
