#pragma once

// A plain model of the tile instructions in src/ops/cpu/amx_assembly.h, after Intel's pseudocode.

#include <array>
#include <cstdint>
#include <cstdlib>
#include <cstring>

namespace moiety::emulated {

// A thread's tile registers. An instruction that would fault aborts.
class Tiles {
 public:
  static Tiles& Own() {
    thread_local Tiles tiles;
    return tiles;
  }

  // Makes every product wrong, as a faulty processor might.
  static inline bool is_faulty = false;

  // Reads the 64 bytes of a configuration by their offsets in Intel's manual.
  void Configure(const void* config) {
    const auto* bytes = static_cast<const std::uint8_t*>(config);
    Require(bytes[0] == 1);
    for (int i = 1; i < 16; ++i) Require(bytes[i] == 0);
    for (int t = 0; t < 16; ++t) {
      const Tile tile{bytes[48 + t], bytes[16 + 2 * t] | bytes[17 + 2 * t] << 8};
      Require(tile.rows <= (t < 8 ? 16 : 0) && tile.bytes <= 64 && (tile.rows == 0) == (tile.bytes == 0));
      if (t < 8) tiles_[t] = tile;
    }
  }
  void Release() { tiles_ = {}; }

  void Zero(int t) { std::memset(At(t).data, 0, sizeof(Tile::data)); }
  void Load(int t, const void* source, std::int64_t stride) {
    Zero(t);
    for (int r = 0; r < At(t).rows; ++r)
      std::memcpy(At(t).data[r], static_cast<const char*>(source) + r * stride, At(t).bytes);
  }
  void Store(int t, void* target, std::int64_t stride) {
    for (int r = 0; r < At(t).rows; ++r)
      std::memcpy(static_cast<char*>(target) + r * stride, At(t).data[r], At(t).bytes);
  }

  // tdpbsud
  [[gnu::noinline]] void Dot(int to, int first, int second) {
    Tile& c = At(to);
    const Tile& a = At(first);
    const Tile& b = At(second);
    Require(to != first && to != second && first != second);
    Require(c.rows == a.rows && c.bytes == b.bytes && a.bytes == 4 * b.rows && c.bytes % 4 == 0);
    for (int m = 0; m < c.rows; ++m) {
      for (int n = 0; n < c.bytes; n += 4) {
        std::uint32_t sum = 0;
        std::memcpy(&sum, &c.data[m][n], 4);
        for (int k = 0; k < a.bytes; ++k)
          sum += static_cast<std::int8_t>(a.data[m][k]) * b.data[k / 4][n + k % 4];
        sum += is_faulty ? 1 : 0;
        std::memcpy(&c.data[m][n], &sum, 4);
      }
    }
  }

 private:
  struct Tile {
    int rows;
    int bytes;
    std::uint8_t data[16][64];
  };

  static void Require(bool holds) {
    if (!holds) std::abort();
  }
  Tile& At(int t) {
    Require(tiles_.at(t).rows > 0);
    return tiles_[t];
  }

  std::array<Tile, 8> tiles_{};
};

}  // namespace moiety::emulated

#define MOIETY_AMX_CONFIGURE(config) emulated::Tiles::Own().Configure(&(config))
#define MOIETY_AMX_RELEASE emulated::Tiles::Own().Release
#define MOIETY_AMX_ZERO emulated::Tiles::Own().Zero
#define MOIETY_AMX_LOAD emulated::Tiles::Own().Load
#define MOIETY_AMX_STORE emulated::Tiles::Own().Store
#define MOIETY_AMX_DOT emulated::Tiles::Own().Dot
