#include "model/model.h"

#include <algorithm>
#include <utility>

namespace moiety {
namespace {

// Resumes the micro-batches in turn until they end or a link fails. The first is never behind, so when a
// chunk is cut in two, its earlier half's keys and state are in the cache before the later half reads them.
void Interleave(std::span<Coroutine> runs, const Connections& links) {
  while (links.status().ok() && !runs.front().done()) {
    for (Coroutine& run : runs) run.Resume();
  }
}

}  // namespace

Model::Model(const ModelConfig& config, ModelWeights weights, const ModelLimits& limits,
             const CacheLayout& cache, DType cache_type, Device& device, Timeline& timeline)
    : config_(config),
      weights_(std::move(weights)),
      device_(device),
      timeline_(timeline),
      cache_(weights_.caches, cache_type, cache, device) {
  work_memory_ =
      device.LayOut([&](Arena& arena) { work_ = Workspace(config, weights_, limits, cache, arena); });
  for (int i = 0; i < Count(config.ropes); ++i)
    device.Upload(weights_.frequencies[i].data(), work_.frequencies[i]);
}

void Model::Forward(std::span<const Chunk> chunks, int micro_batches, Connections& links) {
  is_drafting_ = false;
  output_chunks_.clear();
  hidden_chunks_.clear();
  const Range layers = DecoderLayers(config_, weights_.share.layers);
  std::array<Coroutine, kMaxMicroBatches> runs;
  for (int i = 0; i < micro_batches; ++i)
    runs.at(i) = Run(Prepare(chunks, {i, micro_batches}, layers, links));
  Interleave(runs, links);
}

void Model::Draft(std::span<const Chunk> chunks, Connections& links) {
  is_drafting_ = true;
  output_chunks_.clear();
  Pass& pass = Prepare(chunks, {}, {config_.decoder_layers(), 1}, links);
  std::vector<std::vector<std::int32_t>> hidden_rows(chunks.size());
  for (int row = 0; row < Count(hidden_chunks_); ++row) hidden_rows.at(hidden_chunks_[row]).push_back(row);
  hidden_chunks_.clear();
  work_.mtp_rows.host.clear();
  for (const auto& [chunk, rows, first_position] : pass.batch.segments) {
    for (int i = 0; i < rows.count; ++i)
      work_.mtp_rows.host.push_back(hidden_rows[chunk].at(first_position + i - chunks[chunk].first_position));
  }
  std::array runs = {Run(pass)};
  Interleave(runs, links);
}

Model::Pass& Model::Prepare(std::span<const Chunk> chunks, Split micro_batch, Range layers,
                            Connections& links) {
  Pass& pass = passes_.at(micro_batch.part);
  pass.memory = &work_.micro_batches[micro_batch.part];
  pass.links = &links;
  pass.layers = layers;
  pass.rows.micro_batch = micro_batch.part;
  pass.batch.Assemble(chunks, micro_batch, config_);
  pass.memory->cache.Prepare(device_, cache_, chunks, pass.batch);
  return pass;
}

// The forward pass of one micro-batch. Pauses at dispatch and at combine, so that another can run.
Coroutine Model::Run(Pass& pass) {
  const int micro_batch = pass.rows.micro_batch;
  const Range layers = pass.layers;
  timeline_.Enter(micro_batch, layers.first);
  Begin(pass);
  for (int index = layers.first; index < layers.end(); ++index) {
    DecoderLayer& layer = weights_.layers[index - weights_.share.layers.first];
    timeline_.Enter(micro_batch, index);
    if (layer.ngrams) AddNgrams(pass, *layer.ngrams);
    Mix(pass, index, layer);
    // No later layer attends to the last FFN's result.
    if (weights_.last_stage && index + 1 == layers.end() && !keeps_all_rows()) KeepOutputs(pass);
    const Tensor x = Read(pass, *layer.ffn_link);

    if (!layer.moe) {
      Write(pass, *layer.ffn_link, RunDenseFfn(pass, layer));
      continue;
    }
    const Routing routing = Dispatch(pass, index, *layer.moe, x);
    co_await Pause();

    timeline_.Enter(micro_batch, index);
    Serve(pass, index, layer, /*has_own_tokens=*/x.rows() > 0);
    co_await Pause();

    timeline_.Enter(micro_batch, index);
    Write(pass, *layer.ffn_link, Combine(pass, layer, x, routing));
  }
  End(pass);
}

void Model::Begin(Pass& pass) {
  const Batch& batch = pass.batch;
  Workspace::MicroBatch& memory = *pass.memory;
  const Split split = weights_.share.split;
  const int rows = Count(batch.tokens);
  const Range own = split.Of(rows);
  pass.rows = OwnedRows::Even(pass.rows.micro_batch, rows, split.parts);
  pass.residual = {.streams = memory.residual.FirstRows(own.count),
                   .pending_scale = config_.residual.scale,
                   .weights = memory.residual_weights};
  pass.own_tokens.assign(batch.tokens.begin() + own.first, batch.tokens.begin() + own.end());

  const DeviceInts positions = memory.positions.Upload(device_, batch.positions);
  for (int i = 0; i < Count(config_.ropes); ++i)
    device_.RopeAngles(positions, work_.frequencies[i], config_.ropes[i].amplitude,
                       memory.angles[i].FirstRows(rows));

  if (is_drafting_) return JoinHidden(pass, weights_.mtp.value());
  if (weights_.first_stage) return Embed(pass);
  pass.links->from_earlier_stage->Receive(pass.rows.micro_batch, pass.residual.streams);
}

// The table is split by vocabulary: one rank has a token's row, and the others add zeros.
Tensor Model::LookUp(Pass& pass, const Matrix& table) {
  AllReduce& tensor = *pass.links->tensor;
  device_.Embed(table, weights_.vocabulary.first, pass.memory->tokens.Upload(device_, pass.batch.tokens),
                config_.embedding_scale, tensor.BeginReduceScatter(pass.rows));
  tensor.SendParts(pass.rows);
  return tensor.FinishReduceScatter(pass.rows, pass.memory->output);
}

void Model::Embed(Pass& pass) {
  const Batch& batch = pass.batch;
  Workspace::MicroBatch& memory = *pass.memory;
  const auto stream = [&](int i) { return pass.residual.streams.Cols(i * config_.hidden, config_.hidden); };
  device_.Copy(LookUp(pass, weights_.embedding), stream(0));

  // A row that came as an embedding is zeros so far.
  const Range own = pass.rows.by_rank[weights_.share.split.part];
  for (const auto& [row, embedding] : batch.embedding_rows) {
    if (row < own.first || row >= own.end()) continue;
    const Tensor given = memory.output.Rows(row - own.first, 1);
    device_.Upload(embedding, given);
    device_.Add(given, config_.scales_prompt_embeds ? config_.embedding_scale : 1,
                stream(0).Rows(row - own.first, 1));
  }
  for (int i = 1; i < config_.residual.streams; ++i) device_.Copy(stream(0), stream(i));
}

void Model::JoinHidden(Pass& pass, const MtpHead& head) {
  const Range own = pass.rows.by_rank[weights_.share.split.part];
  const Tensor hidden = pass.memory->kept_residual.FirstRows(own.count).Cols(0, config_.mtp_cols());
  device_.GatherRows(work_.mtp_hidden, work_.mtp_rows.Upload(device_).Slice(own.first, own.count), hidden);
  pass.residual.streams = pass.residual.streams.Cols(0, hidden.cols());
  head.Join(device_, LookUp(pass, head.embedding().value_or(weights_.embedding)), hidden,
            Arena(pass.memory->scratch), pass.residual.streams);
}

void Model::AddNgrams(Pass& pass, NgramEmbedding& ngrams) {
  const auto timed = timeline_.Time(Activity::kNgrams);
  ngrams.Forward(device_, pass.batch, pass.memory->cache, *pass.links->tensor, pass.rows,
                 Arena(pass.memory->scratch), pass.residual);
}

void Model::Mix(Pass& pass, int index, const DecoderLayer& layer) {
  AllReduce& tensor = *pass.links->tensor;
  const Workspace::MicroBatch& memory = *pass.memory;
  const int rope = config_.specs[index].rope;
  const MixerBatch batch{.cache = memory.cache,
                         .prompt_segments = pass.batch.prompt_segments,
                         .prompt_rows = pass.batch.prompt_rows,
                         .angles = memory.angles[rope].FirstRows(pass.rows.count()),
                         .rope_style = config_.ropes[rope].style,
                         .selection = memory.selection,
                         .timeline = timeline_};
  Read(pass, *layer.mixer_link);
  {
    const auto timed = timeline_.Time(layer.mixer->activity());
    const Tensor x = tensor.FinishAllGather(pass.rows);
    layer.mixer->Forward(device_, batch, x, Arena(memory.scratch), tensor.BeginReduceScatter(pass.rows));
    tensor.SendParts(pass.rows);
  }
  Write(pass, *layer.mixer_link, tensor.FinishReduceScatter(pass.rows, memory.output));
}

Tensor Model::RunDenseFfn(Pass& pass, const DecoderLayer& layer) {
  AllReduce& tensor = *pass.links->tensor;
  {
    const auto timed = timeline_.Time(Activity::kDenseFfn);
    const Tensor x = tensor.FinishAllGather(pass.rows);
    device_.DenseFfn(x, layer.dense.value(), tensor.BeginReduceScatter(pass.rows));
    tensor.SendParts(pass.rows);
  }
  return tensor.FinishReduceScatter(pass.rows, pass.memory->output);
}

Routing Model::Dispatch(Pass& pass, int index, const MoeLayer& moe, Tensor x) {
  const auto timed = timeline_.Time(Activity::kDispatch);
  Workspace::MicroBatch& memory = *pass.memory;
  Exchange& exchange = *pass.links->exchange;
  // Numbers the rows so as to repeat neither an earlier call nor, if its batch is as large, another rank.
  const std::uint64_t first_token =
      routed_rows_ * exchange.comm().size() + exchange.comm().index() * x.rows();
  routed_rows_ += x.rows();
  const Tensor input = config_.moe.own_norms_epsilon ? pass.residual.streams : x;
  const DeviceInts token_ids =
      moe.needs_token_ids() ? memory.tokens.Upload(device_, pass.own_tokens) : DeviceInts();
  const Routing routing = moe.Route(device_, moe.RouterInput(device_, input, memory.output), token_ids,
                                    first_token, Arena(memory.scratch));
  exchange.SendTokens(pass.rows.micro_batch, moe.ExpertInput(device_, input, memory.output), routing,
                      pass.links->experts->routes(index));
  const int experts = config_.moe.router.experts;
  device_.CountTokens(routing,
                      work_.expert_load.Slice((index - weights_.share.layers.first) * experts, experts));
  return routing;
}

void Model::Serve(Pass& pass, int index, const DecoderLayer& layer, bool has_own_tokens) {
  AllReduce& tensor = *pass.links->tensor;
  DenseRows side;
  if (layer.side_ffn() != nullptr)
    side = {layer.side_ffn(), tensor.FinishAllGather(pass.rows), tensor.BeginReduceScatter(pass.rows)};
  pass.links->experts->Serve(index, *pass.links->exchange, pass.rows.micro_batch, side, has_own_tokens);
  if (side.ffn != nullptr) tensor.SendParts(pass.rows);
}

Tensor Model::Combine(Pass& pass, const DecoderLayer& layer, Tensor x, const Routing& routing) {
  const auto timed = timeline_.Time(Activity::kCombine);
  const Workspace::MicroBatch& memory = *pass.memory;
  const Tensor out = memory.output.FirstRows(x.rows());
  const Tensor side = layer.side_ffn() == nullptr ? Tensor()
                                                  : pass.links->tensor->FinishReduceScatter(
                                                        pass.rows, layer.dense ? memory.dense_output : out);
  layer.moe.value().GateShared(device_, x, side, Arena(memory.scratch));
  pass.links->exchange->ReceiveResults(pass.rows.micro_batch, routing.weights, layer.dense ? Tensor() : side,
                                       out);
  if (layer.dense) {
    device_.Normalize(out, layer.moe_norm, out);
    device_.Normalize(side, layer.dense_norm, side);
    device_.Add(side, 1, out);
  }
  return out;
}

void Model::End(Pass& pass) {
  if (!weights_.last_stage) {
    pass.residual.Settle(device_);
    return pass.links->to_later_stage->Send(pass.rows.micro_batch, pass.residual.streams);
  }
  const Batch& batch = pass.batch;
  const Tensor hidden =
      weights_.mtp ? work_.mtp_hidden.Rows(Count(hidden_chunks_), pass.rows.count()) : Tensor();
  if (weights_.mtp && config_.mtp_takes_streams()) GatherStreams(pass, hidden);
  Read(pass, is_drafting_ ? weights_.mtp.value().link() : *weights_.head_link);
  const Tensor rows = pass.links->tensor->FinishAllGather(pass.rows);
  if (weights_.mtp && !config_.mtp_takes_streams()) device_.Copy(rows, hidden);

  // Both micro-batches' outputs go into one tensor, so that the LM head's weights are read once.
  const Tensor outputs = work_.outputs.Rows(Count(output_chunks_), Count(batch.output_rows));
  output_chunks_.insert(output_chunks_.end(), batch.output_chunks.begin(), batch.output_chunks.end());
  if (!keeps_all_rows()) {
    hidden_chunks_ = output_chunks_;
    return device_.Copy(rows, outputs);
  }
  device_.GatherRows(rows, pass.memory->kept_rows.Upload(device_, batch.output_rows), outputs);
  for (const Batch::Segment& segment : batch.segments)
    hidden_chunks_.insert(hidden_chunks_.end(), segment.rows.count, segment.chunk);
}

void Model::GatherStreams(Pass& pass, Tensor all) {
  AllReduce& tensor = *pass.links->tensor;
  for (int first = 0; first < all.cols(); first += config_.hidden) {
    device_.Copy(pass.residual.streams.Cols(first, config_.hidden), tensor.BeginAllGather(pass.rows));
    device_.Copy(tensor.FinishAllGather(pass.rows), all.Cols(first, config_.hidden));
  }
}

Tensor Model::Read(Pass& pass, const ResidualLink& link) {
  const Tensor input = pass.links->tensor->BeginAllGather(pass.rows);
  const std::optional<Timeline::Scope> timed = TimeStreams();
  link.Read(device_, pass.residual, Arena(pass.memory->scratch), input);
  return input;
}

void Model::Write(Pass& pass, const ResidualLink& link, Tensor output) {
  const std::optional<Timeline::Scope> timed = TimeStreams();
  link.Write(device_, output, pass.residual);
}

// One stream takes too little time to be worth an event in every trace.
std::optional<Timeline::Scope> Model::TimeStreams() {
  if (config_.residual.streams == 1) return std::nullopt;
  return std::optional<Timeline::Scope>(std::in_place, timeline_, Activity::kResidualStreams);
}

// Each kept row stays with its owner, so nothing moves between ranks.
void Model::KeepOutputs(Pass& pass) {
  const std::vector<std::int32_t>& outputs = pass.batch.output_rows;
  const auto outputs_before = [&](int row) {
    return static_cast<int>(std::ranges::lower_bound(outputs, row) - outputs.begin());
  };
  const Range own = pass.rows.by_rank[weights_.share.split.part];
  std::vector<std::int32_t>& kept_rows = pass.memory->kept_rows.host;
  kept_rows.clear();
  pass.own_tokens.clear();
  for (int i = outputs_before(own.first); i < outputs_before(own.end()); ++i) {
    kept_rows.push_back(outputs[i] - own.first);
    pass.own_tokens.push_back(pass.batch.tokens[outputs[i]]);
  }
  for (Range& rows : pass.rows.by_rank) {
    rows = {outputs_before(rows.first), outputs_before(rows.end()) - outputs_before(rows.first)};
  }
  const DeviceInts kept = pass.memory->kept_rows.Upload(device_);
  const auto keep = [&](Tensor all, Tensor room) {
    const Tensor some = room.FirstRows(Count(kept)).Cols(0, all.cols());
    device_.GatherRows(all, kept, some);
    return some;
  };
  Residual& residual = pass.residual;
  residual.streams = keep(residual.streams, pass.memory->kept_residual);
  if (residual.pending) residual.pending = keep(*residual.pending, pass.memory->kept_output);
}

Tensor Model::Logits(int first_output, int count, AllReduce& tensor) {
  const Tensor logits = tensor.BeginGather(count);
  device_.Linear(work_.outputs.Rows(first_output, count),
                 is_drafting_ ? weights_.mtp.value().lm_head().value_or(weights_.head) : weights_.head,
                 logits);
  if (const std::optional<float> cap = config_.logit_cap)
    device_.Apply({Pointwise::Function::kTanh, 1 / *cap, *cap}, logits);
  return logits;
}

std::vector<std::int32_t> Model::TakeExpertLoad() {
  std::vector<std::int32_t> load(work_.expert_load.size());
  device_.Download(work_.expert_load, load.data());
  device_.Upload(std::vector<std::int32_t>(load.size()).data(), work_.expert_load);
  return load;
}

Range DecoderLayers(const ModelConfig& config, Range stage) {
  return {stage.first, std::min(stage.end(), config.decoder_layers()) - stage.first};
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
