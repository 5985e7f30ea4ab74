// Matrix products: how they are cut into slabs and tasks.

#include <algorithm>

#include "ops/cpu/cpu_device.h"

namespace moiety::cpu {
namespace {

// A task's outputs are one quantisation group, so an FFN task can quantise what it produces. Its weights
// stay in L2 while its rows pass over them.
constexpr int kTaskOutputs = kInt8GroupCols;
constexpr int kTaskPanels = kTaskOutputs / kPanelRows;
constexpr int kTaskRows = 96;

// Consecutive staged rows that go through the same weights.
struct RowBlock {
  int group;
  int first;
  int rows;
};

struct Task {
  RowBlock block;
  int first_output;
  int outputs;
  Arena scratch;
};

// Runs body(task) over every block and every strip of `outputs`, in one parallel loop.
template <class Body>
void ForEachTask(const Context& context, std::span<const RowBlock> blocks, int outputs, const Body& body) {
  const int strips = CeilDiv(outputs, kTaskOutputs);
  context.pool.ParallelFor(Count(blocks) * strips, [&](int index, int thread) {
    const int first = index % strips * kTaskOutputs;
    Task task{blocks[index / strips], first, std::min(kTaskOutputs, outputs - first),
              context.ThreadScratch(thread)};
    body(task);
  });
}

FloatRows Multiply(const Context& context, StagedRows x, const Matrix& weights, Task& task) {
  const FloatRows out{task.scratch.Take<float>(kTaskRows * kTaskOutputs).address(), kTaskOutputs};
  const int first_panel = task.first_output / kPanelRows;
  context.gemm.multiply(x.From(task.block.first), task.block.rows, weights, first_panel,
                        std::min(kTaskPanels, weights.panels() - first_panel), out);
  return out;
}

// Work is a list of entries sorted by group, where entry i reads one row and writes one. This calls
// body(first_entry, entries, blocks, scratch) for slabs of entries whose staged rows fit the scratch.
template <class GroupEnd, class Body>
void ForEachSlab(const Context& context, int groups, const GroupEnd& end_of_group,
                 std::int64_t bytes_per_entry, const Body& body) {
  const int total = end_of_group(groups - 1);
  constexpr std::int64_t kAlignmentSlack = 1024;
  const auto capacity = static_cast<int>((Context::kSharedScratchBytes - kAlignmentSlack) /
                                         (bytes_per_entry + sizeof(RowBlock)));
  for (int first = 0, group = 0; first < total; first += capacity) {
    const int entries = std::min(capacity, total - first);
    Arena scratch = context.SharedScratch();
    RowBlock* blocks = scratch.Take<RowBlock>(entries).address();
    std::size_t count = 0;
    for (int row = 0; row < entries;) {
      while (end_of_group(group) <= first + row) ++group;
      const int left = std::min(end_of_group(group) - first, entries) - row;
      const int rows = CeilDiv(left, CeilDiv(left, kTaskRows));
      blocks[count++] = {group, row, rows};
      row += rows;
    }
    body(first, entries, std::span<const RowBlock>(blocks, count), scratch);
  }
}

// Head h is group h, and its entries are the rows.
void MultiplyHeads(const Context& context, Tensor x, const Matrix* weights, Tensor out) {
  const int rows = x.rows();
  const auto end_of_head = [&](int head) { return (head + 1) * rows; };
  const auto run_slab = [&](int first, int entries, std::span<const RowBlock> blocks, Arena& scratch) {
    const StagedRows staged = context.TakeStaged(scratch, entries, weights[0]);
    context.ForEachRow(entries, x.cols(), [&](int i) {
      const std::byte* source = x.address((first + i) % rows, (first + i) / rows);
      context.row.stage(source, DType::kF32, x.cols(), staged.quantized, staged.At(i));
    });
    ForEachTask(context, blocks, out.cols(), [&](Task& task) {
      const FloatRows products = Multiply(context, staged, weights[task.block.group], task);
      for (int r = 0; r < task.block.rows; ++r) {
        auto* target = out.address<float>((first + task.block.first + r) % rows, task.block.group);
        std::copy_n(products[r], task.outputs, target + task.first_output);
      }
    });
  };
  ForEachSlab(context, x.heads(), end_of_head, context.StagedStride(weights[0]), run_slab);
}

// Entries' rows, for dense and for routed FFNs.
struct FfnRows {
  FunctionRef<int(int group)> end_of_group;
  FunctionRef<const std::byte*(int entry)> source;
  DType source_dtype;
  FunctionRef<int(int entry)> target;
};

void RunFfns(const Context& context, std::span<const Ffn> ffns, const FfnRows& rows, Tensor out) {
  if (ffns.empty() || rows.end_of_group(Count(ffns) - 1) == 0) return;
  const Ffn& shape = *std::ranges::max_element(ffns, {}, [](const Ffn& ffn) { return ffn.gate.rows; });
  const auto run_slab = [&](int first, int entries, std::span<const RowBlock> blocks, Arena& scratch) {
    const StagedRows inputs = context.TakeStaged(scratch, entries, shape.gate);
    const StagedRows hidden = context.TakeStaged(scratch, entries, shape.down);
    context.ForEachRow(entries, shape.gate.cols, [&](int i) {
      context.row.stage(rows.source(first + i), rows.source_dtype, shape.gate.cols, inputs.quantized,
                        inputs.At(i));
    });
    ForEachTask(context, blocks, shape.gate.rows, [&](Task& task) {
      const Ffn& ffn = ffns[task.block.group];
      task.outputs = std::min(task.outputs, ffn.gate.rows - task.first_output);
      if (task.outputs <= 0) return;
      const FloatRows gate = Multiply(context, inputs, ffn.gate, task);
      const FloatRows up = Multiply(context, inputs, ffn.up, task);
      for (int r = 0; r < task.block.rows; ++r) {
        context.row.swiglu(gate[r], up[r], task.outputs);
        context.row.stage(gate[r], DType::kF32, task.outputs, hidden.quantized,
                          hidden.At(task.block.first + r, task.first_output));
      }
    });
    ForEachTask(context, blocks, shape.down.rows, [&](Task& task) {
      const FloatRows products = Multiply(context, hidden, ffns[task.block.group].down, task);
      const Tensor strip = out.Cols(task.first_output, task.outputs);
      for (int r = 0; r < task.block.rows; ++r) {
        context.row.narrow(products[r], task.outputs, out.dtype(),
                           strip.address(rows.target(first + task.block.first + r)));
      }
    });
  };
  ForEachSlab(context, Count(ffns), rows.end_of_group,
              context.StagedStride(shape.gate) + context.StagedStride(shape.down), run_slab);
}

}  // namespace

void CpuDevice::Linear(Tensor x, const Matrix& weights, Tensor out) {
  MultiplyHeads(context_, x, &weights, out);
}

void CpuDevice::LinearPerHead(Tensor x, DeviceSpan<Matrix> weights, Tensor out) {
  MultiplyHeads(context_, x, weights.address(), out);
}

void CpuDevice::DenseFfn(Tensor x, const Ffn& ffn, Tensor out) {
  if (ffn.gate.rows == 0) {
    for (int r = 0; r < out.rows(); ++r) std::fill_n(out.address<float>(r), out.cols(), 0.0F);
    return;
  }
  const auto end_of_group = [&](int) { return x.rows(); };
  const auto source = [&](int entry) { return x.address(entry); };
  const auto target = [](int entry) { return entry; };
  RunFfns(context_, {&ffn, 1}, {end_of_group, source, x.dtype(), target}, out);
}

void CpuDevice::GroupedFfn(std::span<const Tensor> inputs, const RowGroups& groups, DeviceSpan<Ffn> ffns,
                           Tensor out) {
  const auto end_of_group = [&](int group) { return groups.offsets.address()[group + 1]; };
  const auto source = [&](int entry) {
    const RowRef ref = groups.sources.address()[entry];
    return inputs[ref.tensor].address(ref.row);
  };
  const auto target = [&](int entry) { return groups.targets.address()[entry]; };
  RunFfns(context_, std::span(ffns.address(), ffns.size()),
          {end_of_group, source, inputs.front().dtype(), target}, out);
}

}  // namespace moiety::cpu
