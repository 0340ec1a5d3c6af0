#pragma once

#include <span>
#include <vector>

#include "pipeline/schedule/program.hpp"

namespace shardwright::pipeline {

/// Where a lap reads one time of its state, and where it leaves that for the next lap.
template <class Time>
struct Handover {
    Time *before, *after;
};

/// A loop's state, links last. A `Rank` has the times `compute`, `sender` and `link`.
template <class Rank, class Time>
std::vector<Handover<Time>> loop_state(const Loop& loop, bool blocking_sends, std::span<Rank> ranks,
                                       Time* mailboxes) {
    std::vector<Handover<Time>> state;
    state.reserve(3 * ranks.size() + loop.carried.size());
    for (Rank& rank : ranks) state.push_back({&rank.compute, &rank.compute});
    for (const auto [before, after] : loop.carried)
        state.push_back({&mailboxes[before], &mailboxes[after]});
    for (Index rank : loop.senders) {
        if (!blocking_sends) state.push_back({&ranks[rank].sender, &ranks[rank].sender});
    }
    for (Rank& rank : ranks) state.push_back({&rank.link, &rank.link});
    return state;
}

/// Takes one setting through a program's loop, and skips the laps whose outcome it can prove.
///
/// The state is every time that one lap hands to the next. A lap is a function of it made of sums
/// and maxima, and the sums are exact. That allows two jumps, over cycles of one or more laps.
/// - If a cycle moved every time by the same amount, so will all later ones.
/// - If two cycles in a row moved the times by `d`, whose entries differ, some streams are gaining
///   on others. The cycle's outcome from `state + n × d` is convex in `n`. So if a trial from there
///   moves them by `d` too, so does every cycle between. If not, bisection finds the last that
///   does.
class Laps {
  public:
    /// Laps that follow each other `times` times. They are numbered as they were run, from 0.
    struct Stretch {
        Index first, end, times;
    };

    /// The last `links` times of the state are of links, which a lap either moves or never reads.
    void start(std::span<const Seconds> state, Index laps, Index links);

    /// Where the next lap starts or, once `is_done`, the state after the loop. Overwrite it with
    /// that lap's outcome, and call `advance`.
    std::span<Seconds> state() { return state_; }
    void advance();
    bool is_done() const { return left_ == 0; }

    /// The whole loop. Each lap takes the same longest paths as the one that stands for it.
    std::span<const Stretch> route() const { return route_; }

  private:
    /// A search for the most cycles that move the state as the last two did.
    struct Trial {
        Index cycle = 0;  ///< in laps; 0 if there is no search
        Index good, bad;  ///< numbers of further cycles
        Index tried, laps_left;
        Index first_lap;  ///< of the cycle that the skipped ones repeat
        Index good_lap;   ///< the first of the trial that proved `good`
    };

    const Seconds* before(Index laps) const { return &past_[past_.size() - (laps + 1) * size_]; }
    bool moves_as_one(Index cycle) const;
    bool moves_as_before(Index cycle) const;
    void move(Index laps_back, Index cycle, Index times);
    void finish(Index cycle);
    void try_cycles(Index count);
    void judge_trial();

    std::vector<Seconds> state_;
    std::vector<Seconds> past_;  ///< the states since the last jump, end to end
    std::vector<Stretch> route_;
    std::size_t size_ = 0, links_ = 0;
    Index left_ = 0, run_ = 0;
    Index credit_ = 0;  ///< laps done or skipped, less twice those spent on trials
    Trial trial_;
};

}  // namespace shardwright::pipeline
