#pragma once

#include <algorithm>
#include <array>
#include <queue>
#include <vector>

#include "common/units.hpp"

namespace shardwright {

/// Running tasks by finish time; equal times come out in the order they went in.
///
/// Few tasks run at once in most graphs, so the earliest ones sit in a short sorted ring, where a
/// pop is free and a push moves a few entries. The rest overflow into a heap.
class EventQueue {
  public:
    struct Event {
        Seconds time;
        Index order;
        Index task;

        bool operator>(const Event& other) const {
            return time != other.time ? time > other.time : order > other.order;
        }
    };

    bool empty() const { return head_ == tail_ && overflow_.empty(); }

    void push(Seconds time, Index task) {
        const Event event{time, pushed_++, task};
        if (tail_ - head_ == capacity) [[unlikely]] {
            overflow_.push(event);
            return;
        }
        // A short task belongs near the front, so it goes in from there.
        unsigned at;
        if (head_ != tail_ && time < slot(head_ + (tail_ - head_) / 2).time) {
            for (at = --head_; slot(at + 1).time <= time; ++at) slot(at) = slot(at + 1);
        } else {
            for (at = tail_++; at != head_ && slot(at - 1).time > time; --at)
                slot(at) = slot(at - 1);
        }
        slot(at) = event;
    }

    Event pop() {
        if (!overflow_.empty() && (head_ == tail_ || slot(head_) > overflow_.top())) [[unlikely]] {
            const Event event = overflow_.top();
            overflow_.pop();
            return event;
        }
        return slot(head_++);
    }

  private:
    static constexpr unsigned capacity = 64;

    Event& slot(unsigned position) { return ring_[position % capacity]; }

    std::array<Event, capacity> ring_;
    unsigned head_ = 0;
    unsigned tail_ = 0;
    Index pushed_ = 0;
    std::priority_queue<Event, std::vector<Event>, std::greater<>> overflow_;
};

}  // namespace shardwright
