#pragma once

namespace moiety {

// Where drafts come from, as SpeculativeConfig::method names it.
enum class DraftMethod { kNgram, kSuffix, kMtp };

}  // namespace moiety
