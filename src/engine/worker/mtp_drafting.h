#pragma once

#include <span>

#include "engine/worker/output_sampler.h"

namespace moiety {

// Makes the MTP head's passes of a step that has been sampled, and adds the head's drafts to the `results`.
//
// The first pass covers all of the step's positions but the rejected ones, which keeps the head's cache in
// step with the model's. Each further pass feeds the head its own last token and hidden state.
void DraftWithMtp(const StepPlan& plan, Model& model, OutputSampler& sampler, Connections& links,
                  std::span<ChunkResult> results);

}  // namespace moiety
