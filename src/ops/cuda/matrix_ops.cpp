// The host side of GEMMs: cuts them into slabs that fit in scratch memory, and launches the kernels.

#include <algorithm>

#include "ops/cuda/cuda_device.h"
#include "ops/cuda/products.h"

namespace moiety::cuda {
namespace {

Staged TakeInputs(const Matrices& matrices, std::int64_t entries, Arena& scratch) {
  Staged staged = matrices.inputs;
  staged.data = scratch.Take<std::uint16_t>(entries * staged.row_bytes() / 2).address();
  return staged;
}

template <class Args>
void Stage(Context& context, const Args& args) {
  const Staging& staging = args.staging;
  context.ForChunks(std::int64_t{staging.slab.entries.count} * CeilDiv(staging.out.cols, kChunkCols), args);
}

// The split of a slab into tiles, each for either MultiplyFew or MultiplyMany.
class Tiling {
 public:
  static constexpr std::int64_t kBytesPerEntry = 2 * sizeof(Tile);

  Tiling(Context& context, const Slab& slab, int planes, Arena& scratch) : context_(context), slab_(slab) {
    const int entries = slab.entries.count;
    const bool allows_many = planes == 1 && (slab.offsets == nullptr ? slab.rows : entries) > kFewRows;
    if (slab.offsets == nullptr) {
      (allows_many ? most_many_ : most_few_) =
          slab.groups * CeilDiv(slab.rows, allows_many ? kManyRows : kFewRows);
      return;
    }
    most_few_ = std::min(entries, slab.groups + (allows_many ? 0 : entries / kFewRows));
    most_many_ = allows_many ? entries / (kFewRows + 1) : 0;
    few_ = scratch.Take<Tile>(most_few_).address();
    many_ = scratch.Take<Tile>(most_many_).address();
    counts_ = scratch.Take<int>(2).address();
    context.queue->Launch({1}, PlanTilesArgs{slab, allows_many, few_, many_, counts_});
  }

  void Multiply(std::initializer_list<Product> products, const std::int32_t* targets = nullptr,
                bool shares_inputs = false) const {
    Multiplication work{slab_, context_.rounds, shares_inputs, few_, counts_, targets};
    int count = 0;
    int outputs = 0;
    for (const Product& product : products) {
      if (product.out.cols > 0) work.products[count++] = product;
      outputs = std::max(outputs, product.out.cols);
    }
    context_.queue->Launch({context_.gpu.Blocks(most_few_ * CeilDiv(outputs, kFewOutputs)), count},
                           MultiplyFewArgs{work});
    work.tiles = many_;
    if (counts_ != nullptr) work.tile_count = counts_ + 1;
    context_.queue->Launch({context_.gpu.Blocks(most_many_ * CeilDiv(outputs, kManyOutputs)), count},
                           MultiplyManyArgs{work});
  }

 private:
  Context& context_;
  Slab slab_;
  std::int64_t most_few_ = 0;
  std::int64_t most_many_ = 0;
  Tile* few_ = nullptr;
  Tile* many_ = nullptr;
  int* counts_ = nullptr;
};

bool TakeTheSameInputs(const Context& context, const Matrix& a, const Matrix& b) {
  const auto is_plain = [](const Matrix& each) {
    return each.input_order.empty() && each.input_scales.empty();
  };
  return is_plain(a) && is_plain(b) && a.rotated == b.rotated && a.rounding == b.rounding &&
         InputPlanes(a, context.rounds) == InputPlanes(b, context.rounds);
}

// The launch plan of a dense FFN or of a layer's experts, in four steps: staging the inputs; the gate and up
// GEMMs; the activation, which stages its own output; the down GEMM.
class FfnPlan {
 public:
  // `table` is the device address of `ffns`, or null for a single FFN.
  FfnPlan(Context& context, std::span<const Ffn> ffns, const Ffn* table)
      : context_(context),
        gate_(Field(&Ffn::gate, ffns.front(), table)),
        up_(Field(&Ffn::up, ffns.front(), table)),
        down_(Field(&Ffn::down, ffns.front(), table)),
        activations_(Field(&Ffn::activation, ffns.front(), table)) {
    for (const Ffn& ffn : ffns) {
      gate_.Fit(context, ffn.gate);
      up_.Fit(context, ffn.up);
      down_.Fit(context, ffn.down);
      stages_gate_apart_ |= ffn.gate.rows > 0 && !TakeTheSameInputs(context, ffn.gate, ffn.up);
    }
  }

  int EntriesPerSlab(std::int64_t entries) const {
    const std::int64_t bytes = (stages_gate_apart_ ? gate_.inputs.row_bytes() : 0) + up_.inputs.row_bytes() +
                               down_.inputs.row_bytes() + RowBytes(DType::kF32, gate_.outputs + up_.outputs);
    return context_.Fitting(context_.Scratch(), bytes + Tiling::kBytesPerEntry, entries);
  }

