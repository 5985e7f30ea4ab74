#include "model/mtp_head.h"

#include <algorithm>

#include "base/error.h"

namespace moiety {
namespace {

// Loads the embedding's norm, whose absence tells that there is no head. The loader is not asked first, since
// dummy weights list no tensors.
NormWeights LoadEmbeddingNorm(const LayerSite& site) {
  try {
    return site.LoadNorm(site.Prefix("enorm"), site.model.hidden);
  } catch (const CheckpointError& error) {
    if (site.loader.Has(site.Prefix("enorm.weight"))) throw;
    Fail<CheckpointError>("{}, so the checkpoint has no MTP head", error.what());
  }
}

}  // namespace

MtpHead::MtpHead(const LayerSite& site, Range vocabulary)
    : streams_(site.model.mtp_cols() / site.model.hidden), embedding_norm_(LoadEmbeddingNorm(site)) {
  const ModelConfig& model = site.model;
  const MtpConfig mtp = model.mtp.value_or(MtpConfig());
  WeightLoader& loader = site.loader;
  const int cols = model.hidden;
  hidden_norm_ = site.LoadNorm(site.Prefix("hnorm"), mtp.has_stream_gains ? model.mtp_cols() : cols);
  const auto load_projection = [&](const char* own_name, int first_col) {
    return loader.Load(
        mtp.has_two_projections
            ? WeightSlice::All(site.Prefix(own_name), cols, cols)
            : WeightSlice::All(site.Prefix("eh_proj.weight"), cols, 2 * cols).Cols({first_col, cols}));
  };
  from_embedding_ = load_projection("e_proj.weight", 0);
  from_hidden_ = load_projection("h_proj.weight", cols);
  link_ = ResidualLink::Load(model, site.layer, Sublayer::kHead, loader);

  const auto own_rows = [&](const char* name) {
    return WeightSlice::All(site.Prefix(name), model.vocab_size, cols).Rows(vocabulary);
  };
  if (const WeightSlice rows = own_rows("embed_tokens.weight"); loader.HasMatrix(rows.name))
    embedding_ = loader.LoadTable(rows, /*quantized=*/false);
  if (const WeightSlice rows = own_rows("shared_head.head.weight"); loader.HasMatrix(rows.name))
    lm_head_ = loader.Load(rows);
}

MtpHead::Buffers MtpHead::TakeBuffers(int rows, Arena& arena) const {
  return {arena.TakeFloats(streams_ * rows, from_hidden_.rows),
          arena.TakeFloats(streams_ * rows, from_hidden_.rows)};
}

std::int64_t MtpHead::ScratchBytes(int rows) const {
  return std::max(Arena::Measure([&](Arena& arena) { TakeBuffers(rows, arena); }), link_->ScratchBytes(rows));
}

void MtpHead::Join(Device& device, Tensor embeddings, Tensor hidden, Arena scratch, Tensor streams) const {
  const int rows = embeddings.rows();
  const int cols = embeddings.cols();
  if (rows == 0) return;
  // The streams go one below another, so that one product reads the matrix for all of them.
  const auto [normed, projected] = TakeBuffers(rows, scratch);
  for (int stream = 0; stream < streams_; ++stream) {
    const Tensor gain = hidden_norm_.gain.Cols(stream * cols % hidden_norm_.gain.cols(), cols);
    device.Normalize(hidden.Cols(stream * cols, cols), {gain, hidden_norm_.epsilon},
                     normed.Rows(stream * rows, rows));
  }
  device.Linear(normed, from_hidden_, projected);

  const Tensor common = normed.FirstRows(rows);
  device.Normalize(embeddings, embedding_norm_, embeddings);
  device.Linear(embeddings, from_embedding_, common);
  for (int stream = 0; stream < streams_; ++stream) {
    const Tensor out = streams.Cols(stream * cols, cols);
    device.Copy(projected.Rows(stream * rows, rows), out);
    device.Add(common, 1, out);
  }
}

}  // namespace moiety
