// Linear layers and FFNs: how their GEMMs are cut into slabs and tasks.

#include <algorithm>

#include "ops/cpu/cpu_device.h"

namespace moiety::cpu {
namespace {

// A task multiplies a block of rows with a strip of outputs. Its weights stay in L2 while its rows pass over
// them.
constexpr int kBlockRows = 96;
constexpr int kStagedRowsPerTask = 12;

// Returns the one row that an entry reads or writes.
using RowOf = FunctionRef<Tensor(int entry)>;

// An operation's work: a list of entries sorted by group (head or expert). The entries of a group go through
// the same weights.
class Groups {
 public:
  Groups(int count, FunctionRef<int(int group)> end_of) : count_(count), end_of_(end_of) {
    for (int group = 0; group < count; ++group) tallest_ = std::max(tallest_, SizeOf(group));
  }

  int count() const { return count_; }
  int entries() const { return count_ == 0 ? 0 : end_of_(count_ - 1); }
  int tallest() const { return tallest_; }
  int EndOf(int group) const { return end_of_(group); }
  int SizeOf(int group) const { return end_of_(group) - (group == 0 ? 0 : end_of_(group - 1)); }

  // Returns whether each thread stages the rows that it needs, which for so few is quicker than a loop of
  // their own.
  bool stage_per_thread() const { return tallest_ <= kStagedRowsPerTask; }

 private:
  int count_;
  FunctionRef<int(int group)> end_of_;
  int tallest_ = 0;
};

// Consecutive entries of one group.
struct RowBlock {
  int group;
  Range entries;
  Range tasks;  // In the current loop.
};

// A range of entries whose intermediate rows fit the shared scratch at one time.
struct Slab {
  const Groups& groups;
  Range entries;
  std::span<RowBlock> blocks;
  Arena scratch;
};

// Cuts the entries into slabs, and each slab into blocks, and calls body(slab) for one slab after another.
template <class Body>
void ForEachSlab(const Context& context, const Groups& groups, std::int64_t bytes_per_entry,
                 const Body& body) {
  const std::int64_t slack = 1024 + 4 * context.pool.threads();  // For alignment, and GemmInputs' flags.
  const auto capacity =
      static_cast<int>((Context::kSharedScratchBytes - slack) / (bytes_per_entry + sizeof(RowBlock)));
  for (int first = 0, group = 0; first < groups.entries(); first += capacity) {
    const Range entries{first, std::min(capacity, groups.entries() - first)};
    Arena scratch = context.SharedScratch();
    RowBlock* blocks = scratch.Take<RowBlock>(entries.count).address();
    std::size_t count = 0;
    for (int entry = first; entry < entries.end();) {
      while (groups.EndOf(group) <= entry) ++group;
      const int left = std::min(groups.EndOf(group), entries.end()) - entry;
      const int rows = std::min(left, RoundUp(CeilDiv(left, CeilDiv(left, kBlockRows)), kStagedRowsPerTask));
      blocks[count++] = {group, {entry, rows}, {}};
      entry += rows;
    }
    Slab slab{groups, entries, {blocks, count}, scratch};
    body(slab);
  }
}

// Runs body(block, a part, thread) in one parallel loop. A block's `size_of` things are cut into parts of
// `size`.
template <class SizeOfBlock, class Body>
void ForEachPart(const Context& context, Slab& slab, const SizeOfBlock& size_of, int size, std::int64_t bytes,
                 const Body& body) {
  int tasks = 0;
  for (RowBlock& block : slab.blocks) {
    block.tasks = {tasks, CeilDiv(size_of(block), size)};
    tasks = block.tasks.end();
  }
  context.pool.Run({tasks, bytes}, [&](int task, int thread) {
    const RowBlock& block = OwnerOfTask(slab.blocks, task);
    const int first = (task - block.tasks.first) * size;
    body(block, Range{first, std::min(size, size_of(block) - first)}, thread);
  });
}

// Runs body(block, some of its rows, thread) over all rows, unless the threads stage their own.
template <class Body>
void ForEachRunToStage(const Context& context, Slab& slab, const Body& body) {
  if (slab.groups.stage_per_thread()) return;
  const auto rows_of = [](const RowBlock& block) { return block.entries.count; };
  ForEachPart(context, slab, rows_of, kStagedRowsPerTask, 0, body);
}

using WeightsOf = FunctionRef<const Matrix&(int group)>;

// Returns the panel at which the task after this one begins, since a thread takes its tasks in order.
const std::byte* NextStrip(const Slab& slab, const RowBlock& block, Range outputs, WeightsOf weights_of) {
  const Matrix& weights = weights_of(block.group);
  if (outputs.end() < weights.rows) return PanelOf(weights, outputs.end());
  return &block == &slab.blocks.back() ? nullptr : PanelOf(weights_of((&block)[1].group), 0);
}

// The shape of a loop over strips.
struct Strips {
  WeightsOf weights_of;
  int matrices = 1;  // How many of that size a task reads.
  int granule = 1;   // What the strips' width must be a multiple of.
};

// Runs body(block, outputs, thread) over every block and every strip of its weights' outputs.
template <class Body>
void ForEachStrip(const Context& context, Slab& slab, const Strips& strips, const Body& body) {
  const auto outputs_of = [&](const RowBlock& block) { return strips.weights_of(block.group).rows; };
  std::int64_t outputs = 0;
  std::int64_t bytes = 0;
  for (const RowBlock& block : slab.blocks) {
    outputs += outputs_of(block);
    bytes += strips.matrices * strips.weights_of(block.group).data.size();
  }
  int width = kStripOutputs;
  while (width > NarrowestStrip(slab.groups.tallest()) && outputs / width < context.enough_tasks())
    width /= 2;
  ForEachPart(context, slab, outputs_of, std::max(width, strips.granule), bytes, body);
}

bool HaveSameKernel(const Matrix& first, const Matrix& second) {
  return first.MatrixLayout::operator==(second) && first.rounding == second.rounding;
}

// A block's staged rows, and the kernel of the weights that they were staged for.
struct StagedBlock {
  // Returns the products with some outputs of those weights, or of any that stage alike.
  FloatRows Multiply(const Context& context, const Matrix& by, Range outputs, const std::byte* next_weights,
                     Arena& scratch) const {
    const int stride = RoundUp(outputs.count, kStripOutputs);
    const FloatRows out{scratch.Take<float>(rows.rows * stride).address(), stride};
    context.Multiply(HaveSameKernel(by, *weights) ? product : context.ProductFor(by), rows, by, outputs, out,
                     next_weights);
    return out;
  }

