#include "model/model.h"

#include <algorithm>
#include <utility>

namespace moiety {
namespace {

template <class T>
DeviceSpan<T> UploadInto(Device& device, const std::vector<T>& values, DeviceSpan<T> room) {
  if (std::ssize(values) > room.size())
    Fail("a step has {} entries where {} fit", values.size(), room.size());
  const DeviceSpan<T> used = room.First(std::ssize(values));
  device.Upload(values.data(), used);
  return used;
}

// Resumes the micro-batches in turn until they end or a link fails. The first is never behind, so when a
// chunk is cut in two, the keys of its earlier half are in the KV cache before the later half reads them.
void Interleave(std::span<Coroutine> runs, const Connections& links) {
  while (links.status().ok() && !runs.front().done()) {
    for (Coroutine& run : runs) run.Resume();
  }
}

}  // namespace

Model::Model(const ModelConfig& config, ModelWeights weights, const ModelLimits& limits, DType cache_type,
             Device& device, Timeline& timeline)
    : config_(config), weights_(std::move(weights)), device_(device), timeline_(timeline) {
  work_memory_ = device.LayOut([&](Arena& arena) { work_ = Workspace(config, weights_, limits, arena); });
  device.Upload(config.rope.frequencies.data(), work_.frequencies);
  cache_memory_ = device.LayOut([&](Arena& arena) {
    caches_.clear();
    for (const DecoderLayer& layer : weights_.layers) {
      const CacheShape shape = layer.attention->cache_shape();
      caches_.push_back(arena.TakeTensor(cache_type, limits.pages * kPageTokens * shape.heads, shape.cols));
    }
  });
}

void Model::Forward(std::span<const Chunk> chunks, int micro_batches, Connections& links) {
  output_chunks_.clear();
  std::array<Coroutine, kMaxMicroBatches> runs;
  for (int i = 0; i < micro_batches; ++i) {
    Pass& pass = passes_.at(i);
    pass.memory = &work_.micro_batches[i];
    pass.links = &links;
    pass.rows.micro_batch = i;
    pass.batch.Assemble(chunks, {i, micro_batches}, config_);
    runs[i] = Run(pass, /*alone=*/micro_batches == 1);
  }
  Interleave(runs, links);
}

// The forward pass of one micro-batch. Pauses at dispatch and at combine, so that another can run.
Coroutine Model::Run(Pass& pass, bool alone) {
  const int micro_batch = pass.rows.micro_batch;
  const Range layers = weights_.share.layers;
  timeline_.Enter(micro_batch, layers.first);
  Begin(pass);
  for (int index = layers.first; index < layers.end(); ++index) {
    const DecoderLayer& layer = weights_.layers[index - layers.first];
    timeline_.Enter(micro_batch, index);
    Attend(pass, index - layers.first);
    // No later layer attends to the last FFN's result.
    if (weights_.last_stage && index + 1 == layers.end()) KeepOutputs(pass);
    const Tensor x = Normalize(pass, layer.ffn_norm);

    const auto* moe = std::get_if<MoeLayer>(&layer.ffn);
    if (moe == nullptr) {
      StartFfn(pass, std::get<Ffn>(layer.ffn), Activity::kDenseFfn);
      FinishReduceScatter(pass);
      continue;
    }
    const std::optional<Ffn>& shared = moe->shared();
    const Routing routing = Dispatch(pass, index, *moe, x);
    // The shared experts overlap the transfer that nothing else hides. With one micro-batch that is the
    // dispatch. With two, the other's attention hides the dispatch, but not the combine, which has several
    // times the bytes.
    if (shared && alone) StartFfn(pass, *shared, Activity::kSharedExperts);
    co_await Pause();

    timeline_.Enter(micro_batch, index);
    pass.links->experts->Serve(index, *pass.links->exchange, micro_batch);
    co_await Pause();

    timeline_.Enter(micro_batch, index);
    if (shared && !alone) StartFfn(pass, *shared, Activity::kSharedExperts);
    Combine(pass, *moe, x, routing);
  }
  End(pass);
}

void Model::Begin(Pass& pass) {
  const Batch& batch = pass.batch;
  const Workspace::MicroBatch& memory = *pass.memory;
  const Split split = weights_.share.split;
  const int rows = Count(batch.tokens);
  pass.rows = OwnedRows::Even(pass.rows.micro_batch, rows, split.parts);
  pass.residual = memory.residual.FirstRows(split.Of(rows).count);
  pass.delta.reset();

  const Tensor angles = memory.angles.FirstRows(rows);
  device_.RopeAngles(UploadInto(device_, batch.positions, memory.positions), work_.frequencies,
                     config_.rope.amplitude, angles);
  pass.attention = {.segments = UploadInto(device_, batch.segments, memory.segments),
                    .prompt_segments = batch.prompt_segments,
                    .prompt_rows = batch.prompt_rows,
                    .pages = UploadInto(device_, batch.pages, memory.pages),
                    .slots = UploadInto(device_, batch.slots, memory.slots),
                    .angles = angles,
                    .rope_style = config_.rope.style};

  if (weights_.first_stage) return Embed(pass);
  pass.links->from_earlier_stage->Receive(pass.rows.micro_batch, pass.residual);
}

void Model::Embed(Pass& pass) {
  const Batch& batch = pass.batch;
  const Workspace::MicroBatch& memory = *pass.memory;
  // The table is split by vocabulary: one rank has a token's row, and the others add zeros.
  AllReduce& tensor = *pass.links->tensor;
  device_.Embed(weights_.embedding, weights_.vocabulary.first,
                UploadInto(device_, batch.tokens, memory.tokens), config_.embedding_scale,
                tensor.BeginReduceScatter(pass.rows));
  tensor.SendParts(pass.rows);
  device_.Copy(tensor.FinishReduceScatter(pass.rows, memory.delta), pass.residual);

  // A row that came as an embedding is zeros so far.
  const Range own = pass.rows.by_rank[weights_.share.split.part];
  for (const auto& [row, embedding] : batch.embedding_rows) {
    if (row < own.first || row >= own.end()) continue;
    const Tensor given = memory.delta.Rows(row - own.first, 1);
    device_.Upload(embedding, given);
    device_.Add(given, config_.embedding_scale, pass.residual.Rows(row - own.first, 1));
  }
}

void Model::Attend(Pass& pass, int layer) {
  const auto timed = timeline_.Time(Activity::kAttention);
  AllReduce& tensor = *pass.links->tensor;
  Normalize(pass, weights_.layers[layer].attention_norm);
  const Tensor x = tensor.FinishAllGather(pass.rows);
  weights_.layers[layer].attention->Forward(device_, pass.attention, caches_[layer], x,
                                            Arena(pass.memory->scratch),
                                            tensor.BeginReduceScatter(pass.rows));
  tensor.SendParts(pass.rows);
  FinishReduceScatter(pass);
}

void Model::StartFfn(Pass& pass, const Ffn& ffn, Activity activity) {
  const auto timed = timeline_.Time(activity);
  AllReduce& tensor = *pass.links->tensor;
  const Tensor x = tensor.FinishAllGather(pass.rows);
  device_.DenseFfn(x, ffn, tensor.BeginReduceScatter(pass.rows));
  tensor.SendParts(pass.rows);
}

Routing Model::Dispatch(Pass& pass, int layer, const MoeLayer& moe, Tensor x) {
  const auto timed = timeline_.Time(Activity::kDispatch);
  Exchange& exchange = *pass.links->exchange;
  // Numbers the rows so as to repeat neither an earlier call nor, if its batch is as large, another rank.
  const std::uint64_t first_token =
      routed_rows_ * exchange.comm().size() + exchange.comm().index() * x.rows();
  routed_rows_ += x.rows();
  const Routing routing = moe.Route(device_, x, /*token_ids=*/{}, first_token, Arena(pass.memory->scratch));
  exchange.SendTokens(pass.rows.micro_batch, x, routing, pass.links->experts->routes(layer));
  const int experts = config_.moe.router.experts;
  device_.CountTokens(routing,
                      work_.expert_load.Slice((layer - weights_.share.layers.first) * experts, experts));
  return routing;
}

void Model::Combine(Pass& pass, const MoeLayer& moe, Tensor x, const Routing& routing) {
  const auto timed = timeline_.Time(Activity::kCombine);
  const Tensor out = pass.memory->delta.FirstRows(pass.residual.rows());
  const Tensor shared = moe.shared() ? pass.links->tensor->FinishReduceScatter(pass.rows, out) : Tensor();
  moe.GateShared(device_, x, shared, Arena(pass.memory->scratch));
  pass.links->exchange->ReceiveResults(pass.rows.micro_batch, routing.weights, shared, out);
  pass.delta = out;
}

void Model::End(Pass& pass) {
  if (!weights_.last_stage) {
    device_.Add(pass.delta.value_or(Tensor()), config_.residual_scale, pass.residual);
    return pass.links->to_later_stage->Send(pass.rows.micro_batch, pass.residual);
  }
  // Both micro-batches' outputs go into one tensor, so that the LM head's weights are read once.
  Normalize(pass, weights_.final_norm);
  const Tensor outputs = pass.links->tensor->FinishAllGather(pass.rows);
  device_.Copy(outputs, work_.outputs.Rows(Count(output_chunks_), outputs.rows()));
  output_chunks_.insert(output_chunks_.end(), pass.batch.output_chunks.begin(),
                        pass.batch.output_chunks.end());
}

Tensor Model::Normalize(Pass& pass, const NormWeights& norm) {
  const Tensor normed = pass.links->tensor->BeginAllGather(pass.rows);
  if (pass.delta) {
    device_.AddAndNormalize(pass.residual, *pass.delta, config_.residual_scale, norm, normed);
  } else {
    device_.Normalize(pass.residual, norm, normed);
  }
  return normed;
}

void Model::FinishReduceScatter(Pass& pass) {
  pass.delta = pass.links->tensor->FinishReduceScatter(pass.rows, pass.memory->delta);
}

// Each kept row stays with its owner, so nothing moves between ranks.
void Model::KeepOutputs(Pass& pass) {
  const std::vector<std::int32_t>& outputs = pass.batch.output_rows;
  const auto outputs_before = [&](int row) {
    return static_cast<int>(std::ranges::lower_bound(outputs, row) - outputs.begin());
  };
  const Range own = pass.rows.by_rank[weights_.share.split.part];
  kept_rows_.clear();
  for (int i = outputs_before(own.first); i < outputs_before(own.end()); ++i) {
    kept_rows_.push_back(outputs[i] - own.first);
  }
  for (Range& rows : pass.rows.by_rank) {
    rows = {outputs_before(rows.first), outputs_before(rows.end()) - outputs_before(rows.first)};
  }
  const DeviceInts kept = UploadInto(device_, kept_rows_, pass.memory->kept_rows);
  const auto keep = [&](Tensor all, Tensor room) {
    device_.GatherRows(all, kept, room.FirstRows(Count(kept)));
    return room.FirstRows(Count(kept));
  };
  pass.residual = keep(pass.residual, pass.memory->kept_residual);
  pass.delta = keep(pass.delta.value_or(Tensor()), pass.memory->kept_delta);
}

Tensor Model::Logits(int first_output, int count, AllReduce& tensor) {
  const Tensor logits = tensor.BeginGather(count);
  device_.Linear(work_.outputs.Rows(first_output, count), weights_.head, logits);
  return logits;
}

std::vector<std::int32_t> Model::TakeExpertLoad() {
  std::vector<std::int32_t> load(work_.expert_load.size());
  device_.Download(work_.expert_load, load.data());
  device_.Upload(std::vector<std::int32_t>(load.size()).data(), work_.expert_load);
  return load;
}

// Pauses where Model::Run does, so that all ranks make the same exchange calls in the same order.
void ServeExperts(Range layers, int micro_batches, Connections& links) {
  Exchange& exchange = *links.exchange;
  const auto run = [&](int micro_batch) -> Coroutine {
    for (int layer = layers.first; layer < layers.end(); ++layer) {
      if (!links.experts->InLayer(layer)) continue;
      exchange.SendTokens(micro_batch, {}, {}, {});
      co_await Pause();
      exchange.comm().timeline().Enter(micro_batch, layer);
      links.experts->Serve(layer, exchange, micro_batch);
      co_await Pause();
      exchange.ReceiveResults(micro_batch, {}, {}, {});
    }
  };
  std::array<Coroutine, kMaxMicroBatches> runs;
  for (int i = 0; i < micro_batches; ++i) runs.at(i) = run(i);
  Interleave(runs, links);
}

}  // namespace moiety
