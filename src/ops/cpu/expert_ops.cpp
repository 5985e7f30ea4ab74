// Routing, and the sorting and summing of rows for dispatch and combine.

#include <algorithm>
#include <bitset>
#include <cmath>
#include <functional>
#include <numeric>

#include "base/random.h"
#include "ops/cpu/cpu_device.h"

namespace moiety::cpu {
namespace {

using ExpertSet = std::bitset<kMaxExperts>;

// Returns the index of the largest value that is not excluded, and excludes it. Ties go to the lower index.
// The result is a valid index even if every value is NaN.
int TakeBest(const float* values, int count, ExpertSet& excluded) {
  int best = -1;
  for (int i = 0; i < count; ++i) {
    if (!excluded[i] && (best < 0 || values[i] > values[best])) best = i;
  }
  excluded[best] = true;
  return best;
}

void Score(const float* logits, const RouterConfig& config, float* scores) {
  if (config.scoring == Scoring::kSigmoid) {
    for (int e = 0; e < config.experts; ++e) scores[e] = 1 / (1 + std::exp(-logits[e]));
    return;
  }
  if (config.scoring == Scoring::kSqrtSoftplus) {
    for (int e = 0; e < config.experts; ++e) {
      scores[e] = std::sqrt(std::max(logits[e], 0.0F) + std::log1p(std::exp(-std::abs(logits[e]))));
    }
    return;
  }
  const float largest = *std::max_element(logits, logits + config.experts);
  float sum = 0;
  for (int e = 0; e < config.experts; ++e) sum += scores[e] = std::exp(logits[e] - largest);
  for (int e = 0; e < config.experts; ++e) scores[e] /= sum;
}

// Returns the experts that group-limited routing rules out: those outside the `top_groups` best groups.
ExpertSet ExpertsOfLosingGroups(const float* choice, const RouterConfig& config) {
  ExpertSet losers;
  if (config.top_groups == config.groups) return losers;
  const int size = config.experts / config.groups;
  float merit[kMaxExperts];
  for (int group = 0; group < config.groups; ++group) {
    const float* members = choice + group * size;
    ExpertSet counted;
    merit[group] = members[TakeBest(members, size, counted)];
    if (config.has_bias) merit[group] += members[TakeBest(members, size, counted)];
  }
  ExpertSet winners;
  for (int i = 0; i < config.top_groups; ++i) TakeBest(merit, config.groups, winners);
  for (int e = 0; e < config.experts; ++e) losers[e] = !winners[e / size];
  return losers;
}

void ChooseExperts(const float* scores, const RouterConfig& config, const float* bias,
                   std::int32_t* experts) {
  float choice[kMaxExperts];
  for (int e = 0; e < config.experts; ++e) choice[e] = config.has_bias ? scores[e] + bias[e] : scores[e];
  ExpertSet excluded = ExpertsOfLosingGroups(choice, config);
  for (int slot = 0; slot < config.top_k; ++slot) experts[slot] = TakeBest(choice, config.experts, excluded);
}

void WeighExperts(const float* scores, const RouterConfig& config, const std::int32_t* experts,
                  float* weights) {
  float sum = 0;
  for (int slot = 0; slot < config.top_k; ++slot) sum += weights[slot] = scores[experts[slot]];
  for (int slot = 0; slot < config.top_k; ++slot) {
    if (config.renormalize) weights[slot] /= sum + 1e-20F;
    weights[slot] *= config.scale;
  }
}

bool InRange(std::int64_t index, std::int64_t size) { return index >= 0 && index < size; }

// Reads a peer's memory exactly once, so that the value that was checked is the value that is used.
std::int32_t ReadOnce(const std::int32_t& shared) {
  return *static_cast<const volatile std::int32_t*>(&shared);
}

// A row that some rank has dispatched to one of this rank's shards. `target` is its row in the results.
struct Request {
  RowRef source;
  int target;
  int local_shard;
};

// Appends the requests in one sender's message that are for this rank. Returns false if an index is out of
// range.
bool ReadRequests(const DispatchMessage& message, int sender, int receiver, DeviceInts local_index,
                  std::span<Request> requests, int& count) {
  const int first = ReadOnce(message.offsets.address()[receiver]);
  const int end = ReadOnce(message.offsets.address()[receiver + 1]);
  const auto section = static_cast<int>(message.assignments.size());
  if (first < 0 || end < first || end > section || end - first > Count(requests) - count) return false;
  for (int i = first; i < end; ++i) {
    const int token = ReadOnce(message.assignments.address()[i].token);
    const int shard = ReadOnce(message.assignments.address()[i].shard);
    if (!InRange(token, message.rows.rows()) || !InRange(shard, local_index.size())) return false;
    if (local_index.address()[shard] < 0) return false;
    requests[count++] = {{sender, token}, sender * section + i - first, local_index.address()[shard]};
  }
  return true;
}

// Counting-sorts the `wanted` requests by shard. Returns the number of shards that have any.
template <class Wanted>
int SortRequests(std::span<const Request> requests, const Wanted& wanted, const RowGroups& groups,
                 Arena scratch) {
  const std::span offsets(groups.offsets.address(), groups.offsets.size());
  std::ranges::fill(offsets, 0);
  for (const Request& request : requests) offsets[request.local_shard + 1] += wanted(request) ? 1 : 0;
  const auto used = static_cast<int>(offsets.size() - std::ranges::count(offsets, 0));
  std::partial_sum(offsets.begin(), offsets.end(), offsets.begin());
  int* next = scratch.Take<int>(groups.offsets.size()).address();
  std::ranges::copy(offsets, next);
  for (const Request& request : requests) {
    if (!wanted(request)) continue;
    const int entry = next[request.local_shard]++;
    groups.sources.address()[entry] = request.source;
    groups.targets.address()[entry] = request.target;
  }
  return used;
}

}  // namespace

void CpuDevice::Route(Tensor logits, const RouterConfig& config, const RouterTables& tables,
                      const Routing& out) {
  constexpr int kCostOfExp = 32;
  context_.ForEachRow(logits.rows(), kCostOfExp * config.experts, [&](int token) {
    float scores[kMaxExperts];
    Score(logits.address<float>(token), config, scores);
    std::int32_t* experts = out.experts.address() + std::int64_t{token} * config.top_k;
    if (tables.hash.empty()) {
      ChooseExperts(scores, config, tables.bias.address<float>(), experts);
    } else {
      const std::int64_t id = tables.token_ids.address()[token];
      std::copy_n(tables.hash.address() + id * config.top_k, config.top_k, experts);
    }
    auto* weights = out.weights.address<float>(token);
    WeighExperts(scores, config, experts, weights);
    for (int slot = 0; slot < config.top_k && !tables.scales.empty(); ++slot)
      weights[slot] *= tables.scales.address<float>()[experts[slot]];
  });
}

void CpuDevice::ForceRouting(ForcedRouting kind, int experts, const Routing& routing) {
  const int top_k = routing.weights.cols();
  for (int row = 0; row < routing.weights.rows() && kind != ForcedRouting::kNone; ++row) {
    const std::uint64_t token = routing.first_token + row;
    ExpertSet taken;
    for (std::uint64_t slot = 0, random = Mix(token); slot < static_cast<std::uint64_t>(top_k);
         random = Mix(random)) {
      const std::uint64_t expert =
          (kind == ForcedRouting::kRandom ? random : token + slot * experts / top_k) % experts;
      if (taken[expert]) continue;
      taken[expert] = true;
      routing.experts.address()[row * top_k + slot++] = static_cast<std::int32_t>(expert);
    }
  }
}

void CpuDevice::CountTokens(const Routing& routing, DeviceInts counts) {
  for (int i = 0; i < routing.weights.rows() * routing.weights.cols(); ++i)
    ++counts.address()[routing.experts.address()[i]];
}

void CpuDevice::PlanDispatch(const Routing& routing, const ShardRoutes& routes,
                             const ExchangeContext& exchange, const DispatchMessage& message,
                             DeviceSpan<RowRef> places) {
  const int slices = exchange.slices;
  const int per_token = routing.weights.cols() * slices;
  const int count = routing.weights.rows() * per_token;
  const auto shard = [&](int i) { return routing.experts.address()[i / slices] * slices + i % slices; };
  const std::span offsets(message.offsets.address(), message.offsets.size());
  std::ranges::fill(offsets, 0);
  for (int i = 0; i < count; ++i) {
    const auto way = routes.ways == 1 ? 0 : Mix(routing.first_token + i / per_token) % routes.ways;
    const int rank = shard(i) < 0 ? -1 : routes.ranks.address()[shard(i) * routes.ways + way];
    places.address()[i] = {rank, rank < 0 ? 0 : offsets[rank + 1]++};
  }
  std::partial_sum(offsets.begin(), offsets.end(), offsets.begin());
  for (int i = 0; i < count; ++i) {
    const RowRef place = places.address()[i];
    if (place.tensor >= 0)
      message.assignments.address()[offsets[place.tensor] + place.row] = {i / per_token, shard(i)};
  }
}

void CpuDevice::GroupByExpert(std::span<const DispatchMessage> messages, DeviceInts local_index,
                              const ExchangeContext& exchange, const ExpertGroups& out) {
  ExchangeReport& report = *exchange.report.address();
  Arena scratch = context_.SharedScratch();
  const std::int64_t capacity = out.awaited.sources.size();
  const std::span requests(scratch.Take<Request>(capacity).address(), capacity);
  int count = 0;
  for (int sender = 0; sender < Count(messages); ++sender) {
    const int before = count;
    if (!ReadRequests(messages[sender], sender, exchange.rank, local_index, requests, count)) {
      report.bad_rank = sender;
      std::fill_n(out.counts.address(), out.counts.size(), count = 0);
      break;
    }
    out.counts.address()[sender] = count - before;
  }

  report.rows += count;
  bool* awaited = scratch.Take<bool>(out.awaited.offsets.size()).address();
  std::fill_n(awaited, out.awaited.offsets.size(), false);
  for (const Request& request : requests.first(count)) {
    awaited[request.local_shard] |= request.source.tensor != exchange.rank;
  }
  const auto is_awaited = [&](const Request& request) { return awaited[request.local_shard]; };
  report.shards_touched += SortRequests(requests.first(count), is_awaited, out.awaited, scratch);
  report.shards_touched += SortRequests(requests.first(count), std::not_fn(is_awaited), out.local, scratch);
}

void CpuDevice::Combine(std::span<const Tensor> results, DeviceSpan<RowRef> places, Tensor weights,
                        int slices, Tensor addend, Tensor out) {
  const int per_token = weights.cols() * slices;
  context_.ForEachRow(out.rows(), per_token * out.cols(), [&](int token) {
    // Sums in strips, so that the sum stays in L1 and `addend` may be `out`.
    constexpr int kStrip = 2048;
    for (int first = 0; first < out.cols(); first += kStrip) {
      const int cols = std::min(kStrip, out.cols() - first);
      alignas(64) float sum[kStrip];
      std::fill_n(sum, cols, 0.0F);
      for (int i = 0; i < per_token; ++i) {
        const RowRef place = places.address()[token * per_token + i];
        if (place.tensor < 0) continue;
        const Tensor& rows = results[place.tensor];
        context_.row.accumulate(rows.Cols(first, cols).address(place.row), rows.dtype(),
                                weights.address<float>(token)[i / slices], cols, sum);
      }
      if (!addend.empty())
        context_.row.accumulate(addend.address<float>(token) + first, DType::kF32, 1, cols, sum);
      std::copy_n(sum, cols, out.address<float>(token) + first);
    }
  });
}

}  // namespace moiety::cpu
