#pragma once

#include <optional>
#include <span>
#include <vector>

#include "pipeline/chunk.hpp"

namespace shardwright::pipeline {

/// Chooses how many layers each chunk of one schedule gets.
class Partitioner {
  public:
    /// `in_flight` is per chunk, from `most_in_flight`.
    Partitioner(const Schedule& schedule, std::span<const Index> in_flight);

    /// Makes the busiest rank as idle as it can, counting the embedding and the head.
    Split balanced(const Setting& setting) const;

    /// The same, but gives no rank more layers than its memory holds. Empty if there is no way.
    std::optional<Split> within_memory(const Setting& setting) const;

  private:
    Split deal(const Setting& setting, std::span<const Index> most_per_rank) const;
    void allow_for_unequal_layers(const Setting& setting, Split& split) const;
    std::vector<Index> layers_that_fit(const Setting& setting) const;

    const Schedule& schedule_;
    std::span<const Index> in_flight_;
    std::vector<std::vector<Index>> chunks_of_rank_;
};

/// The same number of layers in each chunk, as nearly as they divide.
Split even_split(Index layers, Index chunks);

}  // namespace shardwright::pipeline
