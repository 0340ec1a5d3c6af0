#pragma once

#include <cstdint>

#include "common/interrupt.hpp"

namespace shardwright::burst {

/// Counts a search's steps. The cap is in steps, not seconds, so that results repeat exactly.
class Work {
  public:
    explicit Work(Interrupt interrupt) : interrupt_(interrupt) {}

    void spend(std::int64_t steps) {
        spent_ += steps;
        if (spent_ < next_poll_) return;
        next_poll_ = spent_ + steps_between_polls;
        interrupt_.poll();
    }

    std::int64_t spent() const { return spent_; }

  private:
    static constexpr std::int64_t steps_between_polls = 1 << 14;

    Interrupt interrupt_;
    std::int64_t spent_ = 0;
    std::int64_t next_poll_ = steps_between_polls;
};

}  // namespace shardwright::burst
