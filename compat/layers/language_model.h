// Another path for layers/models/language_model.h, for programs that use it.
#pragma once

#include "layers/models/language_model.h"
