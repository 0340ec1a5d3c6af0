#pragma once

#include <chrono>

namespace shardwright {

/// Lets a long loop honour Ctrl-C. Only the thread that entered the core may poll.
class Interrupt {
  public:
    /// `check` throws if the work should stop. Without one, nothing interrupts.
    explicit Interrupt(void (*check)() = nullptr) : check_(check) {}

    /// Costs one clock reading, so call it every few microseconds at most.
    void poll() {
        if (check_ == nullptr || Clock::now() < due_) return;
        check_();
        due_ = Clock::now() + period;
    }

  private:
    using Clock = std::chrono::steady_clock;
    static constexpr std::chrono::milliseconds period{50};

    void (*check_)();
    Clock::time_point due_ = Clock::now() + period;
};

}  // namespace shardwright
