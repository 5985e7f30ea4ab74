#pragma once

#include <optional>
#include <string>

#include "base/dtype.h"

// The types of GGUF's tensors that are not in block_types.h, by ggml's ids.

namespace moiety {

// Returns the type of a tensor whose elements are stored one by one, or nothing for any other id.
std::optional<DType> PlainGgmlType(int id);

// Returns words for a type that moiety does not support, such as "ik_llama.cpp's type IQ4_K".
std::string DescribeGgmlType(int id);

}  // namespace moiety
