// Another path and name for what train/tasks/figure.h declares, for programs that use them.
#pragma once

#include "train/tasks/figure.h"

namespace heed {

using Picture = Image;

}  // namespace heed
