#include "pipeline/schedule/laps.hpp"

#include <algorithm>

namespace shardwright::pipeline {
namespace {

/// A longer cycle is replayed in full.
constexpr Index longest_cycle = 64;
/// A trial costs one cycle, and more if it fails.
constexpr Index fewest_cycles_to_try = 3;

}  // namespace

void Laps::start(std::span<const Seconds> state, Index laps, Index links) {
    state_.assign(state.begin(), state.end());
    past_ = state_;
    route_.clear();
    size_ = state.size(), links_ = links;
    left_ = laps, run_ = credit_ = trial_.cycle = 0;
}

void Laps::advance() {
    ++run_;
    if (trial_.cycle > 0) {
        credit_ -= 2;
        if (--trial_.laps_left == 0) judge_trial();
        return;
    }
    if (route_.empty() || route_.back().times > 1 || route_.back().end != run_ - 1)
        route_.push_back({run_ - 1, run_ - 1, 1});
    ++route_.back().end, ++credit_;
    if (--left_ == 0) return;

    if (past_.size() > 4 * longest_cycle * size_)
        past_.erase(past_.begin(), past_.end() - 2 * longest_cycle * size_);
    past_.insert(past_.end(), state_.begin(), state_.end());
    const auto known = Index(past_.size() / size_) - 1;
    for (Index cycle = 1; cycle <= std::min(known, longest_cycle); ++cycle) {
        if (moves_as_one(cycle)) return finish(cycle);
    }
    const Index longest = std::min({known / 2, left_ / fewest_cycles_to_try, longest_cycle});
    for (Index cycle = 1; cycle <= longest && credit_ > 0; ++cycle) {
        if (!moves_as_before(cycle)) continue;
        trial_ = {cycle, 0, left_ / cycle + 1, 0, 0, run_ - cycle, none};
        return try_cycles(left_ / cycle);
    }
}

bool Laps::moves_as_one(Index cycle) const {
    const Seconds *now = before(0), *then = before(cycle);
    const Seconds gain = now[0] - then[0];
    for (std::size_t i = 1; i < size_; ++i) {
        const Seconds own = now[i] - then[i];
        if (own != gain && (own != 0 || i < size_ - links_)) return false;
    }
    return true;
}

bool Laps::moves_as_before(Index cycle) const {
    const Seconds *now = before(0), *then = before(cycle), *first = before(2 * cycle);
    for (std::size_t i = 0; i < size_; ++i) {
        if (now[i] - then[i] != then[i] - first[i]) return false;
    }
    return true;
}

/// Makes the state a past one, moved `times` times as the last cycle moved it.
void Laps::move(Index laps_back, Index cycle, Index times) {
    const Seconds *from = before(laps_back), *now = before(0), *then = before(cycle);
    for (std::size_t i = 0; i < size_; ++i) state_[i] = from[i] + times * (now[i] - then[i]);
}

void Laps::finish(Index cycle) {
    const Index times = left_ / cycle, rest = left_ % cycle, first = run_ - cycle;
    move(cycle - rest, cycle, times + 1);
    route_.push_back({first, run_, times});
    route_.push_back({first, first + rest, 1});
    left_ = 0;
}

/// Runs the last of `count` further cycles.
void Laps::try_cycles(Index count) {
    trial_.tried = count, trial_.laps_left = trial_.cycle;
    move(0, trial_.cycle, count - 1);
}

void Laps::judge_trial() {
    const Index cycle = trial_.cycle;
    const Seconds *now = before(0), *then = before(cycle);
    bool holds = true;
    for (std::size_t i = 0; i < size_; ++i)
        holds &= state_[i] == now[i] + trial_.tried * (now[i] - then[i]);
    (holds ? trial_.good : trial_.bad) = trial_.tried;
    if (holds) trial_.good_lap = run_ - cycle;
    if (trial_.bad - trial_.good > 2) return try_cycles((trial_.good + trial_.bad) / 2);

    move(0, cycle, trial_.good);
    if (trial_.good > 0) {
        // At either end of the range two paths may tie, so the trial stands only for itself.
        route_.push_back({trial_.first_lap, trial_.first_lap + cycle, trial_.good - 1});
        route_.push_back({trial_.good_lap, trial_.good_lap + cycle, 1});
    }
    left_ -= trial_.good * cycle, credit_ += trial_.good * cycle;
    past_ = state_;
    trial_.cycle = 0;
}

}  // namespace shardwright::pipeline
