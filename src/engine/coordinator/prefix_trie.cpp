#include "engine/coordinator/prefix_trie.h"

#include <algorithm>

namespace moiety {

std::vector<const PrefixTrie::Node*> PrefixTrie::Find(std::span<const TokenId> tokens,
                                                      const CacheScope& scope) const {
  std::vector<const Node*> path;
  for (Page page; tokens.size() >= kPageTokens; tokens = tokens.subspan(kPageTokens)) {
    std::ranges::copy(tokens.first<kPageTokens>(), page.begin());
    const auto found = nodes_.find({path.empty() ? nullptr : path.back(), page, scope});
    if (found == nodes_.end()) break;
    path.push_back(&found->second);
  }
  return path;
}

PrefixTrie::Node* PrefixTrie::Descend(Node* from, std::span<const TokenId, kPageTokens> tokens,
                                      const CacheScope& scope) {
  Page page;
  std::ranges::copy(tokens, page.begin());
  const auto [entry, is_new] = nodes_.try_emplace({from, page, scope});
  Node& node = entry->second;
  if (is_new) node = {from, page, scope, std::vector(groups_, kNoItem)};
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
    nodes_.erase(Key{parent, node->tokens, node->scope});
    if (parent != nullptr) --parent->children;
    node = parent;
  }
}

}  // namespace moiety