  const RowBlock* block;
  const Matrix* weights;
  Product product;
  StagedRows rows;
};

// The inputs of one GEMM over a slab. Tall groups are staged beforehand, in the shared scratch. Short ones
// are staged by each thread in its own, and stay there while its next tasks have the same rows.
class GemmInputs {
 public:
  GemmInputs(const Context& context, Slab& slab, std::int64_t row_bytes, RowOf source)
      : context_(context), slab_(slab), row_bytes_(row_bytes), source_(source) {
    if (slab.groups.stage_per_thread()) {
      holds_block_ = slab.scratch.Take<bool>(context.pool.threads()).address();
      std::fill_n(holds_block_, context.pool.threads(), false);
    } else {
      shared_ = slab.scratch.Take<std::byte>(slab.entries.count * row_bytes).address();
    }
  }

  // The part of a thread's scratch in which it holds a short block.
  struct ThreadBuffer {
    int thread;
    StagedBlock* held;
    std::byte* data;
  };

  // Every task of a loop must take its buffers first, so that it finds what the one before has left.
  ThreadBuffer TakeBuffer(int thread, Arena& scratch) const {
    const int rows = holds_block_ == nullptr ? 0 : slab_.groups.tallest();
    return {thread, scratch.Take<StagedBlock>(1).address(),
            scratch.Take<std::byte>(rows * row_bytes_).address()};
  }

  // Stages some rows of a tall block.
  void Stage(const RowBlock& block, Range rows, const Matrix& weights, int thread) const {
    StageRows(Shared(block, weights), rows, context_.ThreadScratch(thread));
  }

