// Other names for what data/loader.h declares, for programs that use them.
#pragma once

#include "data/loader.h"

namespace heed {

using Feed = DeviceLoader;
using Rounds = BatchSchedule;

}  // namespace heed
