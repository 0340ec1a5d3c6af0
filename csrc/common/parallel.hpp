#pragma once

#include <algorithm>
#include <atomic>
#include <exception>
#include <system_error>
#include <thread>
#include <vector>

#include "common/interrupt.hpp"

namespace shardwright {

/// What each of so many threads keeps for itself.
template <class Own>
std::vector<Own> one_for_each(int threads) {
    return std::vector<Own>(std::clamp(threads, 1, 1024));
}

/// Calls `work(i, own, poll)` for each `i` below `count`, on at most one thread for each of `owns`,
/// this one included.
/// Long work calls `poll()` now and then; it throws once any thread has failed or Ctrl-C has come.
template <class Own, class Work>
void parallel_for(std::size_t count, std::vector<Own>& owns, Interrupt& interrupt, Work work) {
    struct Abandoned {};
    std::atomic<std::size_t> next = 0;
    std::atomic<bool> failed = false;
    std::exception_ptr failure;

    const auto drain = [&](std::size_t thread) {
        const auto poll = [&] {
            if (failed) throw Abandoned{};
            if (thread == 0) interrupt.poll();
        };
        try {
            for (std::size_t i = next++; i < count; i = next++) {
                poll();
                work(i, owns[thread], poll);
            }
        } catch (...) {
            if (!failed.exchange(true)) failure = std::current_exception();
        }
    };

    std::vector<std::thread> others;
    try {
        while (others.size() + 1 < std::min(owns.size(), count))
            others.emplace_back(drain, others.size() + 1);
    } catch (const std::system_error&) {
        // The system has no more threads to give; those that started share the work.
    }
    drain(0);
    for (std::thread& thread : others) thread.join();
    if (failure) std::rethrow_exception(failure);
}

}  // namespace shardwright
