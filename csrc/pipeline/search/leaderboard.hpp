#pragma once

#include <map>

#include "pipeline/search/search.hpp"

namespace shardwright::pipeline {

/// The best layouts so far, as many as a query asks for.
class Leaderboard {
  public:
    Leaderboard(const Job& job, const Query& query);

    double score(const Outcome& outcome) const;

    /// What a newcomer's score must not be above.
    double cutoff() const { return cutoff_; }

    void lower_cutoff(double to) { cutoff_ = to; }

    /// Below the top, only a new leader of a family is of interest.
    double cutoff_of(Index setting) const;

    /// The variants of a layout share this.
    std::pair<Index, Index> layout_of(Index pipeline, Index setting) const {
        return {first_alike_[pipeline], query_.identity[setting]};
    }

    /// Sorts, and drops what the query does not ask for. Returns the score that a newcomer needs.
    double keep_best(std::vector<Outcome>& outcomes) const;

    /// Call it after adding to `best`.
    void update();

    std::vector<Outcome> best;

  private:
    const Query& query_;
    const std::vector<Index> first_alike_;
    double cutoff_, top_cutoff_ = infinity;
    std::map<Index, double> family_cutoffs_;
};

}  // namespace shardwright::pipeline
