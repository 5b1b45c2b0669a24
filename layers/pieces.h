// For long sequences: the part of a block that treats each token alone goes through the tokens in pieces.
#pragma once

#include "layers/model.h"
#include "layers/ops/fused.h"

namespace heed {

// Works on each row of its inputs alone, and gives results like its first input. The pass that it gets drops
// out what the whole one would have dropped in those rows.
using RowWise = std::function<std::vector<Var>(const std::vector<Var>&, const Pass&)>;

// As recompute() of tail(head(inputs)), but the tail runs in Pass::pieces pieces. Each still runs only twice.
std::vector<Var> recompute_in_pieces(const Segment& head, const RowWise& tail, const std::vector<Var>& inputs,
                                     const Pass& pass);

}  // namespace heed
