#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "common/units.hpp"

namespace shardwright::burst {

/// The most entries in a table of transfer times: 512 MiB.
inline constexpr std::size_t max_table_entries = 1 << 26;

/// Consecutive ranks.
struct Ranks {
    Index first;
    Index count;

    Index end() const { return first + count; }
};

/// How a tensor gets from one task's ranks to the next's.
enum Route : Index {
    in_place,  ///< each GPU of the narrower task keeps what it can
    nearby,    ///< everything moves, within one NVLink domain
    remote,    ///< everything moves, between domains
};

/// A task graph with row-major costs. `infinity` forbids an entry.
///
/// Tasks are in topological order, from one source to one sink, and edges are sorted by `dst`.
/// A task with one input holds its GPUs while that arrives. A task with several starts when the
/// last has arrived; those transfers hold no GPU.
struct Tables {
    Index tasks;
    Index choices;
    Index gpus;
    Index domain_size;
    /// How many routes `transfer` tells apart. Later ones cost as much as the last.
    Index routes;
    /// [task, choice]
    std::span<const Index> width;
    /// [task, choice]: how long the task runs once it has its inputs.
    std::span<const Seconds> own;
    std::span<const Index> src;
    std::span<const Index> dst;
    /// [edge, route, choice of src, choice of dst]
    std::span<const Seconds> transfer;
};

/// Where and when one task runs.
struct Placed {
    Index task;
    Index choice;
    Index first_rank;
    Seconds start;
};

/// Checked tables, with each task's edges at hand.
class Graph {
  public:
    explicit Graph(const Tables& tables);

    const Tables& tables() const { return tables_; }
    Index tasks() const { return tables_.tasks; }
    Index choices() const { return tables_.choices; }
    Index gpus() const { return tables_.gpus; }
    Index domain_size() const { return tables_.domain_size; }
    Index src(Index edge) const { return tables_.src[edge]; }
    Index dst(Index edge) const { return tables_.dst[edge]; }

    Index width(Index task, Index choice) const { return tables_.width[cell(task, choice)]; }
    Seconds own(Index task, Index choice) const { return tables_.own[cell(task, choice)]; }

    /// A task's inputs are the edges from first_input(task) up to first_input(task + 1).
    Index first_input(Index task) const { return first_input_[task]; }
    Index inputs(Index task) const { return first_input_[task + 1] - first_input_[task]; }
    std::span<const Index> outputs(Index task) const {
        return {outputs_.data() + first_output_[task], outputs_.data() + first_output_[task + 1]};
    }

    /// The edge's times for each choice of its `dst`.
    const Seconds* transfers(Index edge, Index from, Route route = in_place) const {
        const std::size_t table =
            std::size_t(edge) * tables_.routes + std::min<Index>(route, tables_.routes - 1);
        return &tables_.transfer[(table * choices() + from) * choices()];
    }

    /// The edge's time between tasks on real ranks.
    Seconds transfer(Index edge, Index from, Index from_rank, Index to, Index to_rank) const {
        if (from_rank == to_rank) return transfers(edge, from)[to];
        const Ranks made{from_rank, width(src(edge), from)}, read{to_rank, width(dst(edge), to)};
        return transfers(edge, from, route(made, read))[to];
    }

    /// Whether the ranks exist and span as few NVLink domains as the tables assume.
    bool allows(Ranks ranks) const;

    /// Whether numbering the ranks from the other end leaves every cost as it is.
    bool is_symmetric() const {
        return gpus() <= tables_.domain_size || gpus() % tables_.domain_size == 0;
    }

  private:
    Route route(Ranks a, Ranks b) const;

    std::size_t cell(Index task, Index choice) const {
        return std::size_t(task) * choices() + choice;
    }

    Tables tables_;
    std::vector<Index> first_input_, first_output_, outputs_;
};

/// The tasks strictly between two that every path passes through.
struct Block {
    Index fork;
    Index join;

    Index size() const { return join - fork - 1; }
};

}  // namespace shardwright::burst
