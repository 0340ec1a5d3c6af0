#include "bindings/c_api.h"

#include <cstdio>

#include "bindings/bindings.hpp"
#include "burst/branches.hpp"
#include "burst/chain.hpp"
#include "engine/simulate.hpp"

namespace shardwright::bindings {
namespace {

/// No exception may reach a C caller.
template <class Work>
int reporting_to(char* error, Work work) noexcept {
    try {
        work();
        return 0;
    } catch (const std::exception& thrown) {
        if (error != nullptr) std::snprintf(error, SHARDWRIGHT_ERROR_SIZE, "%s", thrown.what());
        return -1;
    }
}

int c_simulate(std::size_t tasks, const double* duration, const Index* resource, std::size_t edges,
               const Index* edge_src, const Index* edge_dst, double* start, double* finish,
               double* makespan, char* error) {
    return reporting_to(error, [&] {
        const TaskGraph graph{
            {duration, tasks}, {resource, tasks}, {edge_src, edges}, {edge_dst, edges}};
        *makespan = simulate(graph, {{start, tasks}, {finish, tasks}});
    });
}

int c_solve_chain(std::size_t layers, std::size_t choices, const double* node_cost,
                  const double* edge_cost, Index* choice, double* cost, char* error) {
    return reporting_to(error, [&] {
        const std::size_t edges = layers == 0 ? 0 : layers - 1;
        const burst::ChainCosts costs{
            choices, {node_cost, layers * choices}, {edge_cost, edges * choices * choices}};
        *cost = burst::solve_chain(costs, {choice, layers});
    });
}

int c_schedule_branches(std::size_t count, const Index* layers, std::size_t choices,
                        const double* step_cost, const Index* width, const double* exit_cost,
                        Index gpus, std::int64_t work_cap, Index* choice, double* start,
                        double* makespan, int* optimal, char* error) {
    return reporting_to(error, [&] {
        std::vector<burst::Branch> branches(count);
        std::size_t first = 0;
        for (std::size_t index = 0; index < count; ++index) {
            if (layers[index] < 0) {
                reject("layers[", index, "] is ", layers[index], "; it must be at least 0");
            }
            const std::size_t own = layers[index];
            burst::Branch& branch = branches[index];
            branch.choices = choices;
            branch.step_cost = {step_cost + first * choices * choices, own * choices * choices};
            branch.width = {width + first * choices, own * choices};
            if (exit_cost != nullptr) branch.exit_cost = {exit_cost + index * choices, choices};
            branch.choice = {choice + first, own};
            branch.start = {start + first, own};
            first += own;
        }
        const burst::BranchesResult best = burst::schedule_branches(
            branches, gpus, work_cap < 0 ? burst::default_work_cap : work_cap);
        *makespan = best.makespan;
        *optimal = best.optimal;
    });
}

constexpr ShardwrightKernels kernels{c_simulate, c_solve_chain, c_schedule_branches};

}  // namespace

void bind_c_api(py::module_& module) {
    module.attr("C_API") = py::capsule(&kernels, SHARDWRIGHT_C_API);
}

}  // namespace shardwright::bindings
