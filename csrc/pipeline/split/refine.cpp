#include "pipeline/split/refine.hpp"

#include <deque>

#include "pipeline/split/moves.hpp"

namespace shardwright::pipeline {
namespace {

/// A job is searched in full if its splits, times the square of its chunks, are no more than this.
constexpr double small_job = 1.3e6;

/// The dynamic program prices a chunk for every pair of cuts.
constexpr Index many_layers = 512;

/// Such a pipeline has too many paths to learn, so it only makes single moves.
bool is_deep(Shape shape) { return shape.virtual_stages > 1 && shape.chunks() > 16; }

/// Whether every split is searched.
bool is_small(const Capacity& capacity, bool fits) {
    const Setting& setting = capacity.setting();
    if (fits && setting.is_plain() && setting.tables->layers() > few_layers) return false;
    return capacity.count_splits() * capacity.chunks() * capacity.chunks() <= small_job;
}

}  // namespace

class Refiner::Search {
  public:
    Search(const Refiner& shared, const Capacity& capacity, const Split& start, std::int64_t& work,
           const std::function<void()>& poll)
        : shared_(shared),
          capacity_(capacity),
          work_(work),
          poll_(poll),
          shape_(capacity.shape()),
          chunks_(capacity.chunks()),
          layers_(capacity.setting().tables->layers()),
          stages_(shared.book_, capacity.setting(), shared.outline_, start),
          best_(start) {}

    Split run(Seconds time, bool any_fit) {
        for (const Witness& witness : shared_.busy_ranks_) limits_.push_back({&witness, infinity});
        if (time < infinity) {
            accept(time);
            if (violation() == 0) replay();
        } else {
            learn_memory(true);
        }
        while (!(any_fit && time_ < infinity) && capacity_.may_hold(target()) &&
               (descend() || search_cuts()))
            replay();
        return best_;
    }

  private:
    Seconds target() const { return time_ / (1 + least_gain_); }

    /// Makes the split in `stages_` the best.
    void accept(Seconds time) {
        time_ = time;
        best_ = stages_.split();
        for (Limit& limit : limits_) {
            if (limit.witness->rank == none) limit.most = target();
        }
    }

    double violation() {
        double sum = 0;
        for (const Limit& limit : limits_) {
            if (limit.most < infinity) sum += limit.excess(limit.witness->value(stages_));
        }
        return sum;
    }

    void learn(Witness witness, double most) {
        limits_.push_back({&learnt_.emplace_back(std::move(witness)), most});
    }

    /// Whether the split in `stages_` fits.
    bool learn_memory(bool of_every_rank) {
        bool fits = true;
        for (Index rank = 0; rank < stages_.ranks(); ++rank) {
            Witness moment = Witness::fullest_moment(stages_, shared_.outline_, rank);
            const Bytes most = stages_.setting().memory_limit(rank);
            const bool over = moment.value(stages_) > most;
            if (over || of_every_rank) learn(std::move(moment), most);
            fits &= !over;
        }
        return fits;
    }

    /// Afterwards a witness rules out the split in `stages_`, so none is replayed twice.
    void replay() {
        poll_();
        work_ += shared_.outline_.length() + 200 * chunks_;
        if (time_ == infinity && !learn_memory(false)) return;
        learn(Witness::critical_path(stages_, shared_.outline_, shared_.blocking_sends_), target());
        const Seconds time = limits_.back().witness->value(stages_);
        if (time < time_ && (time_ == infinity || learn_memory(false))) accept(time);
    }

    /// Whether single moves will do. Equal layers on equal GPUs start out balanced.
    bool is_near() const {
        return time_ < infinity && (stages_.setting().is_plain() || is_deep(shape_));
    }

