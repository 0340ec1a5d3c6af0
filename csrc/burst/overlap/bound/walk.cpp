#include "burst/overlap/bound/walk.hpp"

#include <array>

#include "burst/overlap/bound/labels.hpp"

namespace shardwright::burst {
namespace {

constexpr std::size_t most_labels = 24;
/// Labels closer than this share of the step become one.
constexpr double label_grain = 1e-4;

/// What the tasks so far cost at least, for plans that end in one group. Less is better in each.
struct Label {
    /// The longest chain through both passes, or through forward, some of backward and a link.
    Seconds chain = 0;
    Seconds forward = 0;
    /// Of the latest group: its reductions, the backward pass of its latest bucket, its update.
    Seconds sync = 0, bucket = 0, update = 0;
    Seconds longest_update = 0;

    Seconds step() const { return chain + longest_update; }
    Seconds key() const { return step(); }

    bool beats(const Label& other, Seconds grain) const {
        return std::ranges::all_of(fields,
                                   [&](auto own) { return this->*own <= other.*own + grain; });
    }

    void merge(const Label& other) {
        for (auto field : fields) this->*field = std::min(this->*field, other.*field);
    }

    static constexpr std::array fields{&Label::chain,  &Label::forward, &Label::sync,
                                       &Label::bucket, &Label::update,  &Label::longest_update};
};

using Labels = std::vector<Label>;

/// For each task, whether it is the first of its bucket to have gradients.
std::vector<bool> bucket_openers(const Step& step) {
    std::vector<bool> opens(step.graph.tasks());
    const auto bucket = step.gradients.bucket;
    for (Index task = 1, opened = none; task < step.graph.tasks(); ++task) {
        if (opened != none && bucket[opened] == bucket[task]) continue;
        for (Index c = 0; c < step.graph.choices(); ++c) {
            if (step.passes(task, c).sync_latency > 0) opened = task;
        }
        opens[task] = opened == task;
    }
    return opens;
}

/// Walks from block to block, with the labels of each choice of the task between them.
class Walk {
  public:
    Walk(const RelaxedChain& chain, Work& work)
        : chain_(chain),
          relaxed_(chain.relaxed),
          graph_(relaxed_.graph),
          choices_(graph_.choices()),
          opens_(bucket_openers(relaxed_.step)),
          work_(work) {}

    Seconds run(Seconds known) {
        const Seconds grain = known * label_grain;
        std::vector<Labels> labels(choices_), next(choices_), leaving(choices_);
        for (Index c = 0; c < choices_; ++c) {
            if (relaxed_.time(0, c) < infinity) labels[c].emplace_back();
        }
        for (std::size_t at = 0; at < chain_.blocks().size(); ++at) {
            for (Index c = 0; c < choices_; ++c) {
                leaving[c] = labels[c];
                for (Label& label : leaving[c]) label.sync = label.bucket = label.update = 0;
                thin(leaving[c], most_labels, grain);
            }
            for (Index to = 0; to < choices_; ++to) {
                const Seconds slack = known - chain_.rest(at + 1, to);
                next[to] = arrive(chain_.blocks()[at], labels[to], leaving, to, slack);
                work_.spend(choices_ + next[to].size() * most_labels);
                thin(next[to], most_labels, grain);
            }
            labels.swap(next);
        }
        for (const Labels& own : labels) {
            for (const Label& label : own) known = std::min(known, label.step());
        }
        return known;
    }

  private:
    /// The labels after the join's choice `to` that stay under `slack`.
    Labels arrive(const BlockBound& bound, const Labels& alike, const std::vector<Labels>& leaving,
                  Index to, Seconds slack) const {
        const auto [fork, join] = bound.block;
        Labels found;
        if (relaxed_.time(join, to) == infinity) return found;
        const auto keep = [&](Label label, bool starts_group) {
            add(label, join, to, starts_group);
            if (label.step() < slack) found.push_back(label);
        };
        const auto cross = [&](Label label, Seconds time, bool starts_group) {
            label.chain += time;
            label.forward += bound.forward;
            label.bucket = 0;
            if (label.step() < slack) keep(label, starts_group);
        };
        bool is_one_width = fork > 0 && join + 1 < graph_.tasks();
        is_one_width = is_one_width && graph_.width(fork, to) == graph_.width(join, to);
        for (std::size_t at = 0; is_one_width && at < alike.size(); ++at) {
            cross(alike[at], bound.detour[to], false);
            if (bound.still[to] == infinity) continue;
            Label label = alike[at];
            for (Index task = fork + 1; task < join; ++task) add(label, task, to, false);
            label.chain = std::max(label.chain, alike[at].chain + bound.still[to]);
            keep(label, false);
        }
        for (Index from = 0; from < choices_; ++from) {
            for (const Label& label : leaving[from]) {
                cross(label, bound.leave[from * choices_ + to], true);
            }
        }
        return found;
    }

    void add(Label& label, Index task, Index choice, bool starts_group) const {
        const Passes& passes = relaxed_.step.passes(task, choice);
        const auto bucket = relaxed_.step.gradients.bucket;
        const double share = relaxed_.share(task, choice);
        // An update that counts on every GPU lengthens every chain.
        const bool is_everywhere = relaxed_.update != Update::of_group || share == 1;
        const Seconds forward =
            relaxed_.blend.forward(passes.paced) + is_everywhere * share * passes.update;
        const Seconds backward = relaxed_.blend.backward(passes.paced);
        label.forward += forward;
        label.bucket = backward + label.bucket * (bucket[task] == bucket[task - 1]);
        label.sync += passes.sync + passes.last_sync;
        label.sync += passes.sync_latency * (starts_group || opens_[task]);
        // The group reduces nothing before backward has left its latest bucket.
        label.chain =
            std::max(label.chain + forward + backward, label.forward + label.bucket + label.sync);
        label.update += passes.update * !is_everywhere;
        label.longest_update = std::max(label.longest_update, label.update);
    }

    const RelaxedChain& chain_;
    const Relaxed& relaxed_;
    const Graph& graph_;
    Index choices_;
    std::vector<bool> opens_;
    Work& work_;
};

}  // namespace

Seconds walk(const RelaxedChain& chain, Seconds known, Work& work) {
    return Walk(chain, work).run(known);
}

}  // namespace shardwright::burst
