#pragma once

#include <string>

#include "ep/library/rows.h"

// The argument checks that the buffers in host and in GPU memory share. They throw InvalidArgumentError, and
// read no array.

namespace moiety::ep {

std::string Describe(const DispatchShape& shape);
std::int64_t ResultRowBytes(Element element, int hidden);

void CheckShape(const DispatchShape& shape);
void CheckTokens(const DispatchShape& shape, const Tokens& tokens, int ranks);
// Returns the number of rows for which `out` has room.
std::int64_t ReceivedRows(const DispatchShape& shape, const Received& out);
void CheckReceived(const DispatchShape& shape, int ranks, const Received& out);
// Checks the arguments of a combine whose dispatch has sent `tokens` and received `rows`.
void CheckResults(const DispatchShape& shape, std::int64_t tokens, std::int64_t rows, const Results& results);
const RawShape& CheckedRawShape(const RawShape& shape, int ranks);
void CheckRawLayout(const RawShape& shape, int ranks, std::span<const std::int64_t> rows_per_expert,
                    const RawLayout& layout);
[[noreturn]] void RefuseOneTooMany(std::string_view operation);

}  // namespace moiety::ep
