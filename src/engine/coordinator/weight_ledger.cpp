#include "engine/coordinator/weight_ledger.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

namespace moiety {

template <class Part>
std::string WeightLedger::CheckPart(std::map<Part, Entry>& entries, const Part& part, int rank,
                                    const WeightDigests& digests) {
  if (digests.empty()) return "";
  const auto [entry, is_first] = entries.try_emplace(part, Entry{rank});
  std::vector<std::uint64_t>& first = entry->second.checksums;
  if (is_first) std::ranges::transform(digests, std::back_inserter(first), &WeightDigest::checksum);
  const auto [own, theirs] = std::ranges::mismatch(digests, first, {}, &WeightDigest::checksum);
  if (own == digests.end() && theirs == first.end()) return "";
  return fmt::format(
      "{} {} differs from what rank {} loaded first: the checkpoint has changed, or a copy is damaged",
      own == digests.end() ? "the tensor after" : "tensor",
      (own == digests.end() ? digests.back() : *own).tensor, entry->second.rank);
}

std::string WeightLedger::Check(int rank, const Role& role, const Loaded& loaded) {
  std::string mismatch = CheckPart(roles_, {role.stage, role.slice}, rank, loaded.role);
  std::set<std::string> seen;  // A tensor may have several digests, and the first is that of its weights.
  for (const WeightDigest& digest : loaded.role) {
    if (mismatch.empty() && seen.insert(digest.tensor).second && digest.is_whole)
      mismatch = CheckPart(whole_tensors_, {role.stage, digest.tensor}, rank, {digest});
  }
  return mismatch.empty() ? Check(rank, loaded.shards) : mismatch;
}

std::string WeightLedger::Check(int rank, const ShardDigests& shards) {
  for (const auto& [shard, digests] : shards) {
    if (std::string mismatch = CheckPart(shards_, shard, rank, digests); !mismatch.empty()) return mismatch;
  }
  return "";
}

}  // namespace moiety
