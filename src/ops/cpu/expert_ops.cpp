// Choosing experts, and sorting rows on their way to them and back.

#include <algorithm>
#include <atomic>
#include <bitset>
#include <cmath>
#include <numeric>

#include "ops/cpu/cpu_device.h"

namespace moiety::cpu {
namespace {

using ExpertSet = std::bitset<kMaxExperts>;

// Ties go to the lower index. The result is a valid index even if every value is NaN.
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
  const float largest = *std::max_element(logits, logits + config.experts);
  float sum = 0;
  for (int e = 0; e < config.experts; ++e) sum += scores[e] = std::exp(logits[e] - largest);
  for (int e = 0; e < config.experts; ++e) scores[e] /= sum;
}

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

void RouteToken(const float* logits, const RouterConfig& config, const float* bias, std::int32_t* experts,
                float* weights) {
  float scores[kMaxExperts];
  float choice[kMaxExperts];
  Score(logits, config, scores);
  for (int e = 0; e < config.experts; ++e) choice[e] = config.has_bias ? scores[e] + bias[e] : scores[e];

  ExpertSet excluded = ExpertsOfLosingGroups(choice, config);
  float sum = 0;
  for (int slot = 0; slot < config.top_k; ++slot) {
    experts[slot] = TakeBest(choice, config.experts, excluded);
    sum += weights[slot] = scores[experts[slot]];
  }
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

struct Request {
  RowRef source;
  int local_expert;
};

// Appends what one rank asks of this one. Returns false if an index is out of range.
bool ReadRequests(const DispatchMessage& message, int sender, int receiver, DeviceInts local_index,
                  std::span<Request> requests, int& count) {
  const int first = ReadOnce(message.offsets.address()[receiver]);
  const int end = ReadOnce(message.offsets.address()[receiver + 1]);
  if (first < 0 || end < first || end > message.assignments.size() || end - first > Count(requests) - count) {
    return false;
  }
  for (int i = first; i < end; ++i) {
    const int token = ReadOnce(message.assignments.address()[i].token);
    const int expert = ReadOnce(message.assignments.address()[i].expert);
    if (!InRange(token, message.rows.rows()) || !InRange(expert, local_index.size())) return false;
    if (local_index.address()[expert] < 0) return false;
    requests[count++] = {{sender, token}, local_index.address()[expert]};
  }
  return true;
}

}  // namespace

void CpuDevice::Route(Tensor logits, const RouterConfig& config, Tensor bias, const Routing& out) {
  constexpr int kCostOfExp = 32;
  context_.ForEachRow(logits.rows(), kCostOfExp * config.experts, [&](int token) {
    RouteToken(logits.address<float>(token), config, bias.address<float>(),
               out.experts.address() + std::int64_t{token} * config.top_k, out.weights.address<float>(token));
  });
}

void CpuDevice::PlanDispatch(const Routing& routing, DeviceInts rank_of_expert,
                             const DispatchMessage& message, DeviceSpan<RowRef> places) {
  const int top_k = routing.weights.cols();
  const int pairs = routing.weights.rows() * top_k;
  const std::span offsets(message.offsets.address(), message.offsets.size());
  std::ranges::fill(offsets, 0);
  for (int i = 0; i < pairs; ++i) {
    const int rank = rank_of_expert.address()[routing.experts.address()[i]];
    places.address()[i] = {rank, offsets[rank + 1]++};
  }
  std::partial_sum(offsets.begin(), offsets.end(), offsets.begin());
  for (int i = 0; i < pairs; ++i) {
    const RowRef place = places.address()[i];
    message.assignments.address()[offsets[place.tensor] + place.row] = {i / top_k,
                                                                        routing.experts.address()[i]};
  }
}

void CpuDevice::GroupByExpert(std::span<const DispatchMessage> messages, DeviceInts local_index,
                              const ExchangeContext& exchange, const RowGroups& groups,
                              const CombineMessage& reply) {
  ExchangeReport& report = *exchange.report.address();
  const std::span offsets(groups.offsets.address(), groups.offsets.size());
  std::ranges::fill(offsets, 0);

  Arena scratch = context_.SharedScratch();
  const std::span requests(scratch.Take<Request>(groups.sources.size()).address(), groups.sources.size());
  int count = 0;
  for (int sender = 0; sender < Count(messages); ++sender) {
    reply.offsets.address()[sender] = count;
    if (!ReadRequests(messages[sender], sender, exchange.rank, local_index, requests, count)) {
      report.bad_rank = sender;
      std::fill_n(reply.offsets.address(), reply.offsets.size(), 0);
      return;
    }
  }
  reply.offsets.address()[messages.size()] = count;

  for (const Request& request : requests.first(count)) ++offsets[request.local_expert + 1];
  report.experts_touched += static_cast<int>(offsets.size() - std::ranges::count(offsets, 0));
  std::partial_sum(offsets.begin(), offsets.end(), offsets.begin());
  int* next = scratch.Take<int>(groups.offsets.size()).address();
  std::ranges::copy(offsets, next);
  for (int i = 0; i < count; ++i) {
    const int entry = next[requests[i].local_expert]++;
    groups.sources.address()[entry] = requests[i].source;
    groups.targets.address()[entry] = i;
  }
}

void CpuDevice::Combine(std::span<const CombineMessage> replies, DeviceSpan<RowRef> places, Tensor weights,
                        const ExchangeContext& exchange, Tensor addend, Tensor out) {
  const int top_k = weights.cols();
  context_.ForEachRow(out.rows(), top_k * out.cols(), [&](int token) {
    // In strips, so that the sum stays in L1 and `addend` may be `out`.
    constexpr int kStrip = 2048;
    for (int first = 0; first < out.cols(); first += kStrip) {
      const int cols = std::min(kStrip, out.cols() - first);
      alignas(64) float sum[kStrip];
      std::fill_n(sum, cols, 0.0F);
      for (int slot = 0; slot < top_k; ++slot) {
        const RowRef place = places.address()[token * top_k + slot];
        const CombineMessage& reply = replies[place.tensor];
        const std::int64_t row = std::int64_t{ReadOnce(reply.offsets.address()[exchange.rank])} + place.row;
        if (!InRange(row, reply.rows.rows()) || row >= ReadOnce(reply.offsets.address()[exchange.rank + 1])) {
          std::atomic_ref(exchange.report.address()->bad_rank) = place.tensor;
          continue;
        }
        context_.row.accumulate(reply.rows.Cols(first, cols).address(row), reply.rows.dtype(),
                                weights.address<float>(token)[slot], cols, sum);
      }
      if (!addend.empty())
        context_.row.accumulate(addend.address<float>(token) + first, DType::kF32, 1, cols, sum);
      std::copy_n(sum, cols, out.address<float>(token) + first);
    }
  });
}

}  // namespace moiety::cpu