  // Returns a block, staged for `weights`.
  StagedBlock Of(const RowBlock& block, const Matrix& weights, const ThreadBuffer& buffer,
                 const Arena& scratch) const {
    if (holds_block_ == nullptr) return Shared(block, weights);
    StagedBlock& held = *buffer.held;
    const bool holds = holds_block_[buffer.thread];
    if (holds && held.block == &block) return held;
    const bool is_staged =
        holds && HaveSameRows(*held.block, block) && context_.StagesAlike(*held.weights, weights);
    const Product product = context_.ProductFor(weights);
    held = {&block, &weights, product, {buffer.data, block.entries.count, product.form}};
    if (!is_staged) StageRows(held, {0, block.entries.count}, scratch);
    if (!holds) holds_block_[buffer.thread] = true;
    return held;
  }

  // Returns where a tall block is staged.
  StagedBlock Shared(const RowBlock& block, const Matrix& weights) const {
    const Product product = context_.ProductFor(weights);
    std::byte* data = shared_ + (block.entries.first - slab_.entries.first) * row_bytes_;
    return {&block, &weights, product, {data, block.entries.count, product.form}};
  }

 private:
  bool HaveSameRows(const RowBlock& first, const RowBlock& second) const {
    if (first.entries.count != second.entries.count) return false;
    for (int i = 0; i < first.entries.count; ++i) {
      if (source_(first.entries.first + i).address() != source_(second.entries.first + i).address())
        return false;
    }
    return true;
  }

  void StageRows(const StagedBlock& staged, Range rows, const Arena& scratch) const {
    staged.rows.ForEachRow(rows, [&](int row, StagedRow target) {
      const Tensor source = source_(staged.block->entries.first + row);
      context_.Stage(source.address(), source.dtype(), source.cols(), *staged.weights, staged.rows.form,
                     target, scratch);
    });
  }

  const Context& context_;
  const Slab& slab_;
  std::int64_t row_bytes_;
  RowOf source_;
  std::byte* shared_ = nullptr;
  bool* holds_block_ = nullptr;  // By thread.
};

// Multiplies every block by its group's weights, and writes the results.
void MultiplyInto(const Context& context, Slab& slab, const GemmInputs& inputs, WeightsOf weights_of,
                  RowOf target) {
  ForEachStrip(context, slab, {weights_of}, [&](const RowBlock& block, Range outputs, int thread) {
    Arena scratch = context.ThreadScratch(thread);
    const Matrix& weights = weights_of(block.group);
    const GemmInputs::ThreadBuffer buffer = inputs.TakeBuffer(thread, scratch);
    const StagedBlock staged = inputs.Of(block, weights, buffer, scratch);
    // The targets are scattered, and their stores would miss the cache one after another.
    std::byte* targets[kBlockRows];
    DType dtype = DType::kF32;
    for (int r = 0; r < block.entries.count; ++r) {
      const Tensor row = target(block.entries.first + r);
      dtype = row.dtype();
      targets[r] = row.address() + outputs.first * SizeOf(dtype);
      PrefetchBytes(targets[r], outputs.count * SizeOf(dtype));
    }
    const FloatRows products =
        staged.Multiply(context, weights, outputs, NextStrip(slab, block, outputs, weights_of), scratch);
    for (int r = 0; r < block.entries.count; ++r)
      context.row.narrow(products[r], outputs.count, dtype, targets[r]);
  });
}

// Multiplies head h of `x` by weights[h]. Each head is a group, with an entry for each row.
void MultiplyHeads(const Context& context, Tensor x, std::span<const Matrix> weights, Tensor out) {
  const int rows = x.rows();
  const auto end_of_head = [&](int head) { return (head + 1) * rows; };
  const auto weights_of = [&](int head) -> const Matrix& { return weights[head]; };
  const auto rows_of = [rows](const Tensor& tensor) {
    return [rows, &tensor](int entry) {
      return Tensor(tensor.address(entry % rows, entry / rows), tensor.dtype(), 1, tensor.cols());
    };
  };
  std::int64_t row_bytes = 0;
  for (int head = 0; head < Count(weights); ++head) {
    if (head == 0 || !HaveSameKernel(weights[head], weights[0]))
      row_bytes = std::max(row_bytes, context.ProductFor(weights[head]).form.row_bytes());
  }
  const auto source = rows_of(x);
  ForEachSlab(context, {x.heads(), end_of_head}, row_bytes, [&](Slab& slab) {
    const GemmInputs inputs(context, slab, row_bytes, source);
    ForEachRunToStage(context, slab, [&](const RowBlock& block, Range run, int thread) {
      inputs.Stage(block, run, weights[block.group], thread);
    });
    MultiplyInto(context, slab, inputs, weights_of, rows_of(out));
  });
}

// One call of some FFNs, each with a group of entries. One parallel loop runs the gate and up GEMMs with the
// activation, and another the down GEMM. Tall groups have a loop before those, which stages their inputs.
class FfnRun {
 public:
  FfnRun(const Context& context, const Groups& groups, FunctionRef<const Ffn&(int group)> ffn_of)
      : context_(context), groups_(groups), ffn_of_(ffn_of) {
    for (int group = 0; group < groups.count(); ++group) {
      if (groups.SizeOf(group) == 0) continue;
      const Ffn& ffn = ffn_of(group);
      const auto fit = [&](std::int64_t& bytes, const Matrix& weights) {
        bytes = std::max(bytes, context.ProductFor(weights).form.row_bytes());
      };
      fit(up_bytes_, ffn.up);
      fit(down_bytes_, ffn.down);
      if (StagesGateApart(ffn)) fit(gate_bytes_, ffn.gate);
      is_gated_ |= ffn.gate.rows > 0;
      if (groups.stage_per_thread()) {
        hidden_cols_ = std::max(hidden_cols_, RoundUp(ffn.up.rows, kPanelRows));
      } else {
        granule_ = std::max(granule_, context.StripFor(ffn.down));
      }
    }
  }

