#include "moiety/request.h"

#include <iterator>
#include <utility>

namespace moiety {
namespace {

template <class T>
void Extend(std::vector<T>& items, std::vector<T> more) {
  if (items.empty()) {
    items = std::move(more);
  } else {
    items.insert(items.end(), std::make_move_iterator(more.begin()), std::make_move_iterator(more.end()));
  }
}

}  // namespace

void Output::Append(Output later) {
  Extend(token_ids, std::move(later.token_ids));
  Extend(logprobs, std::move(later.logprobs));
  Extend(logits, std::move(later.logits));
  if (later.prompt) prompt = std::move(later.prompt);
  draft = std::move(later.draft);
  finish_reason = later.finish_reason;
  error = std::move(later.error);
}

}  // namespace moiety
