// Tests of AMX against VNNI, with the plain model of the tile instructions.

#include "ops/cpu/amx.h"

#include <gtest/gtest.h>

namespace moiety::test {
namespace {

TEST(Amx, PassesItsCheckAtStartUnlessTheTilesAreFaulty) {
  EXPECT_TRUE(cpu::AmxMatchesVnni());
  emulated::Tiles::is_faulty = true;
  EXPECT_FALSE(cpu::AmxMatchesVnni());
  emulated::Tiles::is_faulty = false;
}

}  // namespace
}  // namespace moiety::test
