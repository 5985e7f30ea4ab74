#include "moe/library/given_matrices.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <tuple>

#include "base/require.h"
#include "moe/library/arguments.h"

namespace moiety::moe {
namespace {

constexpr int kMaxLibraryWidth = 1 << 17;
constexpr int kAwqRowsInWord = 8;

bool HoldsFloats(const StoredTensor& tensor) { return std::ranges::count(kFloatTypes, tensor.dtype) > 0; }

int SizeAlong(const StoredTensor& tensor, int axis) {
  RequireRange(fmt::format("axis {} of {}", axis, tensor.name), tensor.shape[axis], 1, kMaxLibraryWidth);
  return static_cast<int>(tensor.shape[axis]);
}

// Returns what decides the weights that a matrix's tensors stand for.
auto MeaningOf(const StoredMatrix& matrix) {
  return std::tuple(matrix.encoding, matrix.block_rows, matrix.group_cols, matrix.zeros.empty(),
                    matrix.zeros.empty() ? 0 : matrix.zero_shift);
}

}  // namespace

GivenMatrices::GivenMatrices(std::vector<StoredTensor> tensors, const TensorFormat& format)
    : tensors_(std::move(tensors)), format_(format) {
  if (const auto& block = format.block_shape) {
    const std::string shown = fmt::format("[{}]", fmt::join(*block, ", "));
    Require(format.quantization_config.empty(), "block_shape", shown, "unset beside a quantization_config");
    Require(std::ranges::min(*block) > 0, "block_shape", shown, "[rows, columns], both positive");
  }
  if (format.quantization_config.empty()) return;
  try {
    scheme_ = stated_ = QuantScheme::Parse(format.quantization_config);
  } catch (const CheckpointError& error) {
    throw InvalidArgumentError(error.what());
  }
}

const StoredTensor* GivenMatrices::Find(const std::string& name) const {
  const auto found = std::ranges::find(tensors_, name, &StoredTensor::name);
  return found == tensors_.end() ? nullptr : &*found;
}

const StoredTensor* GivenMatrices::FindCodes(const std::string& name) const {
  for (const char* suffix : {"", "_packed", "_qweight", "_blocks"}) {
    if (const StoredTensor* codes = Find(name + suffix)) return codes;
  }
  return nullptr;
}

const StoredTensor& GivenMatrices::Codes(const std::string& name) const {
  const StoredTensor* codes = FindCodes(name);
  if (codes == nullptr) Fail<InvalidArgumentError>("the tensor {} is missing", name);
  const bool is_plain = HoldsFloats(*codes) || codes->dtype == DType::kF8E4M3 || codes->dtype == DType::kI8;
  if (stated_.empty() && (codes->name != name || !is_plain)) {
    codes->Reject(fmt::format("is {}, whose packing a quantization_config must state", Name(codes->dtype)));
  }
  return *codes;
}

const StoredTensor& GivenMatrices::CodesWithAxes(const std::string& name, bool stacked) const {
  const StoredTensor& codes = Codes(name);
  const bool has_blocks = codes.name.ends_with("_blocks");
  if (Count(codes.shape) != 2 + stacked + has_blocks) {
    RefuseShape(codes.name, {.shape = codes.shape},
                fmt::format("{}rows, {}", stacked ? "experts, " : "", has_blocks ? "blocks, 16" : "columns"));
  }
  return codes;
}

int GivenMatrices::Experts(const std::string& name) const {
  return SizeAlong(CodesWithAxes(name, /*stacked=*/true), 0);
}

int GivenMatrices::Rows(const std::string& name, bool stacked) const {
  const StoredTensor& codes = CodesWithAxes(name, stacked);
  const int first_axis = stacked ? 1 : 0;
  // GPTQ and AWQ store the transpose, and AWQ packs along the rows. No settings have both formats.
  if (!codes.name.ends_with("_qweight") || codes.dtype != DType::kI32) return SizeAlong(codes, first_axis);
  const bool is_awq = stated_.rules.back().format.packing == Packing::kAwq;
  return SizeAlong(codes, first_axis + 1) * (is_awq ? kAwqRowsInWord : 1);
}

std::optional<int> GivenMatrices::Cols(const std::string& name, bool stacked) const {
  const StoredTensor& codes = CodesWithAxes(name, stacked);
  if (!HoldsFloats(codes) && codes.dtype != DType::kF8E4M3) return std::nullopt;
  return SizeAlong(codes, stacked ? 2 : 1);
}

std::vector<std::optional<WeightFormat>> GivenMatrices::Candidates(const WeightSlice& site) const {
  const bool stacked = site.shape.size() == 3;
  const StoredTensor& codes = Codes(site.name);
  if (codes.name == site.name) {
    if (HoldsFloats(codes)) return {std::nullopt};
    if (Find(site.name + "_scale") == nullptr && Find(site.name + "_scale_inv") == nullptr)
      codes.Reject(fmt::format("is {}, but the tensor {}_scale is missing", Name(codes.dtype), site.name));
  }
  if (!stated_.empty()) {
    // Settings know the routed experts by this part of their names.
    const std::vector<WeightFormat> formats = stated_.FormatsOf((stacked ? "mlp.experts." : "") + site.name);
    return {formats.begin(), formats.end()};
  }
  const Encoding encoding = codes.dtype == DType::kI8 ? Encoding::kInt8 : Encoding::kFp8;
  if (const auto& block = format_.block_shape)
    return {WeightFormat{.encoding = encoding, .block_rows = block->front(), .group_cols = block->back()}};
  return {WeightFormat{.encoding = encoding},
          WeightFormat{.encoding = encoding, .block_rows = WeightFormat::kWhole}};
}

GivenMatrices::Reading GivenMatrices::ReadAs(const WeightSlice& site,
                                             const std::optional<WeightFormat>& format) const {
  QuantScheme only;
  if (format) only.rules.push_back({*format});
  Checkpoint checkpoint(tensors_, std::move(only));
  Reading reading{format, StoredMatrix::Find(checkpoint, site)};
  for (const auto& [name, tensor] : checkpoint.required()) reading.tensors.insert(name);
  // Symmetric GPTQ stores zero points too, and they go unread.
  if (format && (format->packing == Packing::kGptq || format->packing == Packing::kGptqV2))
    reading.tensors.insert(site.Beside("qzeros"));
  return reading;
}

std::string GivenMatrices::Advice(const WeightSlice& site, const std::string& objection) const {
  if (objection.find("has shape") == std::string::npos || HoldsFloats(Codes(site.name))) return "";
  std::string advice = fmt::format("; the hidden size is {}, by the shape of {}",
                                   Rows("down", /*stacked=*/true), Codes("down").name);
  if (stated_.empty() && !format_.block_shape)
    advice +=
        "; without block_shape or quantization_config, a weight takes a byte, and a scale is a row's or a "
        "matrix's";
  return advice;
}

GivenMatrices::Reading GivenMatrices::Identify(const WeightSlice& site) {
  std::vector<Reading> fits;
  std::string objection;
  for (const std::optional<WeightFormat>& format : Candidates(site)) {
    try {
      fits.push_back(ReadAs(site, format));
    } catch (const Error& error) {
      if (objection.empty()) objection = error.what();
    }
  }
  if (fits.empty()) throw InvalidArgumentError(objection + Advice(site, objection));

  // Settings choose among their formats by a module's name, which a tensor in memory lacks. So the format
  // that explains the most tensors wins, and a tie must make no difference.
  const auto explained = [](const Reading& reading) { return reading.tensors.size(); };
  const Reading& best = *std::ranges::max_element(fits, {}, explained);
  for (const Reading& other : fits) {
    if (explained(other) < explained(best) || MeaningOf(other.matrix) == MeaningOf(best.matrix)) continue;
    Fail<InvalidArgumentError>(
        "{} fits several formats of quantization_config; keep only the one that it has",
        best.matrix.codes.tensor.name);
  }
  if (best.format)
    scheme_.rules.insert(scheme_.rules.begin(), QuantScheme::Rule{*best.format})->targets.Add(site.name);
  return best;
}

}  // namespace moiety::moe
