#include "model/model.h"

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

}  // namespace

Workspace::Workspace(const ModelConfig& config, const ModelWeights& weights, const ModelLimits& limits,
                     Arena& arena)
    : tokens(arena.Take<std::int32_t>(limits.max_tokens)),
      positions(arena.Take<std::int32_t>(limits.max_tokens)),
      slots(arena.Take<std::int32_t>(limits.max_tokens)),
      pages(arena.Take<std::int32_t>(limits.pages)),
      output_rows(arena.Take<std::int32_t>(limits.max_tokens)),
      segments(arena.Take<AttentionSegment>(2 * limits.max_sequences)),
      frequencies(arena.TakeTensor(DType::kF32, 1, Count(config.rope.frequencies))),
      angles(arena.TakeTensor(DType::kF32, limits.max_tokens, 2 * frequencies.cols())),
      residual(arena.TakeTensor(DType::kF32, limits.max_tokens, config.hidden)),
      normed(arena.TakeTensor(DType::kF32, limits.max_tokens, config.hidden)),
      delta(arena.TakeTensor(DType::kF32, limits.max_tokens, config.hidden)),
      logits(arena.TakeTensor(DType::kF32, limits.max_sequences, config.vocab_size)),
      scratch(arena.Take<std::byte>(weights.ScratchBytes(limits.max_tokens))) {}

Model::Model(const ModelConfig& config, ModelWeights weights, const ModelLimits& limits, DType cache_type,
             Device& device, Exchange& exchange)
    : config_(config), weights_(std::move(weights)), device_(device), exchange_(exchange) {
  device.LayOut([&](Arena& arena) { work_ = Workspace(config, weights_, limits, arena); });
  device.Upload(config.rope.frequencies.data(), work_.frequencies);
  device.LayOut([&](Arena& arena) {
    caches_.clear();
    for (const DecoderLayer& layer : weights_.layers) {
      const CacheShape shape = layer.attention->cache_shape();
      caches_.push_back(arena.TakeTensor(cache_type, limits.pages * kPageTokens * shape.heads, shape.cols));
    }
  });
}

AttentionBatch Model::UploadBatch() {
  const Tensor angles = work_.angles.FirstRows(Count(batch_.tokens));
  device_.RopeAngles(UploadInto(device_, batch_.positions, work_.positions), work_.frequencies,
                     config_.rope.amplitude, angles);
  return {.segments = UploadInto(device_, batch_.segments, work_.segments),
          .prompt_segments = batch_.prompt_segments,
          .prompt_rows = batch_.prompt_rows,
          .pages = UploadInto(device_, batch_.pages, work_.pages),
          .slots = UploadInto(device_, batch_.slots, work_.slots),
          .angles = angles,
          .rope_style = config_.rope.style};
}

Status Model::Forward(std::span<const Chunk> chunks) {
  batch_.Assemble(chunks);
  const AttentionBatch batch = UploadBatch();
  const int rows = Count(batch_.tokens);
  Tensor residual = work_.residual.FirstRows(rows);
  Tensor normed = work_.normed.FirstRows(rows);
  Tensor delta = work_.delta.FirstRows(rows);
  const Arena scratch(work_.scratch);

  device_.Embed(weights_.embedding, UploadInto(device_, batch_.tokens, work_.tokens), config_.embedding_scale,
                residual);
  device_.RmsNorm(residual, weights_.layers.front().attention_norm, normed);
  for (int i = 0; i < Count(weights_.layers); ++i) {
    const DecoderLayer& layer = weights_.layers[i];
    const bool last = i + 1 == Count(weights_.layers);

    layer.attention->Forward(device_, batch, caches_[i], normed, scratch, delta);
    // No later layer attends to the last FFN's result.
    if (last) KeepOutputs(residual, normed, delta);
    device_.AddRmsNorm(residual, delta, config_.residual_scale, layer.ffn_norm, normed);

    if (const auto* moe = std::get_if<MoeLayer>(&layer.ffn)) {
      if (const Status status = moe->Forward(device_, exchange_, normed, scratch, delta); !status.ok())
        return status;
    } else {
      device_.DenseFfn(normed, std::get<Ffn>(layer.ffn), delta);
    }
    const NormWeights& next_norm = last ? weights_.final_norm : weights_.layers[i + 1].attention_norm;
    device_.AddRmsNorm(residual, delta, config_.residual_scale, next_norm, normed);
  }
  outputs_ = normed;
  return {};
}

// Each gather goes into the buffer that the one before has freed.
void Model::KeepOutputs(Tensor& residual, Tensor& normed, Tensor& delta) {
  const DeviceInts rows = UploadInto(device_, batch_.output_rows, work_.output_rows);
  const int count = Count(batch_.output_rows);
  const Tensor kept_residual = normed.FirstRows(count);
  const Tensor kept_delta = residual.FirstRows(count);
  device_.GatherRows(residual, rows, kept_residual);
  device_.GatherRows(delta, rows, kept_delta);
  normed = delta.FirstRows(count);
  residual = kept_residual;
  delta = kept_delta;
}

void Model::Logits(int first_output, int count, float* host) {
  const Tensor logits = work_.logits.FirstRows(count);
  device_.Linear(outputs_.Rows(first_output, count), weights_.head, logits);
  device_.Download(logits, host);
  if (config_.logit_divisor == 1) return;
  for (float& logit : std::span(host, std::int64_t{count} * logits.cols())) logit /= config_.logit_divisor;
}

}  // namespace moiety
