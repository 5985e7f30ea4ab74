#include "engine/coordinator/kv_key.h"

#include <sodium.h>

namespace moiety {

KvKey ChainedBytes(const KvKey& before, std::span<const std::byte> bytes) {
  KvKey key;
  crypto_generichash(key.data(), key.size(), reinterpret_cast<const unsigned char*>(bytes.data()),
                     bytes.size(), before.data(), before.size());
  return key;
}

}  // namespace moiety
