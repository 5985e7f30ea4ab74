#pragma once

#include <string>

#include "ep/library/rows.h"

// What a Buffer and a GpuBuffer both refuse, by throwing InvalidArgumentError. No array is read.

namespace moiety::ep {

std::string Describe(const DispatchShape& shape);
std::int64_t ResultRowBytes(Element element, int hidden);

void CheckShape(const DispatchShape& shape);
void CheckTokens(const DispatchShape& shape, const Tokens& tokens, int ranks);
void CheckReceived(const DispatchShape& shape, int ranks, const Received& out);
// For a dispatch that has sent `tokens` and received `rows`.
void CheckResults(const DispatchShape& shape, std::int64_t tokens, std::int64_t rows, const Results& results);
[[noreturn]] void RefuseOneTooMany(std::string_view operation);

}  // namespace moiety::ep