  void Run(RowOf source, RowOf target) const {
    const std::int64_t entry_bytes = groups_.stage_per_thread() ? RowBytes(DType::kF32, hidden_cols_)
                                                                : gate_bytes_ + up_bytes_ + down_bytes_;
    ForEachSlab(context_, groups_, entry_bytes, [&](Slab& slab) { RunSlab(slab, source, target); });
  }

 private:
  // Returns whether `gate` needs staged inputs of its own, and cannot share those of `up`.
  bool StagesGateApart(const Ffn& ffn) const {
    return ffn.gate.rows > 0 && !context_.StagesAlike(ffn.gate, ffn.up);
  }

  void RunSlab(Slab& slab, RowOf source, RowOf target) const {
    // Short groups leave their activations here as they are, so that a strip may be part of a quantisation
    // group.
    const Tensor hidden = slab.scratch.TakeFloats(slab.entries.count, hidden_cols_);
    const auto hidden_of = [&](int entry) { return hidden.Rows(entry - slab.entries.first, 1); };
    const GemmInputs to_gate(context_, slab, gate_bytes_, source);
    const GemmInputs to_up(context_, slab, up_bytes_, source);
    const GemmInputs to_down(context_, slab, down_bytes_, hidden_of);
    ForEachRunToStage(context_, slab, [&](const RowBlock& block, Range run, int thread) {
      const Ffn& ffn = ffn_of_(block.group);
      to_up.Stage(block, run, ffn.up, thread);
      if (StagesGateApart(ffn)) to_gate.Stage(block, run, ffn.gate, thread);
    });

    const auto up_of = [&](int group) -> const Matrix& { return ffn_of_(group).up; };
    ForEachStrip(context_, slab, {up_of, is_gated_ ? 2 : 1, granule_},
                 [&](const RowBlock& block, Range outputs, int thread) {
                   const Ffn& ffn = ffn_of_(block.group);
                   Arena scratch = context_.ThreadScratch(thread);
                   const FloatRows activations =
                       Activate(slab, to_gate, to_up, block, outputs, thread, scratch);
                   if (groups_.stage_per_thread()) {
                     for (int r = 0; r < block.entries.count; ++r)
                       std::copy_n(activations[r], outputs.count,
                                   hidden_of(block.entries.first + r).address<float>() + outputs.first);
                     return;
                   }
                   const StagedRows staged = to_down.Shared(block, ffn.down).rows;
                   staged.ForEachRow({0, staged.rows}, [&](int r, StagedRow row) {
                     context_.StageInPlace(activations[r], outputs, ffn.down, staged.form, row);
                   });
                 });
    MultiplyInto(
        context_, slab, to_down, [&](int group) -> const Matrix& { return ffn_of_(group).down; }, target);
  }

