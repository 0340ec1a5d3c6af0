#pragma once

#include <algorithm>
#include <atomic>
#include <exception>
#include <system_error>
#include <thread>
#include <vector>

#include "common/interrupt.hpp"

namespace shardwright {

/// Calls `work(i, poll)` for each `i` below `count`, on up to `threads` threads, this one included.
/// Long work calls `poll()` now and then; it throws once any thread has failed or Ctrl-C has come.
template <class Work>
void parallel_for(std::size_t count, int threads, Interrupt& interrupt, Work work) {
    struct Abandoned {};
    std::atomic<std::size_t> next = 0;
    std::atomic<bool> failed = false;
    std::exception_ptr failure;

    const auto drain = [&](bool on_calling_thread) {
        const auto poll = [&] {
            if (failed) throw Abandoned{};
            if (on_calling_thread) interrupt.poll();
        };
        try {
            for (std::size_t i = next++; i < count; i = next++) {
                poll();
                work(i, poll);
            }
        } catch (...) {
            if (!failed.exchange(true)) failure = std::current_exception();
        }
    };

    std::vector<std::thread> others;
    try {
        while (std::ssize(others) + 1 < threads && others.size() + 1 < count) {
            others.emplace_back(drain, false);
        }
    } catch (const std::system_error&) {
        // The system has no more threads to give; those that started share the work.
    }
    drain(true);
    for (std::thread& thread : others) thread.join();
    if (failure) std::rethrow_exception(failure);
}

}  // namespace shardwright
