#include "checkpoint/weight_loader.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <deque>
#include <numeric>

#include "base/checksum.h"
#include "base/error.h"

namespace moiety {

bool WeightLoader::HasMatrix(const std::string& name) const {
  const WeightSlice site{name};
  return Has(name) || Has(name + "_packed") || Has(site.Beside("qweight")) || Has(site.Beside("blocks"));
}

int WeightLoader::granule() const {
  int granule = options_.quantization ? QuantizedLayout(*options_.quantization).group_cols : kPanelRows;
  if (options_.fp8_activations) granule = kScaledCols;
  if (checkpoint_.quantization().has_blocks) granule = kMaxGroupCols;
  for (const QuantScheme::Rule& rule : checkpoint_.quantization().rules) {
    granule = std::max(granule, std::gcd(rule.format.group_cols, kMaxGroupCols));
  }
  return granule;
}

MatrixLayout WeightLoader::Part::Layout(InputRounding rounding) const {
  return rounded_to ? QuantizedLayout(*rounded_to, rounding).Sized(0, plan.span.count)
                    : LayoutAsStored(stored, plan);
}

Range WeightLoader::Part::RowSpan() const {
  // As unsigned, a row of -1 is the largest. That keeps the loop free of branches.
  auto first = static_cast<unsigned>(stored.rows);
  int end = 0;
  for (const int row : rows) {
    first = std::min(first, static_cast<unsigned>(row));
    end = std::max(end, row + 1);
  }
  return {static_cast<int>(first), std::max(0, end - static_cast<int>(first))};
}

WeightLoader::Part WeightLoader::Describe(const WeightSlice& rows, bool quantized, WeightRole role) {
  Part part{rows, StoredMatrix::Find(checkpoint_, rows)};
  for (Grid* grid : {&part.stored.codes, &part.stored.scales, &part.stored.zeros, &part.stored.sub_scales})
    grid->tensor.read_ahead = read_ahead_;
  part.plan = ColumnPlan::For(part.stored, rows.cols);
  has_integer_experts_ |= role == WeightRole::kRoutedExpert && IsInteger(part.stored.encoding);
  if (quantized && !IsInteger(part.stored.encoding) && part.stored.encoding != options_.QuantizationOf(role))
    part.rounded_to = options_.QuantizationOf(role);
  part.rows.resize(rows.rows.count);
  for (int i = 0; i < rows.rows.count; ++i) part.rows[i] = rows.Row(i);
  parameters_ += std::int64_t{rows.rows.count} * (rows.cols.count + (rows.has_bias ? 1 : 0));
  return part;
}

template <class T>
const std::vector<T>& WeightLoader::Digested(const std::string& name, const std::vector<T>& values,
                                             bool is_whole) {
  if (loading() && !values.empty())
    digests_.push_back({name, Checksum(std::as_bytes(std::span(values))), is_whole});
  return values;
}

Matrix WeightLoader::PackPanels(const std::string& name, bool is_whole, const MatrixLayout& layout,
                                InputRounding rounding, const PanelSource& source) {
  const bool to_fp8 =
      options_.fp8_activations && layout.encoding == Encoding::kFp8 && rounding != InputRounding::kNone;
  const Matrix matrix{layout, arena_.Take<std::byte>(layout.bytes()),
                      to_fp8 ? InputRounding::kFp8 : rounding};
  if (!loading() || matrix.data.empty()) return matrix;
  const std::size_t index = matrix_checksums_.size();
  if (packed_checksums_ && index >= packed_checksums_->size()) Fail("the cached weights lack {}", name);
  matrix_checksums_.push_back(packed_checksums_ ? (*packed_checksums_)[index] : FillPanels(matrix, source));
  digests_.push_back({name, matrix_checksums_.back(), is_whole});
  return matrix;
}

std::uint64_t WeightLoader::FillPanels(const Matrix& matrix, const PanelSource& source) {
  const Encoding given = source.encoding;
  const MatrixLayout& layout = matrix;
  const bool rounds = given != layout.encoding;
  const MatrixLayout filled = rounds ? MatrixLayout{given, layout.rows, layout.padded_cols()} : layout;
  std::vector<std::uint64_t> checksums(layout.panels());
  destination_.pool->ParallelFor(layout.panels(), [&](int panel, int) {
    // A panel at a time, so that a weight is read, converted, packed and hashed while it is in cache.
    thread_local PanelRows rows;
    thread_local std::vector<std::byte> packed;
    thread_local std::vector<std::byte> rounded;
    const bool is_full =
        !source.has_gaps && layout.cols == filled.padded_cols() && (panel + 1) * kPanelRows <= layout.rows;
    is_full ? rows.ResetTables(filled) : rows.Reset(filled);
    source.fill({panel * kPanelRows, std::min(kPanelRows, layout.rows - panel * kPanelRows)}, rows);
    packed.resize(filled.panel_bytes());
    rows.Pack(packed.data());
    // Hashed before it is quantised, since that may round differently on another instruction set.
    checksums[panel] = Checksum(packed, static_cast<std::uint64_t>(given));
    if (rounds) {
      rounded.resize(layout.panel_bytes());
      QuantizePanel(given, packed.data(), layout, rounded.data());
    }
    destination_.device->Upload((rounds ? rounded : packed).data(),
                                matrix.data.Slice(panel * layout.panel_bytes(), layout.panel_bytes()));
    *destination_.loaded += layout.panel_bytes();
  });
  return Checksum(std::as_bytes(std::span(checksums)));
}

Matrix WeightLoader::Pack(std::span<const Part> parts, InputRounding rounding, bool inputs_in_order) {
  MatrixLayout layout = parts[0].Layout(rounding);
  std::deque<MatrixReader> readers;
  std::string name;
  for (const Part& part : parts) {
    layout.rows += Count(part.rows);
    if (!name.ends_with(part.site.name)) name += (name.empty() ? "" : " or ") + part.site.name;
    if (packing() || (loading() && !part.stored.smoothing.empty()))
      readers.emplace_back(part.stored, part.plan, part.RowSpan());
  }
  const auto is_bf16 = [](const Part& part) { return part.stored.encoding == Encoding::kBF16; };
  const bool widens = parts[0].rounded_to && !std::ranges::all_of(parts, is_bf16);
  const Encoding given = widens ? Encoding::kF32 : parts[0].stored.encoding;
  const bool is_whole = std::ranges::all_of(parts, [](const Part& part) {
    return part.site.shape.size() == 2 && part.site.rows.count == part.stored.rows &&
           part.site.cols.count == part.stored.cols;
  });
  const bool has_gaps =
      std::ranges::any_of(parts, [](const Part& part) { return std::ranges::count(part.rows, -1) > 0; });
  const auto fill = [&](Range wanted, PanelRows& panel) {
    for (int p = 0, before = 0; p < Count(parts); before += Count(parts[p++].rows)) {
      const int first = std::max(wanted.first, before);
      const int count = std::min(wanted.end(), before + Count(parts[p].rows)) - first;
      if (count <= 0) continue;
      const std::span rows = std::span(parts[p].rows).subspan(first - before, count);
      if (!widens) {
        readers[p].Read(rows, panel, first - wanted.first);
        continue;
      }
      thread_local std::vector<float> values;
      values.resize(kPanelRows * layout.cols);
      readers[p].ReadWidened(rows, values.data());
      for (int i = 0; i < count; ++i)
        std::memcpy(panel.codes(first - wanted.first + i), &values[i * layout.cols],
                    layout.cols * sizeof(float));
    }
  };
  Matrix matrix = PackPanels(name, is_whole, layout, rounding, {given, fill, has_gaps});
  if (!parts[0].rounded_to && !inputs_in_order)
    matrix.input_order = Store(Digested(name, parts[0].plan.order));
  if (!parts[0].rounded_to && !parts[0].stored.smoothing.empty()) {
    matrix.input_scales =
        Store(Digested(name, loading() ? readers[0].smoothing() : std::vector<float>(layout.cols)));
  }
  matrix.bias = LoadBias(parts);
  return matrix;
}

DeviceSpan<float> WeightLoader::LoadBias(std::span<const Part> parts) {
  if (std::ranges::none_of(parts, [](const Part& part) { return part.site.has_bias; })) return {};
  std::vector<float> bias;
  for (const Part& part : parts) {
    const WeightSlice& site = part.site;
    std::vector<float> stored(part.stored.rows);
    if (site.has_bias) {
      StoredTensor tensor =
          checkpoint_.Require(site.Beside("bias"), {site.shape.begin(), site.shape.end() - 1}, kFloatTypes);
      tensor.dummy_constant = 0;
      if (loading())
        tensor.ReadWidened(std::int64_t{site.matrix} * Count(stored), Count(stored), stored.data());
      Digested(site.Beside("bias"), stored);
    }
    for (const int row : part.rows) bias.push_back(row < 0 ? 0 : stored[row]);
  }
  return Store(bias);
}

std::vector<Matrix> WeightLoader::LoadStacked(const std::vector<WeightSlice>& sites, bool quantized) {
  std::vector<Part> parts;
  parts.reserve(sites.size());
  for (const WeightSlice& site : sites) parts.push_back(Describe(site, quantized));
  const auto joins_the_first = [&](const Part& part) {
    return part.Layout(InputRounding::kFine) == parts[0].Layout(InputRounding::kFine) &&
           part.rounded_to == parts[0].rounded_to && part.plan == parts[0].plan &&
           part.stored.smoothing.empty();
  };
  // Outside the FFNs, 8-bit activations cost more accuracy than the weights' own rounding.
  if (std::ranges::all_of(parts, joins_the_first)) return {Pack(parts, InputRounding::kFine)};
  std::vector<Matrix> matrices;
  matrices.reserve(parts.size());
  for (const Part& part : parts) matrices.push_back(Pack({&part, 1}, InputRounding::kFine));
  return matrices;
}

Matrix WeightLoader::LoadExact(const WeightSlice& rows) {
  const Part part = Describe(rows, /*quantized=*/false);
  return Pack({&part, 1}, InputRounding::kNone);
}

Matrix WeightLoader::LoadTable(const WeightSlice& rows, bool quantized) {
  const Part part = Describe(rows, quantized);
  if (!part.plan.order.empty() || !part.stored.smoothing.empty()) {
    part.stored.codes.tensor.Reject(
        "is an embedding, which cannot have activation order, smoothing or groups below 32");
  }
  return Pack({&part, 1}, InputRounding::kFine);
}

Ffn WeightLoader::LoadFfn(const std::optional<WeightSlice>& gate, const WeightSlice& up,
                          const WeightSlice& down, Split split, WeightRole role) {
  const Range width = split.Of(up.rows.count, granule());
  Part last = Describe(down.Cols(width).WithBias(down.has_bias && split.part == 0), /*quantized=*/true, role);
  // Gate and up put their rows in the order of down's columns, so nothing is shuffled at run time.
  if (!last.rounded_to) last.plan = ColumnPlan::For(last.stored, width, /*sorted=*/true);
  extents_.clear();
  const auto pack = [&](const Part& part, bool inputs_in_order) {
    AppendExtents(part.stored, part.plan, part.RowSpan(), extents_);
    // An outlier takes most of the 8 bits from its group of activations. That is borne where a rotation
    // spreads it, and by GGUF's blocks, whose groups are small and which are made for 8-bit inputs.
    const bool is_fast = part.rounded_to || part.stored.blocks != nullptr;
    return Pack({&part, 1}, is_fast ? InputRounding::kFast : InputRounding::kFine, inputs_in_order);
  };
  const auto load_first = [&](const WeightSlice& site) {
    Part part = Describe(site.Rows(width), /*quantized=*/true, role);
    if (!last.rounded_to) {
      part.rows.resize(last.plan.cols());
      for (int i = 0; i < Count(part.rows); ++i)
        part.rows[i] = last.plan.Source(i) < 0 ? -1 : site.Row(last.plan.Source(i));
    }
    return pack(part, false);
  };
  return {gate ? load_first(*gate) : Matrix(), load_first(up), pack(last, true)};
}

Matrix WeightLoader::LoadTransposed(const WeightSlice& rows) {
  const std::int64_t counted = parameters_;
  Part part = Describe(rows);
  parameters_ = counted;
  StoredMatrix& stored = part.stored;
  const bool has_blocks = stored.block_rows >= kMinGroupCols && stored.subgroup_cols == 0 &&
                          stored.group_of_col.empty() && stored.smoothing.empty();
  if (!part.rounded_to && (!HasScales(stored.encoding) || has_blocks)) {
    for (Grid* grid : {&stored.codes, &stored.scales, &stored.zeros}) std::swap(grid->rows, grid->cols);
    if (!HasScales(stored.encoding)) stored.block_rows = stored.rows;
    std::swap(stored.rows, stored.cols);
    std::swap(stored.block_rows, stored.group_cols);
    part.plan = ColumnPlan::For(stored, rows.rows);
    part.rows.resize(rows.cols.count);
    std::iota(part.rows.begin(), part.rows.end(), rows.cols.first);
    return Pack({&part, 1}, InputRounding::kFine);
  }

  // Transposed, per-row scales would be per-column ones, which no layout has. So the weights are dequantised,
  // transposed, and kept in fp32 or quantised to int8.
  const int inputs = rows.rows.count;
  const int outputs = rows.cols.count;
  const bool exact = options_.precision == Precision::kFloat32;
  std::vector<float> values(packing() ? inputs * outputs : 0);
  if (packing()) {
    const MatrixReader reader(stored, part.plan, part.RowSpan());
    for (int first = 0; first < inputs; first += kPanelRows) {
      reader.ReadWidened(std::span(part.rows).subspan(first, std::min(kPanelRows, inputs - first)),
                         &values[first * outputs]);
    }
  }
  const MatrixLayout layout =
      exact && !part.rounded_to
          ? MatrixLayout{Encoding::kF32, outputs, inputs}
          : QuantizedLayout(Encoding::kInt8, InputRounding::kFine).Sized(outputs, inputs);
  const auto fill = [&](Range wanted, PanelRows& panel) {
    std::vector<float> column(inputs);
    for (int row = 0; row < wanted.count; ++row) {
      for (int i = 0; i < inputs; ++i) column[i] = values[i * outputs + wanted.first + row];
      std::memcpy(panel.codes(row), column.data(), inputs * sizeof(float));
    }
  };
  return PackPanels(rows.name, /*is_whole=*/false, layout, InputRounding::kFine, {Encoding::kF32, fill});
}

MappedTable WeightLoader::MapTable(const std::string& module, std::int64_t rows, int cols) {
  constexpr int kDigestedRows = 1024;
  MappedTable table(checkpoint_, module, rows, cols);
  parameters_ += table.rows() * cols;
  mapped_parameters_ += table.rows() * cols;
  if (!loading()) return table;
  std::vector<std::int64_t> sample(kDigestedRows);
  for (int i = 0; i < kDigestedRows; ++i) sample[i] = i * table.rows() / kDigestedRows;
  std::vector<float> values(sample.size() * cols);
  table.Read(sample, values.data());
  Digested(module, values, /*is_whole=*/true);
  return table;
}

std::vector<float> WeightLoader::ReadFloats(const std::string& name, const Shape& shape,
                                            std::optional<Range> part, float dummy) {
  StoredTensor tensor = checkpoint_.Require(name, shape, kFloatTypes);
  tensor.dummy_constant = dummy;
  const Range range = part.value_or(Range{0, static_cast<int>(tensor.elements())});
  parameters_ += range.count;
  std::vector<float> values(range.count, dummy);
  if (loading()) tensor.ReadWidened(range.first, range.count, values.data());
  return Digested(name, values, /*is_whole=*/range.count == tensor.elements());
}

std::optional<std::vector<std::int64_t>> WeightLoader::ReadIntegers(const std::string& name, int size) {
  if (checkpoint_.is_dummy()) return std::nullopt;
  std::vector<std::int64_t> values(size);
  checkpoint_.Require(name, {size}, {DType::kI64}).Read(0, size, values.data());
  return Digested(name, values, /*is_whole=*/true);
}

Tensor WeightLoader::StoreRows(const std::vector<float>& values, int cols) {
  const Tensor rows = arena_.TakeTensor(DType::kF32, cols == 0 ? 1 : Count(values) / cols, cols);
  if (loading()) destination_.device->Upload(values.data(), rows);
  return rows;
}

Tensor WeightLoader::LoadVector(const std::string& name, int size, std::optional<Range> part) {
  const std::vector<float> values = ReadFloats(name, {size}, part);
  return StoreRows(values, Count(values));
}

NormWeights WeightLoader::LoadNorm(const std::string& name, int size, float epsilon, float offset,
                                   float factor) {
  std::vector<float> gain = ReadFloats(name, {size}, {}, /*dummy=*/1 - offset);
  for (float& value : gain) value = (value + offset) * factor;
  return {StoreRows(gain, size), epsilon};
}

DeviceInts WeightLoader::LoadIndices(const std::string& name, const Shape& shape, int end) {
  const StoredTensor tensor = checkpoint_.Require(name, shape, {DType::kI64, DType::kI32});
  if (!loading()) return arena_.Take<std::int32_t>(tensor.elements());
  std::vector<float> values(tensor.elements());
  if (checkpoint_.is_dummy()) {
    for (int i = 0; i < Count(values); ++i) values[i] = static_cast<float>(i % end);
  } else {
    tensor.ReadWidened(0, tensor.elements(), values.data());
  }
  for (const float value : Digested(name, values)) {
    if (value < 0 || value >= static_cast<float>(end))
      tensor.Reject(fmt::format("holds {}, outside 0 to {}", value, end - 1));
  }
  return Store(std::vector<std::int32_t>(values.begin(), values.end()));
}

float WeightLoader::ReadCacheScale(const std::vector<std::string>& names, int heads) {
  const auto name = std::ranges::find_if(names, [&](const std::string& each) { return Has(each); });
  if (name == names.end() || !options_.fp8_cache) return 1;
  StoredTensor tensor;
  try {
    tensor = checkpoint_.Require(*name, {heads}, kFloatTypes);
  } catch (const CheckpointError&) {
    tensor = checkpoint_.Require(*name, {1}, kFloatTypes);
  }
  std::vector<float> scales(tensor.elements());
  tensor.ReadWidened(0, tensor.elements(), scales.data());
  for (const float scale : scales) {
    if (!std::isnormal(scale) || scale < 0) tensor.Reject("holds a scale that is not finite and positive");
  }
  return std::ranges::max(Digested(*name, scales));
}

}  // namespace moiety
