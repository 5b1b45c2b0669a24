// Another path for layers/model.h, for programs that use it.
#pragma once

#include "layers/model.h"
