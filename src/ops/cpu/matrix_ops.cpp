// Linear layers and FFNs: how their GEMMs are cut into slabs and tasks.

#include <algorithm>

#include "ops/cpu/cpu_device.h"

namespace moiety::cpu {
namespace {

// A task multiplies a block of rows with a strip of outputs. Its weights stay in L2 while its rows pass over
// them.
constexpr int kBlockRows = 96;
constexpr int kStagedRowsPerTask = 12;

// A block of consecutive entries that go through the same weights. An operation's work is a list of entries
// sorted by group (head or expert), where each entry reads one row and writes one.
struct RowBlock {
  int group;
  Range entries;
};

// A range of entries whose staged rows fit the shared scratch at one time.
struct Slab {
  Range entries;
  std::span<const RowBlock> blocks;
  Arena scratch;
};

// Cuts the entries into slabs, and each slab into blocks, and calls body(slab) for one slab after another.
template <class GroupEnd, class Body>
void ForEachSlab(const Context& context, int groups, const GroupEnd& end_of_group,
                 std::int64_t bytes_per_entry, const Body& body) {
  const int total = end_of_group(groups - 1);
  constexpr std::int64_t kAlignmentSlack = 1024;
  const auto capacity = static_cast<int>((Context::kSharedScratchBytes - kAlignmentSlack) /
                                         (bytes_per_entry + sizeof(RowBlock)));
  for (int first = 0, group = 0; first < total; first += capacity) {
    const Range entries{first, std::min(capacity, total - first)};
    Arena scratch = context.SharedScratch();
    RowBlock* blocks = scratch.Take<RowBlock>(entries.count).address();
    std::size_t count = 0;
    for (int entry = first; entry < entries.end();) {
      while (end_of_group(group) <= entry) ++group;
      const int left = std::min(end_of_group(group), entries.end()) - entry;
      const int rows = std::min(left, RoundUp(CeilDiv(left, CeilDiv(left, kBlockRows)), kStagedRowsPerTask));
      blocks[count++] = {group, {entry, rows}};
      entry += rows;
    }
    Slab slab{entries, {blocks, count}, scratch};
    body(slab);
  }
}

// A buffer for the staged inputs of one GEMM, with a row for each of a slab's entries.
class SlabInputs {
 public:
  SlabInputs(Slab& slab, std::int64_t row_bytes)
      : data_(slab.scratch.Take<std::byte>(slab.entries.count * row_bytes).address()),
        first_entry_(slab.entries.first),
        row_bytes_(row_bytes) {}

  StagedRows Of(const RowBlock& block, const Product& product) const {
    return {data_ + (block.entries.first - first_entry_) * row_bytes_, block.entries.count, product.form};
  }