  // Computes a strip of gate, up and the activation.
  FloatRows Activate(const Slab& slab, const GemmInputs& to_gate, const GemmInputs& to_up,
                     const RowBlock& block, Range outputs, int thread, Arena& scratch) const {
    const Ffn& ffn = ffn_of_(block.group);
    const GemmInputs::ThreadBuffer up_buffer = to_up.TakeBuffer(thread, scratch);
    const GemmInputs::ThreadBuffer gate_buffer = to_gate.TakeBuffer(thread, scratch);
    const StagedBlock for_up = to_up.Of(block, ffn.up, up_buffer, scratch);
    const StagedBlock for_gate =
        gate_bytes_ > 0 && StagesGateApart(ffn) ? to_gate.Of(block, ffn.gate, gate_buffer, scratch) : for_up;
    const FloatRows gate = ffn.gate.rows > 0 ? for_gate.Multiply(context_, ffn.gate, outputs,
                                                                 PanelOf(ffn.up, outputs.first), scratch)
                                             : FloatRows();
    const auto first_of = [&](int group) -> const Matrix& {
      const Ffn& each = ffn_of_(group);
      return each.gate.rows > 0 ? each.gate : each.up;
    };
    const FloatRows up =
        for_up.Multiply(context_, ffn.up, outputs, NextStrip(slab, block, outputs, first_of), scratch);
    for (int r = 0; r < block.entries.count; ++r)
      context_.row.activate(ffn.activation, gate[r], up[r], outputs.count);
    return up;
  }

  const Context& context_;
  const Groups& groups_;
  FunctionRef<const Ffn&(int group)> ffn_of_;
  // Maxima over the FFNs that have rows to compute.
  std::int64_t gate_bytes_ = 0;
  std::int64_t up_bytes_ = 0;
  std::int64_t down_bytes_ = 0;
  int hidden_cols_ = 0;
  int granule_ = 1;
  bool is_gated_ = false;
};

}  // namespace

void CpuDevice::Linear(Tensor x, const Matrix& weights, Tensor out) {
  MultiplyHeads(context_, x, {&weights, 1}, out);
}

void CpuDevice::LinearPerHead(Tensor x, DeviceSpan<Matrix> weights, Tensor out) {
  MultiplyHeads(context_, x, std::span(weights.address(), weights.size()), out);
}

void CpuDevice::DenseFfn(Tensor x, const Ffn& ffn, Tensor out) { GroupedFfn({}, {}, {}, {}, {&ffn, x, out}); }

// The dense FFN is one more group, after the experts.
void CpuDevice::GroupedFfn(std::span<const Tensor> inputs, const RowGroups& groups, DeviceSpan<Ffn> ffns,
                           Tensor out, const DenseRows& dense) {
  const int experts = Count(ffns);
  const int routed = experts == 0 ? 0 : groups.offsets.address()[experts];
  const auto end_of_group = [&](int group) {
    return group < experts ? groups.offsets.address()[group + 1] : routed + dense.x.rows();
  };
  const auto ffn_of = [&](int group) -> const Ffn& {
    return group < experts ? ffns.address()[group] : *dense.ffn;
  };
  const auto source = [&](int entry) {
    if (entry >= routed) return dense.x.Rows(entry - routed, 1);
    const RowRef ref = groups.sources.address()[entry];
    return inputs[ref.tensor].Rows(ref.row, 1);
  };
  const auto target = [&](int entry) {
    return entry < routed ? out.Rows(groups.targets.address()[entry], 1) : dense.out.Rows(entry - routed, 1);
  };
  const Groups all(experts + (dense.ffn == nullptr ? 0 : 1), end_of_group);
  FfnRun(context_, all, ffn_of).Run(source, target);
}

}  // namespace moiety::cpu
