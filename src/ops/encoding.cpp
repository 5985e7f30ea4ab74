#include "ops/encoding.h"

#include <algorithm>

namespace moiety {

std::string_view Name(Encoding encoding) {
  constexpr std::array kNames = {"F32", "F16",  "BF16",    "FP8", "int8",  "int6",    "int5", "int4", "int2",
                                 "FP4", "int3", "normal3", "IQ4", "IQ3_S", "IQ3_XXS", "IQ2",  "IQ1"};
  static_assert(kNames.size() == static_cast<int>(Encoding::kIq1) + 1);
  return kNames[static_cast<int>(encoding)];
}

int LargestLevel(Encoding encoding) {
  if (!HasTable(encoding)) return MiddleCode(encoding);
  return -std::ranges::min(TableOf(encoding).levels);  // No table reaches further up than down.
}

}  // namespace moiety