 private:
  std::byte* data_;
  int first_entry_;
  std::int64_t row_bytes_;
};

// Runs body(block, some of its rows, scratch) over all rows. Uses several threads only when there are enough
// rows to pay for it.
template <class Body>
void ForEachRunOfRows(const Context& context, const Slab& slab, const Body& body) {
  if (slab.entries.count <= kStagedRowsPerTask) {
    for (const RowBlock& block : slab.blocks)
      body(block, Range{0, block.entries.count}, context.ThreadScratch(0));
    return;
  }
  int tallest = 0;
  for (const RowBlock& block : slab.blocks) tallest = std::max(tallest, block.entries.count);
  const int runs = CeilDiv(tallest, kStagedRowsPerTask);
  context.pool.ParallelFor(Count(slab.blocks) * runs, [&](int index, int thread) {
    body(slab.blocks[index / runs], Range{index % runs * kStagedRowsPerTask, kStagedRowsPerTask},
         context.ThreadScratch(thread));
  });
}

// Runs body(block, outputs, scratch) over every block and every strip, in one parallel loop.
template <class Body>
void ForEachStrip(const Context& context, const Slab& slab, int outputs, int strip, const Body& body) {
  const int strips = CeilDiv(outputs, strip);
  context.pool.ParallelFor(Count(slab.blocks) * strips, [&](int index, int thread) {
    const int first = index % strips * strip;
    body(slab.blocks[index / strips], Range{first, std::min(strip, outputs - first)},
         context.ThreadScratch(thread));
  });
}

FloatRows MultiplyBlock(const Context& context, const SlabInputs& inputs, const RowBlock& block,
                        const Matrix& weights, Range outputs, Arena& scratch) {
  const int stride = RoundUp(outputs.count, kStripOutputs);
  const FloatRows out{scratch.Take<float>(block.entries.count * stride).address(), stride};
  const Product product = context.ProductFor(weights);
  context.Multiply(product, inputs.Of(block, product), weights, outputs, out);
  return out;
}

// The input rows of an operation, looked up by entry.
struct SourceRows {
  FunctionRef<const std::byte*(int entry)> at;
  DType dtype;
  int cols;
};

void StageRun(const Context& context, const SourceRows& source, const RowBlock& block, Range rows,
              const Matrix& weights, const SlabInputs& inputs, const Arena& scratch) {
  const StagedRows staged = inputs.Of(block, context.ProductFor(weights));
  staged.ForEachRow(rows, [&](int row, StagedRow target) {
    context.Stage(source.at(block.entries.first + row), source.dtype, source.cols, weights, staged.form,
                  target, scratch);
  });
}

// Multiplies head h of `x` by weights[h]. Each head is a group, with an entry for each row.
void MultiplyHeads(const Context& context, Tensor x, std::span<const Matrix> weights, Tensor out) {
  const int rows = x.rows();
  const auto end_of_head = [&](int head) { return (head + 1) * rows; };
  const auto row_of = [&](int entry) { return x.address(entry % rows, entry / rows); };
  std::int64_t row_bytes = 0;
  for (const Matrix& head : weights)
    row_bytes = std::max(row_bytes, context.ProductFor(head).form.row_bytes());
  ForEachSlab(context, x.heads(), end_of_head, row_bytes, [&](Slab& slab) {
    const SlabInputs inputs(slab, row_bytes);
    ForEachRunOfRows(context, slab, [&](const RowBlock& block, Range run, const Arena& scratch) {
      StageRun(context, {row_of, x.dtype(), x.cols()}, block, run, weights[block.group], inputs, scratch);
    });
    ForEachStrip(context, slab, out.cols(), kStripOutputs,
                 [&](const RowBlock& block, Range outputs, Arena scratch) {
                   const FloatRows products =
                       MultiplyBlock(context, inputs, block, weights[block.group], outputs, scratch);
                   for (int r = 0; r < block.entries.count; ++r) {
                     auto* target = out.address<float>((block.entries.first + r) % rows, block.group);
                     std::copy_n(products[r], outputs.count, target + outputs.first);
                   }
                 });
  });
}

// One call of a dense or grouped FFN. It runs three parallel loops: staging the inputs; the gate and up GEMMs
// with the activation, which stages its own output; and the down GEMM.
class FfnRun {
 public:
  FfnRun(const Context& context, std::span<const Ffn> ffns, FunctionRef<int(int group)> end_of_group)
      : context_(context), ffns_(ffns), end_of_group_(end_of_group) {
    for (int group = 0; group < Count(ffns); ++group) {
      if (end_of_group(group) == (group == 0 ? 0 : end_of_group(group - 1))) continue;
      const Ffn& ffn = ffns[group];
      const auto fit = [&](std::int64_t& bytes, const Matrix& weights) {
        bytes = std::max(bytes, context.ProductFor(weights).form.row_bytes());
      };
      fit(up_bytes_, ffn.up);
      fit(down_bytes_, ffn.down);
      if (StagesGateApart(ffn)) fit(gate_bytes_, ffn.gate);
      width_ = std::max(width_, ffn.up.rows);
      strip_ = std::max(strip_, context.StripFor(ffn.down));
    }
  }

