// Forwards to kernels/gpu/cuda.cuh.
#pragma once

#include "kernels/gpu/cuda.cuh"
