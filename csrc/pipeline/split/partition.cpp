#include "pipeline/split/partition.hpp"

#include <numeric>

#include "pipeline/step/memory.hpp"

namespace shardwright::pipeline {
namespace {

using Load = Capacity::Load;

/// A place for layers: a rank or a chunk.
struct Bin {
    Seconds layer = 1;
    Seconds filled = 0;  ///< by the embedding and the head
    Index least = 0;
    Index most = max_layers;
    Index layers = 0;
    Bytes room = 0;  ///< for its layers
};

/// Pours layers into the bins so that the highest level is as low as it can be. Among equals the
/// later bin is filled first, as later stages hold fewer micro-batches.
void pour(Index layers, std::span<Bin> bins) {
    double volume = layers, width = 0;
    for (const Bin& bin : bins) volume += bin.filled / bin.layer, width += 1 / bin.layer;
    for (Bin& bin : bins) {
        const double share = (volume / width - bin.filled) / bin.layer;
        bin.layers = Index(std::clamp(share, double(bin.least), double(bin.most)));
        layers -= bin.layers;
    }
    // Each round moves one layer into every lowest bin, or out of every highest one.
    while (layers != 0) {
        const Index move = layers > 0 ? 1 : -1;
        const auto level = [&](const Bin& bin) {
            if (bin.layers == (move > 0 ? bin.most : bin.least)) return infinity;
            return move * (bin.filled + (bin.layers + (move > 0)) * bin.layer);
        };
        double extreme = infinity;
        for (const Bin& bin : bins) extreme = std::min(extreme, level(bin));
        for (std::size_t i = 0; i < bins.size() && layers != 0; ++i) {
            Bin& bin = bins[move > 0 ? bins.size() - 1 - i : i];
            if (level(bin) == extreme) bin.layers += move, layers -= move;
        }
    }
}

/// A block that is added to a chunk comes after those that are recomputed, unless that is all.
Load added_layer(const Capacity& capacity, Index rank, Index unit) {
    Load load = capacity.load(rank, unit);
    const Setting& setting = capacity.setting();
    if (setting.recomputed > setting.tables->layers() / capacity.chunks()) {
        load.pass += load.if_recomputed, load.if_plain = 0;
    } else {
        load.saved += load.if_plain;
    }
    return load;
}

Load mean_layer(const Capacity& capacity, Index rank) {
    const Tables& tables = *capacity.setting().tables;
    Load mean = added_layer(capacity, rank, tables.layer_unit.back());
    if (tables.has_equal_layers()) return mean;
    mean.pass = mean.state = mean.saved = 0;
    for (const Run& run : tables.runs) {
        const Load layer = added_layer(capacity, rank, tables.layer_unit[run.first]);
        const double share = 1.0 * run.layers() / tables.layers();
        mean.pass += share * layer.pass;
        mean.state += share * layer.state;
        mean.saved += share * layer.saved;
    }
    return mean;
}

/// Moves layers to the rank's chunk with the fewest micro-batches in flight, to free `excess`.
void lighten(const Capacity& capacity, const Capacity::Rank& rank, Bytes excess, Bytes saved,
             Split& split) {
    if (excess <= 0) return;
    const auto relief = [&](Index chunk) {
        return capacity.in_flight(chunk) - capacity.in_flight(rank.lightest);
    };
    const auto spare = [&](Index chunk) { return split[chunk] - capacity.least_layers(chunk); };
    const auto move = [&](Index from, Index layers) {
        split[from] -= layers, split[rank.lightest] += layers;
    };
    double most_freed = 0;
    for (Index chunk : rank.chunks) most_freed += 1.0 * relief(chunk) * spare(chunk) * saved;
    if (rounding_margin * excess > most_freed) {
        for (Index chunk : rank.chunks) move(chunk, relief(chunk) > 0 ? spare(chunk) : 0);
        return;
    }
    while (excess > 0) {
        Index from = none;
        double most = 0;
        for (Index chunk : rank.chunks) {
            const double own = 1.0 * relief(chunk) * split[chunk];
            if (own > most && spare(chunk) != 0) most = own, from = chunk;
        }
        if (from == none) return;
        excess -= relief(from) * saved;
        move(from, 1);
    }
}

/// What each unit adds to a pass of the rank.
void load_passes(const Capacity& capacity, Index rank, std::vector<Seconds>& passes) {
    passes.resize(capacity.setting().tables->units);
    for (Index unit = first_block_unit; unit < std::ssize(passes); ++unit)
        passes[unit] = added_layer(capacity, rank, unit).pass;
}

Seconds busiest(const Capacity& capacity, const Split& split, std::vector<Seconds>& passes) {
    const auto layer_unit = capacity.setting().tables->layer_unit;
    std::vector<Index> starts(split.size() + 1);
    std::partial_sum(split.begin(), split.end(), starts.begin() + 1);
    Seconds most = 0;
    for (Index rank = 0; const auto& own : capacity.ranks()) {
        if (!capacity.setting().rank_kinds.empty()) load_passes(capacity, rank, passes);
        Seconds load = own.has_embedding * capacity.load(rank, embedding_unit).pass +
                       own.has_head * capacity.load(rank, head_unit).pass;
        for (Index chunk : own.chunks) {
            for (Index unit : layer_unit.subspan(starts[chunk], split[chunk])) load += passes[unit];
        }
        most = std::max(most, load), ++rank;
    }
    return most;
}

/// Moves each cut to where the layers before it take as long as that many mean ones, if that
/// relieves the busiest rank.
Split by_weight(const Capacity& capacity, Split counted) {
    const Seconds mean = mean_layer(capacity, 0).pass;
    std::vector<Seconds> passes;
    load_passes(capacity, 0, passes);
    const auto layer_unit = capacity.setting().tables->layer_unit;
    Index first = 0, spare = Index(layer_unit.size());
    for (const auto& rank : capacity.ranks()) spare -= rank.least_layers;
    Split split(counted.size());
    Seconds owed = 0;
    for (Index chunk = 0; chunk < capacity.chunks(); first += split[chunk++]) {
        const Index least = capacity.least_layers(chunk);
        const Index must = chunk == capacity.chunks() - 1 ? max_layers : least;
        owed += counted[chunk] * mean;
        Index size = 0;
        for (spare += least; spare > 0; ++size, --spare) {
            const Seconds next = passes[layer_unit[first + size]];
            if (size >= must && owed < next / 2) break;
            owed -= next;
        }
        split[chunk] = size;
    }
    if (split == counted) return split;
    return busiest(capacity, split, passes) < busiest(capacity, counted, passes) ? split : counted;
}

/// Deals layers evenly to these chunks, the later ones first.
void deal(Index layers, std::span<const Index> chunks, Split& split) {
    const Index count = Index(chunks.size()), each = layers / count, more = layers % count;
    for (Index i = 0; i < count; ++i) split[chunks[i]] = each + (i >= count - more);
}

/// As `pour`, where one chunk has `end` as its bin, and the others are empty and alike.
/// Returns the layers of that one.
Index share_of_end(Index layers, const Bin& end, bool is_last, Index others, Index least_each) {
    const Index most = layers - others * least_each;
    const auto takes = [&](Index share) {
        const Seconds level = end.filled + share * end.layer;
        const Seconds rival = ((layers - share) / others + 1) * end.layer;
        return is_last ? level <= rival : level < rival;
    };
    const double even = (layers - others * end.filled / end.layer) / (others + 1);
    auto share = Index(std::clamp(even - 1, double(end.least), double(most)));
    while (share < most && takes(share + 1)) ++share;
    return share;
}

/// `room_of(rank, mean layer)` is what the rank has for its layers.
Split balance(const Capacity& capacity, bool spare_memory, auto room_of) {
    const Setting& setting = capacity.setting();
    const Index chunks = capacity.chunks(), layers = setting.tables->layers();
    const auto ranks = capacity.ranks();
    Load mean = mean_layer(capacity, 0);
    const auto bin_of = [&](Index rank, bool has_embedding, bool has_head, Index least) {
        Bin bin{std::max(mean.pass, 1e-12), 0, least};
        if (has_embedding) bin.filled += capacity.load(rank, embedding_unit).pass;
        if (has_head) bin.filled += capacity.load(rank, head_unit).pass;
        return bin;
    };

    std::vector<Bin> bins;
    bins.reserve(ranks.size());
    double room_in_all = 0;
    for (Index rank = 0; const auto& own : ranks) {
        if (!setting.rank_kinds.empty()) mean = mean_layer(capacity, rank);
        Bin bin = bin_of(rank, own.has_embedding, own.has_head, own.least_layers);
        if (spare_memory) {
            bin.room = room_of(rank, mean);
            const Bytes each = mean.state + capacity.in_flight(own.lightest) * mean.saved;
            const double most = bin.room / std::max(each, 1e-9);
            bin.most = Index(std::clamp(most, double(bin.least), double(max_layers)));
        }
        room_in_all += bin.most;
        bins.push_back(bin), ++rank;
    }
    if (room_in_all < layers) {
        spare_memory = false;
        for (Bin& bin : bins) bin.most = max_layers;
    }
    pour(layers, bins);

    Split split(chunks);
    for (Index rank = 0; rank < std::ssize(ranks); ++rank) {
        const Capacity::Rank& own = ranks[rank];
        const Index share = bins[rank].layers, count = Index(own.chunks.size());
        if (count == 1) {
            split[own.chunks.front()] = share;
            continue;
        }
        if (!setting.rank_kinds.empty()) mean = mean_layer(capacity, rank);
        if (own.has_embedding && own.has_head) {
            std::vector<Bin> parts;
            for (Index chunk : own.chunks) {
                parts.push_back(
                    bin_of(rank, chunk == 0, chunk == chunks - 1, capacity.least_layers(chunk)));
            }
            pour(share, parts);
            for (Index i = 0; i < count; ++i) split[own.chunks[i]] = parts[i].layers;
        } else if (own.has_embedding || own.has_head) {
            const Index end = own.has_head ? chunks - 1 : 0;
            const auto others = own.chunks.subspan(own.has_embedding, count - 1);
            const Bin bin =
                bin_of(rank, own.has_embedding, own.has_head, capacity.least_layers(end));
            split[end] = share_of_end(share, bin, own.has_head, count - 1,
                                      capacity.least_layers(others.front()));
            deal(share - split[end], others, split);
        } else {
            deal(share, own.chunks, split);
        }
        if (!spare_memory) continue;
        double held = -own.surplus;
        for (Index chunk : own.chunks) held += 1.0 * split[chunk] * capacity.in_flight(chunk);
        const Bytes excess = share * mean.state + held * mean.saved - bins[rank].room;
        lighten(capacity, own, excess, mean.saved, split);
    }
    if (setting.tables->has_equal_layers()) return split;
    return by_weight(capacity, std::move(split));
}

}  // namespace

Split balanced_split(const Capacity& capacity, bool spare_memory) {
    return balance(capacity, spare_memory, [&](Index rank, const Load& mean) {
        const Setting& setting = capacity.setting();
        const Capacity::Rank& own = capacity.ranks()[rank];
        const double recomputed = setting.recomputed * own.in_flight - own.surplus;
        return capacity.room_for_layers(rank, setting.memory_limit(rank)) - mean.buffers +
               recomputed * mean.if_plain;
    });
}

bool squeeze_to_fit(const Capacity& capacity, const Outline& outline, Stages& stages) {
    constexpr Index most_tries = 3;
    std::vector<Bytes> free(stages.ranks());
    for (Index tries = 0;; ++tries) {
        for (Index rank = 0; rank < stages.ranks(); ++rank)
            free[rank] = stages.setting().memory_limit(rank) - rank_peak(stages, outline, rank);
        if (std::ranges::min(free) >= 0) return true;
        if (tries == most_tries) return false;
        stages.resplit(balance(capacity, true, [&](Index rank, const Load& mean) {
            Bytes room = free[rank] - capacity.ranks()[rank].surplus * mean.saved;
            for (Index chunk : capacity.ranks()[rank].chunks)
                room +=
                    stages.split()[chunk] * (mean.state + capacity.in_flight(chunk) * mean.saved);
            return room;
        }));
    }
}

}  // namespace shardwright::pipeline
