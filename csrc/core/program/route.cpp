// Route: chooses each token's experts from the router's logits.
#include <cmath>

#include "core/program/operation.h"

namespace microscale {
namespace {

struct Candidate {
  float rank;
  int32_t id;
};

// Keeps the best `capacity` of the candidates offered, best first, with ties going to the earlier.
// Most offers cost one comparison. NaN ranks highest, so that it reaches the result.
class Shortlist {
 public:
  Shortlist(Candidate* memory, int64_t capacity) : best_(memory), capacity_(capacity) {}

  void offer(const float* ranks, int64_t first, int64_t end) {
    for (int64_t id = first; id < end; ++id) {
      if (!(ranks[id] <= threshold_)) insert(std::isnan(ranks[id]) ? INFINITY : ranks[id], id);
    }
  }

 private:
  void insert(float rank, int64_t id) {
    if (rank <= threshold_) return;
    int64_t at = size_ < capacity_ ? size_++ : size_ - 1;
    for (; at > 0 && best_[at - 1].rank < rank; --at) best_[at] = best_[at - 1];
    best_[at] = {rank, int32_t(id)};
    if (size_ == capacity_) threshold_ = best_[size_ - 1].rank;
  }

  Candidate* const best_;
  const int64_t capacity_;
  int64_t size_ = 0;
  // No comparison with NaN holds, so everything enters until the list is full.
  float threshold_ = NAN;
};

class Route : public Operation {
 public:
  explicit Route(Fields& fields)
      : logits_(fields.value("logits")),
        out_(fields.result),
        experts_(logits_.width),
        top_k_(fields.integer("top_k")),
        groups_(fields.integer("groups")),
        top_groups_(std::min(fields.integer("top_groups"), groups_)),
        is_softmax_(fields.text("scoring") == "softmax"),
        renormalizes_(fields.flag("renormalizes")),
        factor_(fields.real("factor")),
        bias_(fields.floats("bias", experts_)),
        expert_scales_(fields.floats("expert_scales", experts_)) {
    require(is_softmax_ || fields.text("scoring") == "sigmoid", "scoring is unknown");
    require(experts_ % groups_ == 0 && (top_groups_ == groups_ || experts_ >= 2 * groups_),
            "the experts do not fit the groups");
    require(top_k_ <= experts_ / groups_ * top_groups_ && out_.width == 2 * top_k_ &&
                experts_ <= 1 << 24,
            "top_k does not fit the experts or the result");
  }

  void run(const Frame& frame) const override {
    thread_local Scratch float_scratch, candidate_scratch;
    const int64_t floats = round_up(2 * experts_ + groups_, 16);
    const int64_t candidates = round_up(top_k_ + top_groups_, 16);
    float* const memory = float_scratch.take<float>(frame.threads * floats);
    Candidate* const lists = candidate_scratch.take<Candidate>(frame.threads * candidates);
    parallel_for(frame.threads_for(8 * frame.rows * experts_), frame.rows,
                 [&](int64_t row, int thread) {
                   route(frame.table, frame.row(logits_, row), memory + thread * floats,
                         lists + thread * candidates, frame.row(out_, row));
                 });
  }

 private:
  void route(const Kernels& table, const float* logits, float* scores, Candidate* best,
             float* out) const {
    is_softmax_ ? table.softmax(logits, experts_, scores)
                : table.sigmoid_gate(nullptr, logits, experts_, scores);
    // A softmax can round distinct logits into ties.
    const float* ranks = is_softmax_ && groups_ == 1 ? logits : scores;
    if (bias_.dtype != Dtype::kNone) {
      float* const biased = scores + experts_;
      table.to_floats(bias_.data, bias_.dtype, experts_, biased);
      table.add(scores, 1, biased, 1, experts_, biased);
      ranks = biased;
    }
    choose(ranks, scores + 2 * experts_, best);

    float total = 0;
    for (int64_t k = 0; k < top_k_; ++k) total += scores[best[k].id];
    for (int64_t k = 0; k < top_k_; ++k) {
      const int32_t id = best[k].id;
      float weight = (renormalizes_ ? scores[id] / (total + 1e-20f) : scores[id]) * factor_;
      if (expert_scales_.dtype != Dtype::kNone) weight *= float_at(table, expert_scales_, id);
      out[k] = float(id), out[top_k_ + k] = weight;
    }
  }

  void choose(const float* ranks, float* group_ranks, Candidate* best) const {
    Shortlist experts(best, top_k_);
    if (top_groups_ == groups_) return experts.offer(ranks, 0, experts_);
    const int64_t size = experts_ / groups_;
    for (int64_t group = 0; group < groups_; ++group) {
      Candidate two[2] = {};
      Shortlist(two, 2).offer(ranks, group * size, (group + 1) * size);
      group_ranks[group] = two[0].rank + two[1].rank;
    }
    const std::span groups(best + top_k_, size_t(top_groups_));
    Shortlist(groups.data(), top_groups_).offer(group_ranks, 0, groups_);
    std::ranges::sort(groups, {}, &Candidate::id);
    for (const Candidate& group : groups)
      experts.offer(ranks, group.id * size, (group.id + 1) * size);
  }

  const Value logits_, out_;
  const int64_t experts_, top_k_, groups_, top_groups_;
  const bool is_softmax_, renormalizes_;
  const float factor_;
  const Buffer bias_, expert_scales_;
};

}  // namespace

Bound bind_route(Fields& fields) { return std::make_unique<Route>(fields); }

}  // namespace microscale