  // Runs the FFNs on one slab. `rows` only locates the inputs: its `staging` is filled in here.
  void Run(const Slab& slab, StageRowsArgs rows, const std::int32_t* targets, Tensor out) const {
    Arena scratch = context_.Scratch();
    const int entries = slab.entries.count;
    const Tiling tiling(context_, slab,
                        std::max({gate_.inputs.planes, up_.inputs.planes, down_.inputs.planes}), scratch);
    const auto staging = [&](const Matrices& matrices) {
      return Staging{slab, matrices.table, context_.rounds, TakeInputs(matrices, entries, scratch)};
    };
    const auto stage = [&](const Matrices& matrices) {
      rows.staging = staging(matrices);
      Stage(context_, rows);
      return rows.staging.out;
    };
    const Staged x = stage(up_);
    const Product up{up_.table, x, scratch.TakeTensor(DType::kF32, entries, up_.outputs)};
    const Product gate{gate_.table, stages_gate_apart_ ? stage(gate_) : x,
                       scratch.TakeTensor(DType::kF32, entries, gate_.outputs)};
    tiling.Multiply({gate, up});
    const StageActivationsArgs hidden{staging(down_), activations_, gate_.table, gate.out, up.out};
    Stage(context_, hidden);
    tiling.Multiply({{down_.table, hidden.staging.out, out}}, targets);
  }

 private:
  template <class T>
  static PerGroup<T> Field(T Ffn::*field, const Ffn& first, const Ffn* table) {
    if (table == nullptr) return {first.*field};
    return {{}, reinterpret_cast<const std::byte*>(&(table->*field)), sizeof(Ffn)};
  }

  Context& context_;
  Matrices gate_;
  Matrices up_;
  Matrices down_;
  PerGroup<Activation> activations_;
  bool stages_gate_apart_ = false;
};

}  // namespace

Matrices::Matrices(const Context& context, const Matrix& only) : table{only} { Fit(context, only); }

Matrices::Matrices(Context& context, DeviceSpan<Matrix> all)
    : table{{}, reinterpret_cast<const std::byte*>(all.address()), sizeof(Matrix)} {
  for (const Matrix& matrix : context.OnHost(all)) Fit(context, matrix);
}

void Matrices::Fit(const Context& context, const Matrix& matrix) {
  if (matrix.rows == 0) return;
  inputs.planes = std::max(inputs.planes, InputPlanes(matrix, context.rounds));
  inputs.cols = std::max(inputs.cols, matrix.padded_cols());
  outputs = std::max(outputs, matrix.rows);
}

void MultiplyHeads(Context& context, Tensor x, const Matrices& matrices, Tensor out, Arena scratch) {
  const int most_rows = context.Fitting(scratch, x.heads() * matrices.inputs.row_bytes(), x.rows());
  const Staged staged = TakeInputs(matrices, std::int64_t{most_rows} * x.heads(), scratch);
  for (int first = 0; first < x.rows(); first += most_rows) {
    const int rows = std::min(most_rows, x.rows() - first);
    const auto slab = [&](int heads) { return Slab{nullptr, heads, rows, {0, heads * rows}}; };
    Stage(context,
          StageRowsArgs{{slab(x.heads()), matrices.table, context.rounds, staged}, x.Rows(first, rows)});
    Tiling(context, slab(out.heads()), staged.planes, scratch)
        .Multiply({{matrices.table, staged, out.Rows(first, rows)}}, nullptr,
                  /*shares_inputs=*/x.heads() == 1);
  }
}

void CudaDevice::Linear(Tensor x, const Matrix& weights, Tensor out) {
  MultiplyHeads(context_, x, Matrices(context_, weights), out, context_.Scratch());
}

void CudaDevice::LinearPerHead(Tensor x, DeviceSpan<Matrix> weights, Tensor out) {
  MultiplyHeads(context_, x, Matrices(context_, weights), out, context_.Scratch());
}

void CudaDevice::DenseFfn(Tensor x, const Ffn& ffn, Tensor out) {
  const FfnPlan plan(context_, {&ffn, 1}, nullptr);
  const int most_rows = plan.EntriesPerSlab(x.rows());
  for (int first = 0; first < x.rows(); first += most_rows) {
    const int rows = std::min(most_rows, x.rows() - first);
    plan.Run({nullptr, 1, rows, {0, rows}}, {.source = x.Rows(first, rows)}, nullptr, out.Rows(first, rows));
  }
}

// Only the GPU knows how many entries there are, so slabs are launched for the largest possible number.
void CudaDevice::GroupedFfn(std::span<const Tensor> inputs, const RowGroups& groups, DeviceSpan<Ffn> ffns,
                            Tensor out, const DenseRows& dense) {
  if (dense.ffn != nullptr) DenseFfn(dense.x, *dense.ffn, dense.out);
  const int entries = Count(groups.sources);
  if (ffns.empty() || entries == 0) return;
  const FfnPlan plan(context_, context_.OnHost(ffns), ffns.address());
  const StageRowsArgs rows{
      .source = inputs.front(), .tensors = context_.OnGpu(inputs), .refs = groups.sources.address()};
  const int most = plan.EntriesPerSlab(entries);
  for (int first = 0; first < entries; first += most) {
    plan.Run({groups.offsets.address(), Count(ffns), 0, {first, std::min(most, entries - first)}}, rows,
             groups.targets.address(), out);
  }
}

}  // namespace moiety::cuda
