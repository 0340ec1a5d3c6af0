#include "burst/overlap/bound/bound.hpp"

#include <optional>

#include "burst/costs.hpp"
#include "burst/overlap/bound/walk.hpp"

namespace shardwright::burst {
namespace {

/// The host's shares in the blends that are tried. The bound changes fastest near 1.
constexpr double hosts[] = {0, 0.3, 0.55, 0.75, 0.88, 0.96, 1};
/// Their order. The two ends come first, as a large graph may have time for no more.
constexpr std::size_t turns[] = {6, 0, 2, 3, 4, 5, 1};
/// The device often sets the pace of forward where the host sets that of backward. So forward is
/// also tried with these parts of the host's share.
constexpr double forward_parts[] = {0.7, 0.3, 0};
/// A rough look loses about this much more where both paces count, as fewer ways beat others.
constexpr double rough_bias = 0.005;
constexpr std::int64_t most_work = 400'000'000;

/// To compare blends, and then for the best of them.
constexpr Effort rough{12, 0.12};
constexpr Effort closer[] = {{48, 0.06}, {160, 0.03}};
constexpr std::int64_t most_rough_work = 100'000'000, most_closer_work = 130'000'000;

/// For each edge, whether it skips no chain of tasks. Without the skips, a U-Net is a chain.
std::vector<bool> without_skips(const Graph& graph) {
    std::vector<bool> kept(graph.first_input(graph.tasks()), true);
    // For each task, the first of the tasks before it that each feed the next.
    std::vector<Index> run_from(graph.tasks());
    for (Index task = 1; task < graph.tasks(); ++task) {
        const Index first = graph.first_input(task), end = graph.first_input(task + 1);
        run_from[task] = task;
        for (Index edge = first; edge < end; ++edge) {
            if (graph.src(edge) == task - 1) run_from[task] = run_from[task - 1];
        }
        for (Index edge = first; edge < end; ++edge) {
            kept[edge] = graph.src(edge) == task - 1 || graph.src(edge) < run_from[task];
        }
    }
    return kept;
}

/// Takes the highest of several bounds, with most effort on the blend that promises most.
class Bounder {
  public:
    Bounder(const Step& step, Ceilings ceilings, Seconds known, Work& work)
        : step_(step),
          ceilings_(ceilings),
          known_(known),
          work_(work),
          all_(step.graph.first_input(step.graph.tasks()), true) {}

    Seconds run() {
        const std::size_t host = try_hosts();
        Blend blend = even(host);
        climb_from(host);
        if (best_) {
            blend = best_->relaxed.blend;
            look_closer(*best_);
        }
        const std::vector<bool> kept = without_skips(step_.graph);
        for (Update update : {Update::of_group, Update::of_mean}) {
            if (kept != all_ && !is_met()) take(chain(blend, update, kept));
        }
        return is_met() ? known_ : bound_;
    }

  private:
    static Blend even(std::size_t host) { return {hosts[host], hosts[host]}; }

    bool is_met() const { return meets(known_, bound_); }

    RelaxedChain chain(Blend blend, Update update, const std::vector<bool>& kept) const {
        return {{step_, ceilings_, blend, update}, kept, work_};
    }

    Seconds take(const RelaxedChain& chain) {
        const Seconds own = walk(chain, known_, work_);
        bound_ = std::max(bound_, own);
        return own;
    }

    /// Gives the place in `hosts` with the highest bound.
    std::size_t try_hosts() {
        Seconds found[std::size(hosts)] = {};
        for (std::size_t turn = 0; turn < std::size(turns) && !is_met(); ++turn) {
            if (turn >= 2 && work_.spent() > most_work) break;
            found[turns[turn]] = take(chain(even(turns[turn]), Update::of_group, all_));
        }
        return std::ranges::max_element(found) - found;
    }

    /// The bound is about concave in the blend, so this steps on for as long as it rises.
    void climb_from(std::size_t start) {
        const std::int64_t cap = std::min(work_.spent() + most_rough_work, most_work);
        if (!rises_at(even(start), cap)) return;
        for (double part : forward_parts) {
            const Blend uneven{part * hosts[start], hosts[start]};
            if (start == 0 || !rises_at(uneven, cap, rough_bias)) break;
        }
        if (best_->relaxed.blend != even(start)) return;
        std::size_t host = start;
        while (host > 0 && rises_at(even(host - 1), cap)) --host;
        if (host < start) return;
        while (host + 1 < std::size(hosts) && rises_at(even(host + 1), cap)) ++host;
    }

    /// Tightens a chain roughly, and keeps it if it is the best so far.
    bool rises_at(Blend blend, std::int64_t cap, double bias = 0) {
        if (work_.spent() >= cap || is_met()) return false;
        RelaxedChain own = chain(blend, Update::of_mean, all_);
        own.tighten(rough, cap, work_);
        const Seconds found = take(own);
        if (found * (1 + bias) <= best_bound_) return false;
        best_bound_ = found;
        best_.emplace(std::move(own));
        return true;
    }

    void look_closer(RelaxedChain& chain) {
        const std::int64_t cap = work_.spent() + most_closer_work;
        for (Effort effort : closer) {
            if (work_.spent() >= cap || is_met()) return;
            chain.tighten(effort, cap, work_);
            take(chain);
        }
    }

    const Step& step_;
    Ceilings ceilings_;
    Seconds known_;
    Work& work_;
    /// True for each edge.
    std::vector<bool> all_;
    Seconds bound_ = 0;
    /// Of the chains that were tightened, the one with the highest bound.
    std::optional<RelaxedChain> best_;
    Seconds best_bound_ = 0;
};

}  // namespace

Seconds bound_step(const Step& step, Ceilings ceilings, Seconds known, Interrupt interrupt) {
    Work work(interrupt);
    return Bounder(step, ceilings, known, work).run();
}

}  // namespace shardwright::burst
