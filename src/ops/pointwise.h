#pragma once

namespace moiety {

// A function of each value by itself: out_scale * f(in_scale * x).
struct Pointwise {
  enum class Function { kIdentity, kSigmoid, kSilu, kTanh };

  Function function = Function::kIdentity;
  float in_scale = 1;
  float out_scale = 1;
};

}  // namespace moiety
