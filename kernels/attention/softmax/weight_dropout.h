#pragma once

#include "kernels/dropout.h"
#include "kernels/strided.h"

namespace heed::flash {

// Dropout on the weights. One draw serves a patch of a 16 × 16 tile: rows 2a, 2a + 1, 2a + 8, 2a + 9 by the
// like columns. Two lanes of a warp hold exactly that of a tensor-core result, transposed or not.
struct WeightDropout {
  DropoutMask mask;
  int64_t heads, query_patches, key_patches;

  WeightDropout(const Dropout& dropout, const Shape& weights)
      : mask(dropout, weights[0]),
        heads(weights[1]),
        query_patches(4 * ceil_div(weights[2], 16)),
        key_patches(4 * ceil_div(weights[3], 16)) {}

  HEED_HOST_DEVICE explicit operator bool() const { return mask.is_active(); }

  int64_t patches(int64_t batch) const { return batch * heads * query_patches * key_patches; }

  // The first index of the 16 that hold this one. A walk over tiles starts there.
  HEED_HOST_DEVICE static int tile_start(int index) { return index & ~15; }

  // Along either axis: the patch of an index, its slot in that patch, and the inverse.
  HEED_HOST_DEVICE static int patch_of(int index) { return index / 16 * 4 + index % 8 / 2; }
  HEED_HOST_DEVICE static int slot_of(int index) { return index % 16 / 8 * 2 + index % 2; }
  HEED_HOST_DEVICE static int index_of(int patch, int slot) {
    return patch / 4 * 16 + patch % 4 * 2 + slot / 2 * 8 + slot % 2;
  }

  // Bit 8 · key slot + query slot is set where the weight is kept.
  HEED_HOST_DEVICE uint32_t kept(int64_t b, int h, int query_patch, int key_patch) const {
    const int64_t head = mask.batch_index(b) * heads + h;
    const RandomBits bits = mask.draw((head * query_patches + query_patch) * key_patches + key_patch);
    // A weight has only a byte. The bytes' parity is independent of each of them, and decides how the 16-bit
    // threshold is rounded to 8 bits, so that the rate is still right to 1/65,536.
    uint32_t parity = bits.word[0] ^ bits.word[1] ^ bits.word[2] ^ bits.word[3];
    parity ^= parity >> 16;
    const uint32_t threshold = (mask.threshold + ((parity ^ parity >> 8) & 0xffU)) >> 8;
    // A byte is at least the threshold when adding the threshold's complement and 1 to it carries.
    const uint32_t addend = (~threshold & 0xffU) * 0x01010101U;
    const uint32_t carries = ((threshold >> 8) - 1) & 0x80808080U;  // none at 256
    uint32_t result = 0;
    for (int slot = 0; slot < 4; ++slot) {
      const uint32_t word = bits.word[slot];
      const uint32_t low = (word & 0x7f7f7f7fU) + ((addend & 0x7f7f7f7fU) + 0x01010101U);
      result |= (((word & addend) | ((word | addend) & low)) & carries) >> (7 - slot);
    }
    return result;
  }

  HEED_HOST_DEVICE static bool keeps(uint32_t kept, int query_slot, int key_slot) {
    return (kept >> (8 * key_slot + query_slot) & 1U) != 0;
  }
  HEED_HOST_DEVICE float factor(uint32_t kept, int query_slot, int key_slot) const {
    return keeps(kept, query_slot, key_slot) ? mask.scale : 0.0F;
  }

  // Of one weight, for a whole draw.
  HEED_HOST_DEVICE float factor_at(int64_t b, int h, int query, int key) const {
    return *this ? factor(kept(b, h, patch_of(query), patch_of(key)), slot_of(query), slot_of(key)) : 1;
  }

  // Writes the index-th patch of the factors, a contiguous [B, H, queries, keys].
  HEED_HOST_DEVICE void write_patch(const Strided& out, int queries, int keys, int64_t index) const {
    const auto key_patch = static_cast<int>(index % key_patches);
    const auto query_patch = static_cast<int>(index / key_patches % query_patches);
    const int64_t head = index / key_patches / query_patches;
    const uint32_t bits = kept(head / heads, static_cast<int>(head % heads), query_patch, key_patch);
    for (int i = 0; i < 16; ++i) {
      const int query = index_of(query_patch, i / 4);
      const int key = index_of(key_patch, i % 4);
      if (query < queries && key < keys)
        out.store((head * queries + query) * keys + key, factor(bits, i / 4, i % 4));
    }
  }
};

}  // namespace heed::flash
