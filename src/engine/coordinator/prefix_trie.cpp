#include "engine/coordinator/prefix_trie.h"

#include <algorithm>

namespace moiety {

std::vector<const PrefixTrie::Node*> PrefixTrie::Find(std::span<const TokenId> tokens) const {
  std::vector<const Node*> path;
  for (Key key{}; tokens.size() >= kPageTokens; tokens = tokens.subspan(kPageTokens)) {
    std::ranges::copy(tokens.first<kPageTokens>(), key.second.begin());
    const auto found = nodes_.find(key);
    if (found == nodes_.end()) break;
    key.first = path.emplace_back(&found->second);
  }
  return path;
}

PrefixTrie::Node* PrefixTrie::Descend(Node* from, std::span<const TokenId, kPageTokens> tokens) {
  Key key{from, {}};
  std::ranges::copy(tokens, key.second.begin());
  const auto [entry, is_new] = nodes_.try_emplace(key);
  Node& node = entry->second;
  if (is_new) node = {from, key.second, std::vector(groups_, kNoItem)};
  if (is_new && from != nullptr) ++from->children;
  ++node.pins;
  Unpin(from);
  return &node;
}

void PrefixTrie::Unpin(Node* node) {
  if (node != nullptr) --node->pins;
  Prune(node);
}

void PrefixTrie::Hold(Node& node, int group, CacheItem item) {
  node.items[group] = item;
  holders_[item] = &node;
}

void PrefixTrie::Drop(CacheItem item) {
  const auto holder = holders_.extract(item);
  if (holder.empty()) return;
  Node* node = holder.mapped();
  std::ranges::replace(node->items, item, kNoItem);
  Prune(node);
}

void PrefixTrie::Prune(Node* node) {
  while (node != nullptr && node->children == 0 && node->pins == 0 &&
         std::ranges::count(node->items, kNoItem) == groups_) {
    Node* parent = node->parent;
    nodes_.erase(Key{parent, node->tokens});
    if (parent != nullptr) --parent->children;
    node = parent;
  }
}

}  // namespace moiety
