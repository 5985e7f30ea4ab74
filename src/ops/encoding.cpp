#include "ops/encoding.h"

#include <algorithm>

namespace moiety {

std::string_view Name(Encoding encoding) {
  constexpr std::array kNames = {"F32", "F16",  "BF16",    "FP8", "int8",  "int6",    "int5", "int4", "int2",
                                 "FP4", "int3", "normal3", "IQ4", "IQ3_S", "IQ3_XXS", "IQ2",  "IQ1"};
  static_assert(kNames.size() == static_cast<int>(Encoding::kIq1) + 1);
  return kNames[static_cast<int>(encoding)];
}

// Where a format has signs, the top bit of a code is the sign.
const CodeTable& TableOf(Encoding encoding) {
  static constexpr CodeTable kTables[] = {
      {{0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12}, 0.5F},
      {{-4, -3, -2, -1, 0, 1, 2, 3}},
      {kNormal3Levels},
      {{-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113}},
      {{1, 3, 5, 7, 9, 11, 13, 15, -1, -3, -5, -7, -9, -11, -13, -15}},
      {{2, 6, 10, 14, 18, 22, 26, 31, -2, -6, -10, -14, -18, -22, -26, -31}, 0.5F},
      {{8, 25, 43, 0, -8, -25, -43, 0}, 0.125F},
      // -1, 0 and 1, raised by an eighth, and then lowered by one.
      {{-7, 1, 9, 0, -9, -1, 7, 0}, 0.125F},
  };
  return kTables[static_cast<int>(encoding) - static_cast<int>(Encoding::kFp4)];
}

int LargestLevel(Encoding encoding) {
  if (!HasTable(encoding)) return MiddleCode(encoding);
  return -std::ranges::min(TableOf(encoding).levels);  // No table reaches further up than down.
}

}  // namespace moiety
