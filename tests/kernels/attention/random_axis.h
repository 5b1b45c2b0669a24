#pragma once

#include "reference/neighborhood.h"
#include "trial.h"

namespace heed::test {

inline reference::GridAxis random_axis(Dice& dice, int64_t longest) {
  const int64_t length = dice.between(1, longest);
  const bool causal = dice.one_in(4);
  const int64_t dilation = dice.one_in(3) ? dice.between(1, causal ? 5 : std::min<int64_t>(length, 4)) : 1;
  const int64_t widest = length / dilation + (causal ? 3 : 0);
  const int64_t window = dice.between(1, dice.one_in(2) ? std::min<int64_t>(widest, 7) : widest);
  return {length, window, dilation, dice.one_in(3) ? dice.between(1, window) : 1, causal};
}

}  // namespace heed::test
