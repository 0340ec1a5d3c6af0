#include "burst/overlap/replay.hpp"

#include <numeric>

#include "common/errors.hpp"

namespace shardwright::burst {

Seconds Replay::Stream::run(Seconds ready, Seconds duration, Lanes a, Lanes b) {
    for (const Lanes& lanes : {a, b}) {
        for (Index lane = lanes.first; lane < lanes.end; ++lane)
            ready = std::max(ready, free[lane]);
    }
    for (const Lanes& lanes : {a, b}) {
        for (Index lane = lanes.first; lane < lanes.end; ++lane) free[lane] = ready + duration;
    }
    return ready + duration;
}

Outcome Replay::run(std::span<const Assigned> tasks, std::span<const Seconds> sends,
                    std::span<const Index> order) {
    tasks_ = tasks;
    sends_ = sends;
    order_ = order.subspan(1, order.size() - 2);
    find_lanes();
    share_sends();
    close_buckets();
    const Seconds there = std::max(forward(by_device), forward(by_host));
    Seconds computed = 0, reduced = 0;
    for (Pace pace : {by_device, by_host}) {
        reduced = std::max(reduced, backward(pace));
        computed = std::max(computed, std::ranges::max(compute_.free));
    }
    return {.step = there + reduced + most_on_a_lane(&Passes::update),
            .held = most_on_a_lane(&Passes::held),
            .passes = there + computed};
}

void Replay::find_lanes() {
    borders_.clear();
    for (const Assigned& task : tasks_) {
        for (Index rank : {task.ranks.first, task.ranks.end()}) {
            const auto place = std::ranges::lower_bound(borders_, rank);
            if (place == borders_.end() || *place != rank) borders_.insert(place, rank);
        }
    }
    const auto lane = [&](Index rank) -> Index {
        return std::ranges::lower_bound(borders_, rank) - borders_.begin();
    };
    lanes_.clear();
    for (const auto& [_, ranks] : tasks_) lanes_.push_back({lane(ranks.first), lane(ranks.end())});
}

void Replay::share_sends() {
    sent_by_.resize(sends_.size());
    sent_from_.resize(tasks_.size());
    for (std::vector<Index>& edges : sent_from_) edges.clear();
    for (Index task : order_) {
        for (Index edge = graph_.first_input(task); edge < graph_.first_input(task + 1); ++edge) {
            if (sends_[edge] == 0) continue;
            std::vector<Index>& sent = sent_from_[graph_.src(edge)];
            const auto alike = std::ranges::find_if(sent, [&](Index other) {
                return sends_[other] == sends_[edge] &&
                       gradients_.tensor[other] == gradients_.tensor[edge] &&
                       lanes_[graph_.dst(other)] == lanes_[task];
            });
            sent_by_[edge] = alike == sent.end() ? sent.emplace_back(edge) : *alike;
        }
    }
}

/// A group of ranks reduces its part of a bucket after its first task in that bucket, which
/// backward runs last.
void Replay::close_buckets() {
    struct Group {
        Lanes lanes;
        Index first_task, closer;
        Seconds latency;
    };
    std::vector<Group> groups;
    reduces_.assign(tasks_.size(), 0);
    for (Index task : order_) {
        auto group = std::ranges::find(groups, lanes_[task], &Group::lanes);
        if (group == groups.end()) group = groups.insert(group, {lanes_[task], task, task, 0});
        if (gradients_.bucket[group->closer] != gradients_.bucket[task]) {
            group->closer = task;
            group->latency = 0;
        }
        const Passes& passes = *tasks_[task].passes;
        reduces_[group->closer] +=
            passes.sync + std::max(passes.sync_latency - group->latency, 0.0);
        group->latency = std::max(group->latency, passes.sync_latency);
        reduces_[group->first_task] += passes.last_sync;
    }
}

void Replay::clear() {
    for (Stream* stream : {&compute_, &link_, &reduction_}) stream->free.assign(borders_.size(), 0);
    ready_.assign(tasks_.size(), 0);
    arrival_.resize(sends_.size());
}

Seconds Replay::forward(Pace pace) {
    clear();
    for (Index task : order_) {
        const Seconds duration = tasks_[task].passes->paced.forward[pace];
        const Seconds done = compute_.run(ready_[task], duration, lanes_[task]);
        for (Index edge : sent_from_[task]) {
            arrival_[edge] = link_.run(done, sends_[edge], lanes_[task], lanes_[graph_.dst(edge)]);
        }
        for (Index edge : graph_.outputs(task)) {
            const Index reader = graph_.dst(edge);
            if (reader + 1 == graph_.tasks()) continue;
            const Seconds arrival = sends_[edge] == 0 ? done : arrival_[sent_by_[edge]];
            ready_[reader] = std::max(ready_[reader], arrival);
        }
    }
    return std::ranges::max(compute_.free);
}

Seconds Replay::backward(Pace pace) {
    clear();
    for (auto turn = order_.rbegin(); turn != order_.rend(); ++turn) {
        const Index task = *turn;
        const Lanes own = lanes_[task];
        const Seconds done =
            compute_.run(ready_[task], tasks_[task].passes->paced.backward[pace], own);
        for (Index edge = graph_.first_input(task); edge < graph_.first_input(task + 1); ++edge) {
            const Index source = graph_.src(edge);
            Seconds arrival = done;
            if (sends_[edge] > 0 && gradients_.returns[edge] && sent_by_[edge] == edge) {
                arrival = link_.run(done, sends_[edge], own, lanes_[source]);
                // It goes ahead of the reductions that wait, and holds them up for as long.
                for (Index lane = 0; lane < std::ssize(borders_); ++lane) {
                    if (!own.has(lane) && !lanes_[source].has(lane)) continue;
                    reduction_.run(done, sends_[edge], {lane, lane + 1});
                }
            }
            ready_[source] = std::max(ready_[source], arrival);
        }
        if (reduces_[task] > 0) reduction_.run(done, reduces_[task], own);
    }
    return std::max(std::ranges::max(compute_.free), std::ranges::max(reduction_.free));
}

double Replay::most_on_a_lane(double Passes::* amount) {
    load_.assign(borders_.size(), 0);
    for (Index task = 1; task + 1 < graph_.tasks(); ++task) {
        for (Index lane = lanes_[task].first; lane < lanes_[task].end; ++lane) {
            load_[lane] += tasks_[task].passes->*amount;
        }
    }
    return std::ranges::max(load_);
}

std::vector<Seconds> replay_uniform(std::span<const Passes> passes, std::span<const Index> bucket) {
    const Index tasks = bucket.size();
    if (tasks < 2) reject("there must be two tasks");
    check_passes(passes, bucket);
    // On the same ranks, any graph runs as a chain with nothing to send.
    std::vector<Index> ends(tasks), ones(tasks, 1);
    std::iota(ends.begin(), ends.end(), 0);
    const std::vector<Seconds> zeros(tasks);
    const auto edges = std::span(ends).first(tasks - 1);
    const auto sends = std::span(zeros).first(tasks - 1);
    const Graph chain({tasks, 1, 1, 1, 1, ones, zeros, edges, std::span(ends).subspan(1), sends});
    Replay replay(chain, {bucket, edges, edges});

    std::vector<Seconds> steps(passes.size() / tasks);
    std::vector<Assigned> assigned(tasks);
    for (std::size_t choice = 0; choice < steps.size(); ++choice) {
        for (Index task = 0; task < tasks; ++task) {
            assigned[task] = {&passes[task * steps.size() + choice], {0, 1}};
        }
        steps[choice] = replay.run(assigned, sends, ends).step;
    }
    return steps;
}

}  // namespace shardwright::burst
