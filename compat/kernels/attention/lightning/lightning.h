// Forwards to kernels/attention/linear/lightning.h.
#pragma once

#include "kernels/attention/linear/lightning.h"
#include "kernels/attention/softmax/attention.h"
