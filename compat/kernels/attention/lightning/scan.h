// Forwards to kernels/attention/linear/scan.h.
#pragma once

#include "kernels/attention/linear/scan.h"

namespace heed {

using lightning::Chunk;
using lightning::decay_over;
using lightning::kForgotten;
using lightning::Scan;
using lightning::ScanProblem;
using lightning::Scans;

}  // namespace heed
