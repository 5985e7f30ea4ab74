#pragma once

#include <array>
#include <map>
#include <span>
#include <tuple>
#include <unordered_map>
#include <vector>

#include "engine/coordinator/block_pool.h"
#include "engine/coordinator/cache_scope.h"
#include "moiety/request.h"
#include "ops/attention.h"

namespace moiety {

// The prefix cache's index: a trie of tokens, with a page of them on each edge. A match is exact and needs no
// hash. For each cache group, a node may hold the page that ends there, or a snapshot of the state there.
//
// Each CacheScope has a root of its own.
//
// A node lives for as long as it holds an item, has a child, or is pinned by a sequence.
class PrefixTrie {
 public:
  using Page = std::array<TokenId, kPageTokens>;

  struct Node {
    Node* parent = nullptr;  // Null at the first page.
    Page tokens{};
    CacheScope scope;
    std::vector<CacheItem> items;  // By group.
    int children = 0;
    int pins = 0;
  };

  explicit PrefixTrie(int groups) : groups_(groups) {}

  // Returns the nodes along the longest prefix of `tokens` that the trie has.
  std::vector<const Node*> Find(std::span<const TokenId> tokens, const CacheScope& scope) const;
  // Moves a pin from `from` to its child for these tokens, which is added if need be. Null is the root.
  Node* Descend(Node* from, std::span<const TokenId, kPageTokens> tokens, const CacheScope& scope);
  void Unpin(Node* node);

  void Hold(Node& node, int group, CacheItem item);
  // Takes an item from the node that holds it, if one does.
  void Drop(CacheItem item);

 private:
  using Key = std::tuple<const Node*, Page, CacheScope>;

  // Removes the node if nothing keeps it, and then likewise its ancestors.
  void Prune(Node* node);

  int groups_;
  std::map<Key, Node> nodes_;
  std::unordered_map<CacheItem, Node*> holders_;
};

}  // namespace moiety
