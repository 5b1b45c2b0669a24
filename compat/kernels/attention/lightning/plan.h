// Forwards to kernels/attention/linear/plan.h.
#pragma once

#include "kernels/attention/lightning/scan.h"
#include "kernels/attention/linear/plan.h"

namespace heed {

using lightning::HopperTile;
using lightning::kScanTiles;
using lightning::plan_scans;
using lightning::ScanPlan;
using lightning::ScanSizes;
using lightning::ScanTile;
using lightning::sizes_of;

}  // namespace heed