  void Run(const SourceRows& source, FunctionRef<int(int entry)> target, Tensor out) const {
    if (ffns_.empty()) return;
    ForEachSlab(
        context_, Count(ffns_), end_of_group_, gate_bytes_ + up_bytes_ + down_bytes_, [&](Slab& slab) {
          const Inputs inputs{{slab, gate_bytes_}, {slab, up_bytes_}, {slab, down_bytes_}};
          ForEachRunOfRows(context_, slab, [&](const RowBlock& block, Range run, const Arena& scratch) {
            const Ffn& ffn = ffns_[block.group];
            StageRun(context_, source, block, run, ffn.up, inputs.up, scratch);
            if (StagesGateApart(ffn)) StageRun(context_, source, block, run, ffn.gate, inputs.gate, scratch);
          });
          ForEachStrip(context_, slab, width_, strip_,
                       [&](const RowBlock& block, Range outputs, Arena scratch) {
                         Expand(inputs, block, outputs, scratch);
                       });
          ForEachStrip(context_, slab, out.cols(), kStripOutputs,
                       [&](const RowBlock& block, Range outputs, Arena scratch) {
                         const FloatRows products = MultiplyBlock(context_, inputs.down, block,
                                                                  ffns_[block.group].down, outputs, scratch);
                         const Tensor strip = out.Cols(outputs.first, outputs.count);
                         for (int r = 0; r < block.entries.count; ++r) {
                           context_.row.narrow(products[r], outputs.count, out.dtype(),
                                               strip.address(target(block.entries.first + r)));
                         }
                       });
        });
  }

 private:
  struct Inputs {
    SlabInputs gate;
    SlabInputs up;
    SlabInputs down;
  };

  // Returns whether `gate` needs staged inputs of its own, and cannot share those of `up`.
  bool StagesGateApart(const Ffn& ffn) const {
    return ffn.gate.rows > 0 && !context_.StagesAlike(ffn.gate, ffn.up);
  }

  // Computes a strip of gate, up and the activation, and stages the result for `down`.
  void Expand(const Inputs& inputs, const RowBlock& block, Range outputs, Arena& scratch) const {
    const Ffn& ffn = ffns_[block.group];
    outputs.count = std::min(outputs.count, ffn.up.rows - outputs.first);
    if (outputs.count <= 0) return;
    FloatRows gate;
    if (ffn.gate.rows > 0) {
      gate = MultiplyBlock(context_, StagesGateApart(ffn) ? inputs.gate : inputs.up, block, ffn.gate, outputs,
                           scratch);
    }
    const FloatRows up = MultiplyBlock(context_, inputs.up, block, ffn.up, outputs, scratch);
    const StagedRows hidden = inputs.down.Of(block, context_.ProductFor(ffn.down));
    hidden.ForEachRow({0, hidden.rows}, [&](int r, StagedRow target) {
      context_.row.activate(ffn.activation, gate[r], up[r], outputs.count);
      context_.StageInPlace(up[r], outputs, ffn.down, hidden.form, target);
    });
  }

  const Context& context_;
  std::span<const Ffn> ffns_;
  FunctionRef<int(int group)> end_of_group_;
  // Maxima over the FFNs that have rows to compute: the bytes of a staged row, the width, and the strip.
  std::int64_t gate_bytes_ = 0;
  std::int64_t up_bytes_ = 0;
  std::int64_t down_bytes_ = 0;
  int width_ = 0;
  int strip_ = kStripOutputs;
};

}  // namespace

void CpuDevice::Linear(Tensor x, const Matrix& weights, Tensor out) {
  MultiplyHeads(context_, x, {&weights, 1}, out);
}

void CpuDevice::LinearPerHead(Tensor x, DeviceSpan<Matrix> weights, Tensor out) {
  MultiplyHeads(context_, x, std::span(weights.address(), weights.size()), out);
}

void CpuDevice::DenseFfn(Tensor x, const Ffn& ffn, Tensor out) {
  const auto end_of_group = [&](int) { return x.rows(); };
  const auto source = [&](int entry) { return x.address(entry); };
  FfnRun(context_, {&ffn, 1}, end_of_group)
      .Run(
          {source, x.dtype(), x.cols()}, [](int entry) { return entry; }, out);
}

void CpuDevice::GroupedFfn(std::span<const Tensor> inputs, const RowGroups& groups, DeviceSpan<Ffn> ffns,
                           Tensor out) {
  const auto end_of_group = [&](int group) { return groups.offsets.address()[group + 1]; };
  const auto source = [&](int entry) {
    const RowRef ref = groups.sources.address()[entry];
    return inputs[ref.tensor].address(ref.row);
  };
  const auto target = [&](int entry) { return groups.targets.address()[entry]; };
  FfnRun(context_, std::span(ffns.address(), ffns.size()), end_of_group)
      .Run({source, inputs.front().dtype(), inputs.front().cols()}, target, out);
}

}  // namespace moiety::cpu
