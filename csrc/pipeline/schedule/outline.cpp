#include "pipeline/schedule/outline.hpp"

#include <algorithm>
#include <atomic>
#include <map>
#include <mutex>
#include <optional>
#include <tuple>

namespace shardwright::pipeline {
namespace {

/// All that the parts of a named schedule's outline depend on.
struct Recipe {
    ScheduleKind kind;
    Index ranks, virtual_stages, micro_batches;
    Index period;
    Index growing_laps;  ///< as in `holdings_of`
    bool forward_only, has_loops;

    auto operator<=>(const Recipe&) const = default;

    Shape shape() const { return {ranks, virtual_stages, micro_batches}; }

    Schedule schedule() const {
        Schedule made = make_schedule(kind, shape(), period);
        if (forward_only) drop_backward(made);
        return made;
    }
};

/// What the store's outlines have taken since it was last emptied.
std::atomic<std::size_t> stored_bytes = 0;

/// Made by the first thread that asks for it.
template <class Value>
class Lazy {
  public:
    const Value& get(auto make) {
        if (is_made_.load(std::memory_order_acquire)) return value_;
        const std::lock_guard lock(making_);
        if (!is_made_) value_ = make(), is_made_ = true;
        return value_;
    }

  private:
    std::atomic<bool> is_made_ = false;
    std::mutex making_;
    Value value_;
};

}  // namespace

struct Outline::Parts {
    std::optional<Recipe> recipe;
    Schedule given;  ///< with a recipe, only its `rank_of_chunk`
    bool is_stored = false;
    Lazy<Program> program;
    Lazy<std::vector<Holdings>> holdings;
    Lazy<std::vector<Index>> in_flight;

    /// A recipe's schedule is quicker to make again than to keep.
    auto with_schedule(auto use) const { return recipe ? use(recipe->schedule()) : use(given); }

    void count(const auto& values) const {
        if (is_stored) stored_bytes += values.capacity() * sizeof(values[0]);
    }
};

/// Searches and single calls come back to the same few shapes.
class Outline::Store {
  public:
    static std::shared_ptr<Parts> find(const Recipe& recipe) {
        static Store store;
        if (recipe.shape().chunks() * recipe.micro_batches > most_passes) return make(recipe);
        const std::lock_guard lock(store.mutex_);
        if (const auto found = store.parts_.find(recipe); found != store.parts_.end())
            return found->second;
        if (stored_bytes > most_bytes) store.parts_.clear(), stored_bytes = 0;
        const auto parts = make(recipe);
        parts->is_stored = true;
        parts->count(parts->given.rank_of_chunk);
        stored_bytes += sizeof(Parts);
        return store.parts_[recipe] = parts;
    }

  private:
    static constexpr Index most_passes = 1 << 16;
    static constexpr std::size_t most_bytes = 64 << 20;

    static std::shared_ptr<Parts> make(const Recipe& recipe) {
        const auto parts = std::make_shared<Parts>();
        parts->recipe = recipe;
        parts->given.rank_of_chunk = deal_chunks(recipe.kind, recipe.shape());
        return parts;
    }

    std::mutex mutex_;
    std::map<Recipe, std::shared_ptr<Parts>> parts_;
};

Outline::Outline(ScheduleKind kind, Shape shape, bool forward_only)
    : ranks_(shape.ranks),
      micro_batches_(shape.micro_batches),
      trains_(!forward_only),
      drains_(trains_ && kind <= ScheduleKind::looped_bfs) {
    const Index period = period_of(kind, shape), kept = fewest_with_a_period(kind, shape);
    const bool has_loops = kept > 0;
    if (has_loops) laps_ += (micro_batches_ - kept) / period;
    const bool grows = forward_only || kind == ScheduleKind::gpipe;
    parts_ = Store::find({kind, ranks_, shape.virtual_stages, has_loops ? kept : micro_batches_,
                          period, grows ? laps_ : 1, forward_only, has_loops});
    rank_of_chunk_ = parts_->given.rank_of_chunk;
}

Outline::Outline(Schedule whole)
    : parts_(std::make_shared<Parts>()),
      ranks_(whole.ranks()),
      micro_batches_(whole.micro_batches),
      trains_(whole.ops.front().back().work != Work::forward),
      drains_(std::ranges::all_of(
          whole.ops, [](const auto& own) { return own.back().work == Work::backward; })) {
    parts_->given = std::move(whole);
    rank_of_chunk_ = parts_->given.rank_of_chunk;
}

const Program& Outline::program() const {
    return parts_->program.get([&] {
        const bool has_loops = parts_->recipe && parts_->recipe->has_loops;
        Program made =
            parts_->with_schedule([&](const Schedule& own) { return compile(own, has_loops); });
        parts_->count(made.instructions);
        return made;
    });
}

std::int64_t Outline::length() const {
    std::int64_t length = std::ssize(program().instructions);
    for (const Loop& loop : program().loops) length += (laps_ - 1) * (loop.end - loop.first);
    return length;
}

const std::vector<Holdings>& Outline::holdings() const {
    return parts_->holdings.get([&] {
        const Index laps = parts_->recipe ? parts_->recipe->growing_laps : 1;
        auto made =
            parts_->with_schedule([&](const Schedule& own) { return holdings_of(own, laps); });
        for (const Holdings& own : made) parts_->count(own);
        return made;
    });
}

std::span<const Index> Outline::in_flight() const {
    return parts_->in_flight.get([&] {
        // Its schedule may be long, and seldom fits.
        if (parts_->recipe && parts_->recipe->kind == ScheduleKind::looped_bfs)
            return std::vector<Index>(chunks(), micro_batches_);
        return most_in_flight(holdings(), chunks());
    });
}

Schedule Outline::whole() const {
    if (!parts_->recipe) return parts_->given;
    Recipe recipe = *parts_->recipe;
    recipe.micro_batches = micro_batches_;
    return recipe.schedule();
}

}  // namespace shardwright::pipeline
