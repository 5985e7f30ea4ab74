#pragma once

#include <algorithm>
#include <cmath>

#include "ops/cpu/cache_reader.h"

namespace moiety::cpu {

// Some queries of one segment that read the same KV head: `group` query heads for each token. With sparse
// attention they are of one token, and keys are numbered by their index in its selection.
class QueryTile {
 public:
  QueryTile(const AttentionArgs& args, const AttentionSegment& segment, int first_head, int group,
            Range queries)
      : args_(&args), segment_(&segment), first_head_(first_head), group_(group), queries_(queries) {
    keys_ = {Visible(0).first, Visible(count() - 1).end() - Visible(0).first};
  }

  const AttentionSegment& segment() const { return *segment_; }
  int cache_head() const { return first_head_ / group_; }
  int count() const { return queries_.count; }

  QueryTile Part(Range some) const {
    return {*args_, *segment_, first_head_, group_, {queries_.first + some.first, some.count}};
  }

  // Returns the keys that any of the queries sees.
  Range keys() const { return keys_; }

  // Returns the spans that hold those keys. There is always one.
  Range spans() const {
    const int first = keys().first / kSpanKeys;
    return {first, std::max(1, CeilDiv(keys().end(), kSpanKeys) - first)};
  }

  // Returns the keys of a span that a kernel is to be given.
  Range KeysIn(int span) const {
    const int first = std::max(span * kSpanKeys, keys().first / kKeyAlignment * kKeyAlignment);
    return {first, std::max(0, std::min((span + 1) * kSpanKeys, keys().end()) - first)};
  }

  Range Visible(int query) const {
    const auto& [chosen, most, group] = args_->selection;
    const int entries = Entries(query);
    const int end = most > 0 ? std::min(entries / group, most) * group + entries % group : entries;
    const int first = args_->window == 0 ? 0 : std::max(0, end - args_->window);
    return {first, end - first};
  }

  // Lists the cache's rows for KeysIn(span).
  void ListRows(const Context& context, int span, SpanRows& rows) const {
    const CacheReader reader(context, *args_, *segment_, cache_head());
    const Range listed = KeysIn(span);
    if (args_->selection.most > 0) {
      for (int i = 0; i < listed.count; ++i) rows.at[i] = reader.Row(SelectedEntry(listed.first + i));
    } else if (listed.count > 0) {
      // The pages before a window may be gone, so its first row stands in for theirs.
      const int hidden = std::max(0, keys().first - listed.first);
      reader.Rows({listed.first + hidden, listed.count - hidden}, rows.at + hidden);
      std::fill_n(rows.at, hidden, rows.at[hidden]);
    }
    rows.Close(listed.count);
  }

  // Adds the attention sinks, or the result that this call resumes from, and writes the outputs.
  void Store(const AttentionKernels& kernels, FloatRows states, Tensor out, Arena scratch) const {
    float* other = scratch.Take<float>(StateCols(out.cols())).address();
    std::fill_n(other, StateCols(out.cols()), 0.0F);
    for (int query = 0; query < count(); ++query) {
      float* state = states[query];
      float* result = Row(out, query);
      if (args_->resumes || !args_->sinks.empty()) {
        other[kStateMax] = args_->resumes ? LogSum(query) : args_->sinks.address<float>()[Head(query)];
        other[kStateSum] = 1;
        if (args_->resumes) std::copy_n(result, out.cols(), other + kStateValues);
        kernels.merge({other}, 1, out.cols(), {state});
      }
      const float inverse = 1 / state[kStateSum];
      for (int col = 0; col < out.cols(); ++col) result[col] = state[kStateValues + col] * inverse;
      if (!args_->log_sums.empty()) LogSum(query) = state[kStateMax] + std::log(state[kStateSum]);
    }
  }

  float* Row(Tensor tensor, int query) const {
    return tensor.address<float>(segment_->first_row + Token(query), Head(query));
  }

 private:
  int Token(int query) const { return (queries_.first + query) / group_; }
  int Head(int query) const { return first_head_ + (queries_.first + query) % group_; }
  // Returns how many of the cache's entries are complete at the query's position.
  int Entries(int query) const { return (segment_->first_position + Token(query) + 1) / args_->cache.ratio; }

  int SelectedEntry(int key) const {
    const Selection& selection = args_->selection;
    const std::int32_t* chosen =
        selection.positions.address() + std::int64_t{segment_->first_row + Token(0)} * selection.most;
    if (selection.group == 1) return chosen[key];
    const int complete = Entries(0) / selection.group;
    const int index = key / selection.group;
    return (index < std::min(complete, selection.most) ? chosen[index] : complete) * selection.group +
           key % selection.group;
  }

  float& LogSum(int query) const {
    return args_->log_sums.address<float>(segment_->first_row + Token(query))[Head(query)];
  }

  const AttentionArgs* args_;
  const AttentionSegment* segment_;
  int first_head_;
  int group_;
  Range queries_;
  Range keys_;
};

}  // namespace moiety::cpu
