#include "burst/overlap/bound/bound.hpp"

#include <map>

#include "burst/costs.hpp"
#include "burst/overlap/bound/walk.hpp"

namespace shardwright::burst {
namespace {

/// The host's shares in the blends that are tried. The bound changes fastest near 1.
constexpr double hosts[] = {0, 0.3, 0.55, 0.75, 0.88, 0.96, 1};
constexpr Index last_host = std::size(hosts) - 1;
/// Branches side by side shorten the host's time most, and that is longest in backward. So blocks
/// are tightened at these blends, each with more of the host than the one before.
constexpr Blend ladder[] = {{0, 0},    {0, 0.3},  {0, 0.55}, {0, 0.7}, {0, 0.85},
                            {0.05, 1}, {0.25, 1}, {0.45, 1}, {0.7, 1}, {1, 1}};
constexpr std::int64_t most_work = 400'000'000;

/// To compare blends, and then for the best of them while the gap is above each one's.
constexpr Effort rough{4, 0.15};
constexpr std::pair<Effort, double> closer[] = {
    {{24, 0.06}, 0.04}, {{96, 0.03}, 0.08}, {{256, 0.02}, 0.12}};
constexpr std::int64_t most_rough_work = 100'000'000, most_closer_work = 160'000'000;
/// Once the gap is below this, each gets a quarter of that work.
constexpr double fair_gap = 0.12;

/// Where to start on the ladder, from the untightened bounds: those at the two paces, and the blend
/// with the highest.
Index first_rung(Seconds on_device, Seconds on_host, Blend best) {
    if (on_device > 0.8 * on_host || best.backward_host < 0.85) return 3;
    return on_device > 0.4 * on_host ? 7 : 8;
}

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
        const Seconds on_host = untightened(last_host), on_device = is_met() ? 0 : untightened(0);
        Blend blend = even(best_host(on_host > on_device ? last_host : 0));
        climb(first_rung(on_device, on_host, blend));
        if (!tightened_.empty()) {
            look_closer();
            blend = tightened_.begin()->second.relaxed.blend;
        }
        const std::vector<bool> kept = without_skips(step_.graph);
        for (Update update : {Update::of_group, Update::of_mean}) {
            if (kept != all_ && !is_met()) take(chain(blend, update, kept));
        }
        const Index gpus = step_.graph.gpus(), domain = step_.graph.domain_size();
        if (gpus > domain && gpus % domain != 0 && !is_met()) {
            take(chain(blend, Update::of_full_domains, kept));
        }
        return is_met() ? known_ : bound_;
    }

  private:
    /// By their bounds, highest first.
    using Chains = std::multimap<Seconds, RelaxedChain, std::greater<>>;

    static Blend even(Index host) { return {hosts[host], hosts[host]}; }

    bool is_met() const { return meets(known_, bound_); }

    std::int64_t budget(std::int64_t most) const {
        return known_ <= bound_ * (1 + fair_gap) ? most / 4 : most;
    }

    RelaxedChain chain(Blend blend, Update update, const std::vector<bool>& kept) const {
        return {{step_, ceilings_, blend, update}, kept, work_};
    }

    Seconds take(const RelaxedChain& chain) {
        const Seconds own = walk(chain, known_, work_);
        bound_ = std::max(bound_, own);
        return own;
    }

    Seconds untightened(Index host) { return take(chain(even(host), Update::of_group, all_)); }

    /// The bound is about concave in the blend, so this steps in from the higher end of `hosts` for
    /// as long as it rises.
    Index best_host(Index end) {
        const Index step = end == 0 ? 1 : -1;
        Index best = end;
        for (; best + step != last_host - end; best += step) {
            const Seconds highest = bound_;
            if (is_met() || work_.spent() > most_work || untightened(best + step) <= highest) break;
        }
        return best;
    }

    /// Likewise along the ladder, with tightened blocks.
    void climb(Index start) {
        const std::int64_t cap = std::min(work_.spent() + budget(most_rough_work), most_work);
        if (!rises_at(ladder[start], cap)) return;
        Index rung = start;
        while (rung + 1 < std::ssize(ladder) && rises_at(ladder[rung + 1], cap)) ++rung;
        while (rung <= start && rung > 0 && rises_at(ladder[rung - 1], cap)) --rung;
    }

    /// Tightens a chain roughly, and gives whether it is the best so far.
    bool rises_at(Blend blend, std::int64_t cap) {
        if (work_.spent() >= cap || is_met()) return false;
        RelaxedChain own = chain(blend, Update::of_mean, all_);
        own.tighten(rough, cap, work_);
        const Seconds found = take(own);
        const auto place = tightened_.emplace(found, std::move(own));
        return place == tightened_.begin();
    }

    void look_closer() {
        const std::int64_t start = work_.spent(), cap = start + budget(most_closer_work);
        for (const auto& [effort, gap] : closer) {
            if (work_.spent() >= cap || known_ <= bound_ * (1 + gap)) return;
            const bool is_first = work_.spent() == start;
            tighten(tightened_.begin(), effort, cap);
            // A rough look can put two blends in the wrong order.
            if (is_first && tightened_.size() > 1 && work_.spent() < start + most_closer_work / 4) {
                tighten(std::next(tightened_.begin()), effort, cap);
            }
        }
    }

    void tighten(Chains::iterator place, Effort effort, std::int64_t cap) {
        auto entry = tightened_.extract(place);
        entry.mapped().tighten(effort, cap, work_);
        entry.key() = take(entry.mapped());
        tightened_.insert(std::move(entry));
    }

    const Step& step_;
    Ceilings ceilings_;
    Seconds known_;
    Work& work_;
    /// True for each edge.
    std::vector<bool> all_;
    Seconds bound_ = 0;
    Chains tightened_;
};

}  // namespace

Seconds bound_step(const Step& step, Ceilings ceilings, Seconds known, Interrupt interrupt) {
    Work work(interrupt);
    return Bounder(step, ceilings, known, work).run();
}

}  // namespace shardwright::burst
