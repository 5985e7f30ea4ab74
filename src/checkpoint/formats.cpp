// The tensors of each published format, described as a StoredMatrix.

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "checkpoint/block_types.h"
#include "checkpoint/stored_matrix.h"

namespace moiety {
namespace {

constexpr std::string_view kWeightSuffix = ".weight";
const DTypes kBytes = {DType::kU8, DType::kI8};
const DTypes kWords = {DType::kI32};
const DTypes kExponents = {DType::kU8, DType::kF8E8M0};

std::string ModuleOf(const std::string& name) {
  return name.ends_with(kWeightSuffix) ? name.substr(0, name.size() - kWeightSuffix.size()) : name;
}

// A reader that finds and checks one matrix's tensors in a given format. It throws a CheckpointError if they
// do not fit that format.
class FormatReader {
 public:
  FormatReader(Checkpoint& checkpoint, const WeightSlice& site)
      : checkpoint_(checkpoint),
        site_(site),
        rows_(static_cast<int>(site.shape.end()[-2])),
        cols_(static_cast<int>(site.shape.back())) {}

  StoredMatrix Floats() {
    StoredMatrix matrix{.rows = rows_, .cols = cols_, .group_cols = cols_};
    matrix.codes = site_.transposed ? Swapped(Table(site_.name, cols_, rows_, kFloatTypes))
                                    : Table(site_.name, rows_, cols_, kFloatTypes);
    const DType dtype = matrix.codes.tensor.dtype;
    matrix.encoding = dtype == DType::kF32   ? Encoding::kF32
                      : dtype == DType::kF16 ? Encoding::kF16
                                             : Encoding::kBF16;
    if (const BlockType* type = matrix.codes.tensor.blocks;
        type != nullptr && !site_.transposed && cols_ % type->cols == 0) {
      matrix.blocks = type;
      matrix.encoding = type->layout.encoding;
      matrix.group_cols = type->cols;
      matrix.subgroup_cols = type->layout.has_subgroups() ? type->layout.subgroup_cols : 0;
    }
    return matrix;
  }

  StoredMatrix Quantized(const WeightFormat& format) {
    // Dummy weights stand for whichever naming the real ones have, and not all namings are transposed.
    if (site_.transposed && format.packing != Packing::kMxfp4Blocks && !checkpoint_.is_dummy()) {
      Fail<CheckpointError>("{} can be quantised only as mxfp4, since it is stored transposed", site_.name);
    }
    format_ = format;
    bits_ = BitsOf(format.encoding);
    const auto or_all = [](int size, int all) {
      return size == WeightFormat::kWhole ? all : std::min(size, all);
    };
    matrix_ = {format.encoding, rows_, cols_, or_all(format.block_rows, rows_),
               or_all(format.group_cols, cols_)};
    blocks_ = CeilDiv(rows_, matrix_.block_rows);
    groups_ = CeilDiv(cols_, matrix_.group_cols);
    switch (format.packing) {
      case Packing::kPlain:
        ReadPlain();
        break;
      case Packing::kCompressed:
        ReadCompressed();
        break;
      case Packing::kAwq:
        ReadAwq();
        break;
      case Packing::kGptq:
      case Packing::kGptqV2:
        ReadGptq();
        break;
      case Packing::kMxfp4Blocks:
        ReadMxfp4Blocks();
        break;
      case Packing::kSmoothQuant:
      case Packing::kStaticSmoothQuant:
      case Packing::kWeightOnly:
        ReadSmoothQuant();
        break;
    }
    // Dummy scales are chosen to keep the activations' magnitude.
    const float usual_code = format.encoding == Encoding::kFp8    ? 0.25F
                             : format.encoding == Encoding::kInt8 ? 74.0F
                                                                  : 4.0F;
    matrix_.scales.tensor.dummy_constant = 1 / (usual_code * std::sqrt(static_cast<float>(cols_)));
    return std::move(matrix_);
  }

 private:
  // Requires a tensor of [rows, row_shape...] for each stacked matrix, and returns this matrix's grid. An
  // entry has `bits` bits, which may be less than an element; 0 means a whole element.
  Grid Table(const std::string& name, int rows, const Shape& row_shape, const DTypes& types, int bits = 0) {
    Shape shape(site_.shape.begin(), site_.shape.end() - 2);
    const std::int64_t matrices = shape.empty() ? 1 : shape[0];
    shape.push_back(rows);
    shape.insert(shape.end(), row_shape.begin(), row_shape.end());
    Grid grid{checkpoint_.Require(name, shape, types)};
    const auto element_bits = static_cast<int>(8 * SizeOf(grid.tensor.dtype));
    grid.bits = bits == 0 ? element_bits : bits;
    grid.rows.stride = grid.tensor.elements() / matrices / rows * element_bits / grid.bits;
    grid.first = site_.matrix * grid.rows.stride * rows;
    return grid;
  }
  Grid Table(const std::string& name, int rows, int cols, const DTypes& types, int bits = 0) {
    return Table(name, rows, Shape{cols}, types, bits);
  }

