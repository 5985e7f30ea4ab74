#include <moiety/ep.h>

#include <array>

int main() {
  moiety::ep::RawBuffer buffer({}, {.experts = 2, .max_rows = 1, .row_bytes = 16, .result_bytes = 16});
  std::array<std::int32_t, 1> active = {1};
  buffer.send_rows()[3] = std::byte{7};
  buffer.Dispatch(std::array<std::int64_t, 2>{0, 1}, {active});
  return buffer.received_rows()[3] == std::byte{7} ? 0 : 1;
}
