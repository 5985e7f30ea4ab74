#include "checkpoint/weight_loader.h"

#include <algorithm>
#include <cstring>
#include <numeric>

namespace moiety {
namespace {

// The type of the rows that PackPanel takes for a layout.
DType RowType(const MatrixLayout& layout) { return layout.dtype == DType::kI8 ? DType::kF32 : layout.dtype; }

int ScalesPerRow(const MatrixLayout& layout) {
  return layout.dtype == DType::kF8E4M3 ? CeilDiv(layout.cols, layout.group_cols) : 0;
}

void ReadAs(DType dtype, const StoredRows& source, int first, int count, std::byte* values, float* scales) {
  if (dtype == source.dtype()) return source.Read(first, count, values, scales);
  source.ReadWidened(first, count, reinterpret_cast<float*>(values));
}

}  // namespace

WeightLoader::WeightLoader(Checkpoint& checkpoint, Quantization quantization)
    : checkpoint_(checkpoint), quantization_(quantization) {}

WeightLoader::WeightLoader(Checkpoint& checkpoint, Quantization quantization, const Destination& destination,
                           DeviceBytes memory)
    : checkpoint_(checkpoint), quantization_(quantization), destination_(destination), arena_(memory) {}

int WeightLoader::granule() const {
  const int groups = quantization_ == Quantization::kInt8 ? kInt8GroupCols : kPanelRows;
  const std::optional<ScaleBlock>& block = checkpoint_.fp8_block();
  return block ? std::lcm(groups, block->cols) : groups;
}

Matrix WeightLoader::Pack(const MatrixLayout& layout, RowReader read) {
  const Matrix matrix{layout, arena_.Take<std::byte>(layout.bytes())};
  if (!loading() || matrix.data.empty()) return matrix;
  destination_.pool->ParallelFor(layout.panels(), [&](int panel, int) {
    // A panel at a time, so that a weight is read, converted and packed while it is in cache.
    thread_local std::vector<std::byte> values;
    thread_local std::vector<float> scales;
    thread_local std::vector<std::byte> packed;
    const std::int64_t row_bytes = layout.cols * SizeOf(RowType(layout));
    const int count = std::min(kPanelRows, layout.rows - panel * kPanelRows);
    values.resize(kPanelRows * row_bytes);
    std::fill(values.begin() + count * row_bytes, values.end(), std::byte{0});
    scales.assign(kPanelRows * ScalesPerRow(layout), 0);
    packed.resize(layout.panel_bytes());

    read(panel * kPanelRows, count, values.data(), scales.data());
    PackPanel(layout, values.data(), scales.data(), packed.data());
    destination_.device->Upload(packed.data(),
                                matrix.data.Slice(panel * layout.panel_bytes(), layout.panel_bytes()));
    *destination_.loaded += layout.panel_bytes();
  });
  return matrix;
}

Matrix WeightLoader::Load(const std::vector<RowsOf>& parts, Quantization quantization) {
  std::vector<StoredRows> sources;
  sources.reserve(parts.size());
  for (const RowsOf& part : parts) sources.emplace_back(checkpoint_, part);

  MatrixLayout layout{sources[0].dtype(), 0, sources[0].cols(), sources[0].group_cols()};
  for (const StoredRows& source : sources) {
    layout.rows += source.rows();
    if (source.dtype() != layout.dtype) layout.dtype = DType::kF32;  // The one type that holds them all.
  }
  if (quantization == Quantization::kInt8) layout.dtype = DType::kI8;
  parameters_ += std::int64_t{layout.rows} * layout.cols;

  return Pack(layout, [&](int first, int count, std::byte* values, float* scales) {
    for (const StoredRows& source : sources) {
      const int rows = std::min(count, source.rows() - first);
      if (rows > 0) {
        ReadAs(RowType(layout), source, first, rows, values, scales);
        values += SizeOf(RowType(layout)) * rows * layout.cols;
        scales += rows * ScalesPerRow(layout);
        count -= rows;
      }
      first = std::max(0, first - source.rows());
    }
  });
}

Matrix WeightLoader::LoadTransposed(const RowsOf& rows) {
  const StoredRows source(checkpoint_, rows);
  const MatrixLayout layout{quantization_ == Quantization::kInt8 ? DType::kI8 : source.dtype(), source.cols(),
                            source.rows(), source.group_rows()};
  const std::int64_t size = SizeOf(RowType(layout));
  std::vector<std::byte> stored;
  std::vector<float> stored_scales;
  if (loading()) {
    stored.resize(size * source.rows() * source.cols());
    stored_scales.resize(source.rows() * source.groups());
    ReadAs(RowType(layout), source, 0, source.rows(), stored.data(), stored_scales.data());
  }
  return Pack(layout, [&](int first, int count, std::byte* values, float* scales) {
    for (int row = first; row < first + count; ++row) {
      for (int col = 0; col < layout.cols; ++col, values += size) {
        std::memcpy(values, &stored[(col * layout.rows + row) * size], size);
      }
      for (int group = 0; group < ScalesPerRow(layout); ++group) {
        *scales++ = stored_scales[group * layout.group_cols * source.groups() + row / source.group_cols()];
      }
    }
  });
}

Tensor WeightLoader::LoadVectors(const std::vector<VectorPart>& parts) {
  std::vector<float> values;
  for (const auto& [name, size, range] : parts) {
    const StoredTensor tensor = checkpoint_.Require(name, {size}, Checkpoint::Accept::kFloats);
    values.resize(values.size() + range.count);
    if (loading()) tensor.ReadWidened(range.first, range.count, &values[values.size() - range.count]);
  }
  parameters_ += Count(values);
  const Tensor row = arena_.TakeTensor(DType::kF32, 1, Count(values));
  if (loading()) destination_.device->Upload(values.data(), row);
  return row;
}

}  // namespace moiety