  static Grid Swapped(Grid grid) {
    std::swap(grid.rows, grid.cols);
    return grid;
  }

  int Words(int entries) const { return CeilDiv(entries * bits_, 32); }
  Grid PackedAlongRows(const std::string& name, int rows, int cols) {
    return Table(name, rows, Words(cols), kWords, bits_);
  }
  Grid PackedDownColumns(const std::string& name, int rows, int cols) {
    Grid grid = Table(name, Words(rows), cols, kWords, bits_);
    grid.rows.pack = 32 / bits_;
    grid.cols.stride = 32 / bits_;
    return grid;
  }

  // Returns the first of several spellings of a tensor's name that is present, or the first if none is.
  std::string Spelling(std::initializer_list<std::string> names) const {
    const auto* found =
        std::ranges::find_if(names, [&](const std::string& name) { return checkpoint_.Contains(name); });
    return found == names.end() ? *names.begin() : *found;
  }

  // Reads codes that are stored row after row in bytes: signed integers, FP8 or FP4.
  void ReadBytes(const std::string& name) {
    const Encoding encoding = format_.encoding;
    const DTypes types = encoding == Encoding::kFp8 ? DTypes{DType::kF8E4M3}
                         : bits_ == 8               ? DTypes{DType::kI8}
                                                    : kBytes;
    matrix_.codes = Table(name, rows_, CeilDiv(cols_ * bits_, 8), types, bits_);
    if (encoding == Encoding::kInt8 || encoding == Encoding::kInt4) matrix_.code_shift = MiddleCode(encoding);
  }

  void ReadScales(const std::string& name) {
    DTypes types =
        format_.encoding == Encoding::kFp8 ? DTypes{DType::kF32, DType::kBF16, DType::kF16} : kFloatTypes;
    types.insert(format_.encoding == Encoding::kFp4 ? types.begin() : types.end(), kExponents.begin(),
                 kExponents.end());
    matrix_.scales = Table(name, blocks_, groups_, types);
  }

  // Reads NVFP4's scales. Its scales of the inputs serve FP4 activations, and are not needed.
  void ReadTwoLevelsOfScales(const char* global_suffix) {
    matrix_.scales = Table(site_.name + global_suffix, 1, 1, {DType::kF32, DType::kBF16, DType::kF16});
    matrix_.subgroup_cols = format_.subgroup_cols;
    matrix_.sub_scales =
        Table(site_.name + "_scale", rows_, CeilDiv(cols_, format_.subgroup_cols), {DType::kF8E4M3});
    if (const std::string name = site_.Beside("pre_quant_scale"); checkpoint_.Contains(name))
      Fail<CheckpointError>("tensor {} belongs to NVFP4 with AWQ, which moiety does not support", name);
  }

  void ReadGroupOfCol(const std::string& name) {
    if (!checkpoint_.Contains(name)) return;
    const Grid table = Table(name, 1, cols_, kWords);
    std::vector<int>& groups = matrix_.group_of_col;
    groups.resize(cols_);
    table.tensor.Read(table.first, cols_, groups.data());
    bool in_order = true;
    for (int col = 0; col < cols_; ++col) {
      if (groups[col] < 0 || groups[col] >= groups_) {
        table.tensor.Reject(fmt::format("holds the group {}, but there are {}", groups[col], groups_));
      }
      in_order &= groups[col] == col / matrix_.group_cols;
    }
    if (in_order) groups.clear();
  }

  // Also looks for the zero-point tensor, since two formats of one checkpoint may differ in nothing else.
  bool HasZeros() const {
    const bool is_integer = format_.encoding == Encoding::kInt8 || format_.encoding == Encoding::kInt4;
    return format_.has_zeros || (is_integer && checkpoint_.Contains(site_.name + "_zero_point"));
  }

  void ReadPlain() {
    ReadBytes(site_.name);
    if (format_.subgroup_cols > 0) return ReadTwoLevelsOfScales("_scale_2");
    // In spite of its name, `_scale_inv` multiplies the weights, as the other spellings do.
    ReadScales(Spelling({site_.name + "_scale_inv", site_.name + "_scale", site_.Beside("scale")}));
    if (HasZeros()) matrix_.zeros = Table(site_.name + "_zero_point", blocks_, groups_, {DType::kI8});
    matrix_.zero_shift = matrix_.code_shift;
    ReadGroupOfCol(site_.name + "_g_idx");
  }

  void ReadCompressed() {
    if (format_.encoding == Encoding::kFp4) {
      ReadBytes(site_.name + "_packed");
      matrix_.scales_divide = format_.subgroup_cols > 0;
      if (matrix_.scales_divide) return ReadTwoLevelsOfScales("_global_scale");
    } else {
      matrix_.codes = PackedAlongRows(site_.name + "_packed", rows_, cols_);
    }
    ReadScales(site_.name + "_scale");
    if (const std::string name = site_.name + "_zero_point"; checkpoint_.TypeOf(name) == DType::kI8) {
      matrix_.zeros = Table(name, blocks_, groups_, {DType::kI8});
      matrix_.zero_shift = MiddleCode(format_.encoding);
    } else if (HasZeros()) {
      matrix_.zeros = PackedDownColumns(name, blocks_, groups_);
    }
    ReadGroupOfCol(site_.name + "_g_idx");
  }