    /// From the best split, makes the move that lowers the violation most, until none is left.
    bool descend() {
        stages_.resplit(best_);
        for (double left = is_near() ? 1e-100 : violation(); left > 0;) {
            poll_();
            work_ += chunks_ * (2 * chunks_ + 100 + 10 * std::ssize(limits_));
            if (!moves_ || moves_->split() != stages_.split()) moves_.emplace(stages_, capacity_);
            const auto moved = moves_->best(limits_, left * (1 - 1e-6));
            if (!moved) return false;
            stages_.resplit(*moved);
            const double now = violation();
            if (now >= left) return false;
            left = now;
        }
        return true;
    }

    /// Looks for a split that no witness rules out, chunk by chunk.
    bool search_cuts() {
        const bool in_full = is_small(capacity_, time_ < infinity);
        if (!in_full && (chunks_ > stages_.ranks() || layers_ > many_layers || is_near()))
            return false;
        dead_ends_.assign(in_full ? 0 : std::size_t(chunks_) * (layers_ + 1), false);
        sums_.assign((chunks_ + 1) * limits_.size(), 0);
        // Limits only tighten, so a full search goes on from where it stopped.
        trial_.resize(chunks_);
        return cut(0, 0, in_full);
    }

    bool cut(Index chunk, Index first, bool resumes) {
        if (chunk == chunks_) {
            stages_.resplit(trial_);
            return violation() == 0;
        }
        // With one chunk a rank, memory depends on a chunk's own two cuts alone. So a second visit
        // to a cut could not find a split that fits where the first found none.
        if (!dead_ends_.empty()) {
            auto visited = dead_ends_[std::size_t(chunk) * (layers_ + 1) + first];
            if (visited) return false;
            visited = true;
            poll_();
        }
        const std::size_t width = limits_.size();
        const Index owed = capacity_.least_layers(chunk + 1) * (chunks_ - chunk - 2);
        const Index left = layers_ - first - owed;
        const Index resumed = resumes ? trial_[chunk] : 0;
        const Index least =
            chunk + 1 < chunks_ ? std::max(capacity_.least_layers(chunk), resumed) : left;
        Index misses = 0;
        for (Index size = least; size <= left; ++size) {
            PricedChunk* const priced_as = stages_.find_class(chunk, first, size);
            work_ += 4 + width;
            bool allowed = true;
            for (std::size_t i = 0; i < width && allowed; ++i) {
                const Witness& witness = *limits_[i].witness;
                double& sum = sums_[(chunk + 1) * width + i] = sums_[chunk * width + i];
                if (!witness.involves(chunk) || limits_[i].most == infinity) continue;
                sum += witness.part(stages_, chunk, priced_as);
                allowed = sum <= limits_[i].most;
            }
            trial_[chunk] = size;
            if (allowed && cut(chunk + 1, first + size, resumes && size == resumed)) return true;
            // A layer more may change which block is last, and so cost a little less.
            misses = allowed ? 0 : misses + 1;
            if (misses > 2) break;
        }
        return false;
    }

    const Refiner& shared_;
    const Capacity& capacity_;
    std::int64_t& work_;
    const std::function<void()>& poll_;
    const Shape shape_;
    const Index chunks_, layers_;
    const double least_gain_ = least_gain(capacity_);
    Stages stages_;
    Split best_;
    Seconds time_ = infinity;  ///< of `best_`, if it fits
    std::deque<Witness> learnt_;
    std::vector<Limit> limits_;
    std::optional<Moves> moves_;

    Split trial_;
    std::vector<double> sums_;  ///< [chunk, witness], over the chunks before
    std::vector<bool> dead_ends_;
};

Refiner::Refiner(PriceBook& book, const Outline& outline, bool blocking_sends)
    : book_(book),
      outline_(outline),
      blocking_sends_(blocking_sends),
      busy_ranks_(Witness::busy_ranks(outline, blocking_sends)) {}

Split Refiner::operator()(const Capacity& capacity, const Split& start, Seconds time, bool any_fit,
                          std::int64_t& work, const std::function<void()>& poll) {
    return Search(*this, capacity, start, work, poll).run(time, any_fit);
}

}  // namespace shardwright::pipeline
