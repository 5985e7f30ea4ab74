#pragma once

#include "model/families/gguf_translation.h"

// Translations of the groups of keys that several GGUF architectures share.

namespace moiety {

// The values of expert_gating_func. 0 leaves it to the architecture.
enum GatingFunction { kSoftmaxGating = 1, kSigmoidGating = 2, kSqrtSoftplusGating = 4 };

// Returns a truth value as a setting.
inline double Flag(bool holds) { return holds ? 1 : 0; }

void TranslateDecoder(GgufTranslation& file);
// For the families that call an expert's width `intermediate_size`.
void TranslateExpertWidth(GgufTranslation& file);
void TranslateDenseLayers(GgufTranslation& file);
void TranslateRope(GgufTranslation& file);
// Returns the width of a head.
int TranslateGqa(GgufTranslation& file);
void TranslateMla(GgufTranslation& file);
void TranslateIndexer(GgufTranslation& file);
void TranslateSharedIndexers(GgufTranslation& file);
// For the families whose router is a softmax with no groups and no scale.
void TranslatePlainRouter(GgufTranslation& file, bool renormalizes);
// `usual` and `renormalizes` hold where the file has no key for them.
void TranslateRouter(GgufTranslation& file, GatingFunction usual, bool renormalizes);
void TranslateSharedExperts(GgufTranslation& file);
void TranslateSwigluLimit(GgufTranslation& file);
void TranslateHyperConnections(GgufTranslation& file);

}  // namespace moiety