  void ReadScalesAndZerosByGroup() {
    matrix_.scales = Swapped(Table(site_.Beside("scales"), groups_, rows_, kFloatTypes));
    if (format_.has_zeros) matrix_.zeros = Swapped(PackedAlongRows(site_.Beside("qzeros"), groups_, rows_));
  }

  void ReadAwq() {
    matrix_.codes = Swapped(PackedAlongRows(site_.Beside("qweight"), cols_, rows_));
    ReadScalesAndZerosByGroup();
    matrix_.codes.rows = matrix_.zeros.rows = {.stride = 8, .pack = 8, .evens_first = true};
  }

  void ReadGptq() {
    matrix_.codes = Swapped(PackedDownColumns(site_.Beside("qweight"), cols_, rows_));
    ReadScalesAndZerosByGroup();
    matrix_.zero_shift = format_.packing == Packing::kGptq ? 1 : 0;
    ReadGroupOfCol(site_.Beside("g_idx"));
  }

  void ReadMxfp4Blocks() {
    matrix_.codes = Table(site_.Beside("blocks"), rows_, {groups_, format_.group_cols / 2}, kBytes, bits_);
    ReadScales(site_.Beside("scales"));
  }

  void ReadSmoothQuant() {
    ReadBytes(site_.Beside("qweight"));
    if (format_.packing == Packing::kWeightOnly) {
      return ReadScales(Spelling({site_.Beside("scales"), site_.Beside("per_channel_scale")}));
    }
    ReadScales(site_.Beside("per_channel_scale"));
    const char* vector = format_.packing == Packing::kSmoothQuant ? "smooth" : "scale_to_int";
    matrix_.smoothing = Table(site_.Beside(vector), 1, cols_, kFloatTypes);
    matrix_.smoothing.tensor.dummy_constant = 1;
  }

  Checkpoint& checkpoint_;
  const WeightSlice& site_;
  int rows_;
  int cols_;
  // The format that is being tried, and what follows from it.
  WeightFormat format_;
  int bits_ = 0;
  int blocks_ = 0;
  int groups_ = 0;
  StoredMatrix matrix_;
};

// Returns whether quantisers leave this module in floats, whether or not their settings say so.
bool StaysFloat(const std::string& module) {
  const std::string last = module.substr(module.rfind('.') + 1);
  return std::ranges::count(
             std::array{"embed_tokens", "lm_head", "gate", "router", "layer", "shared_expert_gate",
                        "weights_proj", "hc_attn_fn", "hc_ffn_fn", "hc_head_fn"},
             last) > 0;
}

}  // namespace

std::string WeightSlice::Beside(std::string_view part) const {
  return fmt::format("{}{}{}", ModuleOf(name), name.ends_with(kWeightSuffix) ? '.' : '_', part);
}

StoredMatrix StoredMatrix::Find(Checkpoint& checkpoint, const WeightSlice& rows) {
  const QuantScheme& scheme = checkpoint.quantization();
  const std::string module = ModuleOf(rows.name);
  FormatReader reader(checkpoint, rows);
  const std::optional<DType> type = checkpoint.TypeOf(rows.name);
  // Settings often fail to name NVFP4, but only it has these tensors.
  for (const auto& [suffix, packing] :
       {std::pair{"_scale_2", Packing::kPlain}, {"_global_scale", Packing::kCompressed}}) {
    if (!checkpoint.Contains(rows.name + suffix)) continue;
    if (type && SizeOf(*type) > 1)
      Fail<CheckpointError>("tensor {}{} belongs to NVFP4, but the weights beside it are {}", rows.name,
                            suffix, Name(*type));
    return reader.Quantized(WeightFormat::Nvfp4(packing));
  }
  const bool is_float =
      type ? std::ranges::count(kFloatTypes, *type) > 0
           : StaysFloat(module) && !scheme.only_targets && !checkpoint.Contains(rows.Beside("qweight")) &&
                 !checkpoint.Contains(rows.Beside("blocks")) && !checkpoint.Contains(rows.name + "_packed");
  if (is_float || scheme.empty() || (checkpoint.is_dummy() && scheme.Skips(module))) return reader.Floats();

  // A checkpoint may mix formats, so each is tried. If none fits, the likeliest one's error is thrown.
  std::exception_ptr first_error;
  for (const WeightFormat& format : scheme.FormatsOf(module)) {
    try {
      return reader.Quantized(format);
    } catch (const CheckpointError&) {
      if (!first_error) first_error = std::current_exception();
    }
  }
  std::rethrow_exception(first_error);
}

}  // namespace moiety
