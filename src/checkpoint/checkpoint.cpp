#include "checkpoint/checkpoint.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "base/error.h"
#include "base/random.h"
#include "checkpoint/block_types.h"
#include "checkpoint/dummy_blocks.h"

namespace moiety {
namespace {

bool SameButForOnes(Shape first, Shape second) {
  std::erase(first, 1);
  std::erase(second, 1);
  return first == second;
}

void Substitute(std::string& name, bool anchored, std::string_view text, std::string_view replacement) {
  const std::size_t at = name.find(text);
  if (anchored ? at == 0 : at != std::string::npos) name.replace(at, text.size(), replacement);
}

}  // namespace

std::string Storage::UsualName(std::string name) const {
  for (const auto& [stored, usual] : renamings) {
    const bool anchored = stored.starts_with('^');
    Substitute(name, anchored, std::string_view(stored).substr(anchored ? 1 : 0), usual);
  }
  return name;
}

std::string Storage::StoredName(std::string name) const {
  std::for_each(renamings.rbegin(), renamings.rend(), [&](const auto& renaming) {
    const bool anchored = renaming.stored.starts_with('^');
    Substitute(name, anchored, renaming.usual, std::string_view(renaming.stored).substr(anchored ? 1 : 0));
  });
  return name;
}

Checkpoint::Checkpoint(std::unique_ptr<ModelFiles> files, Storage storage, bool is_dummy)
    : files_(std::move(files)), storage_(std::move(storage)), is_dummy_(is_dummy) {
  if (is_dummy && !is_gguf()) {
    files_.reset();
    return;
  }
  names_ = files_->ListTensors([&](const std::string& name) { return storage_.UsualName(name); });
  for (const auto& [name, rows] : storage_.fused) names_[name] = rows.stored;
}

Checkpoint::Checkpoint(const std::filesystem::path& path, Storage storage)
    : Checkpoint(ModelFiles::Open(path), std::move(storage), /*is_dummy=*/false) {}

Checkpoint Checkpoint::Dummy(const std::filesystem::path& path, Storage storage) {
  return {ModelFiles::Open(path), std::move(storage), /*is_dummy=*/true};
}

Checkpoint::Checkpoint(const std::vector<StoredTensor>& tensors, QuantScheme quantization)
    : storage_{.quantization = std::move(quantization)} {
  for (const StoredTensor& tensor : tensors) in_memory_.emplace(tensor.name, tensor);
}

std::uint64_t Checkpoint::Identity() {
  return Mix(storage_.settings_identity + (is_dummy_ ? 1 : 0)) + (files_ ? files_->TensorsIdentity() : 0);
}

std::optional<ModelFiles::Description> Checkpoint::Describe(const std::string& name) {
  const auto stored = names_.find(name);
  return stored == names_.end() ? std::nullopt : files_->Describe(stored->second);
}

std::string Checkpoint::ShownName(const std::string& name) const {
  return is_gguf() ? storage_.StoredName(name) : name;
}

std::optional<DType> Checkpoint::TypeOf(const std::string& name) {
  if (const auto known = required_.find(name); known != required_.end()) return known->second.dtype;
  if (const auto given = in_memory_.find(name); given != in_memory_.end()) return given->second.dtype;
  return Describe(name).value_or(ModelFiles::Description()).dtype;
}

Shape Checkpoint::ShapeOf(const std::string& name) {
  Shape shape = Describe(name).value_or(ModelFiles::Description()).shape;
  if (const auto fused = storage_.fused.find(name); fused != storage_.fused.end() && !shape.empty())
    shape.front() = fused->second.rows.count;
  return shape;
}

void Checkpoint::CheckTypeAndShape(const StoredTensor& tensor, const Shape& shape,
                                   const DTypes& types) const {
  const char* source = !files_     ? "the other arguments imply"
                       : is_gguf() ? "the file's keys imply"
                                   : "config.json implies";
  if (std::ranges::count(types, tensor.dtype) == 0) {
    std::vector<std::string_view> names;
    for (const DType type : types) names.push_back(Name(type));
    const std::string_view name = tensor.blocks != nullptr ? tensor.blocks->name : Name(tensor.dtype);
    if (is_gguf()) tensor.Reject(fmt::format("has the type {}, which moiety does not support for it", name));
    tensor.Reject(fmt::format("has the type {}, but {} {}", name, source, fmt::join(names, " or ")));
  }
  // GGUF's writers differ on whether a matrix that is made of one for each head has two axes or three.
  const Shape& found = tensor.shape;
  const bool is_stack = is_gguf() && found.size() == 3 && shape == Shape{found[0] * found[1], found[2]};
  if (!is_stack && !SameButForOnes(found, shape)) {
    tensor.Reject(fmt::format("has shape [{:.200}], but {} [{}]",
                              fmt::to_string(fmt::join(tensor.shape, ", ")), source, fmt::join(shape, ", ")));
  }
}

StoredTensor Checkpoint::Require(const std::string& name, const Shape& shape, const DTypes& types) {
  if (is_dummy_ && !files_) return {name, types == kFloatTypes ? storage_.floats : types.front(), shape};
  if (const auto known = required_.find(name); known != required_.end()) {
    CheckTypeAndShape(known->second, shape, types);
    return known->second;
  }
  if (!files_) {
    const auto given = in_memory_.find(name);
    if (given == in_memory_.end()) Fail<InvalidArgumentError>("the tensor {} is missing", name);
    CheckTypeAndShape(given->second, shape, types);
    return required_.insert(*given).first->second;
  }
  const auto stored = names_.find(name);
  if (stored == names_.end())
    Fail<CheckpointError>("{}: tensor {} is missing", files_->path().string(), ShownName(name));
  StoredTensor tensor = files_->Locate(stored->second);
  if (const auto fused = storage_.fused.find(name); fused != storage_.fused.end()) {
    const auto& [whole, rows, all_rows] = fused->second;
    if (tensor.shape.empty() || tensor.shape.front() != all_rows)
      tensor.Reject(fmt::format("must have {} rows, as the file's keys imply", all_rows));
    const std::int64_t skipped = tensor.elements() / all_rows * rows.first;
    tensor.offset += tensor.blocks != nullptr ? skipped / tensor.blocks->cols * tensor.blocks->bytes
                                              : skipped * SizeOf(tensor.dtype);
    tensor.shape.front() = rows.count;
    if (tensor.blocks != nullptr && tensor.shape.size() == 1)
      tensor.Reject("joins several vectors, which cannot have a block type");
  }
  CheckTypeAndShape(tensor, shape, types);
  is_dummy_ ? MakeDummy(tensor) : files_->CheckData(tensor);
  return required_.emplace(name, std::move(tensor)).first->second;
}

// Blocks keep their type, since it decides both the memory and the speed.
void Checkpoint::MakeDummy(StoredTensor& tensor) {
  if (tensor.blocks == nullptr) {
    tensor.file = nullptr;
    if (tensor.dtype == DType::kF16) tensor.dtype = DType::kBF16;
    return;
  }
  const std::pair key(tensor.blocks, tensor.shape.back());
  if (!dummy_blocks_.contains(key))
    dummy_blocks_.emplace(key, File::Repeating(files_->path(), MakeDummyBlocks(*key.first, key.second)));
  tensor.file = &dummy_blocks_.at(key);
  tensor.offset = static_cast<std::uint16_t>(Digest(tensor.name)) * std::int64_t{tensor.blocks->bytes};
}

void Checkpoint::CheckAllRequired(FunctionRef<bool(const std::string&)> matters) const {
  if (!storage_.spare_tensors) return;
  std::set<std::string> unread;
  for (const auto& [name, stored] : names_) {
    const auto is_in_name = [&text = stored](const std::string& part) {
      return text.find(part) != std::string::npos;
    };
    if (matters(name) && std::ranges::none_of(*storage_.spare_tensors, is_in_name)) unread.insert(stored);
  }
  for (const auto& [name, tensor] : required_) unread.erase(tensor.name);
  if (!unread.empty()) {
    Fail<CheckpointError>("{} has the tensor {}, which moiety does not support in this architecture",
                          files_->path().string(), Quoted(*unread.begin()));
  }
}

}  // namespace moiety
