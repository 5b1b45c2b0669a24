// cuDNN is opened at first use, so that heed starts without it.
#pragma once

#include <string>

namespace heed {

// Only a build with cuDNN defines these two. The library is null if it is not installed.
void* cudnn_library();
void* cudnn_symbol(const char* name);

// Such as "9.10.2", or why there is none.
std::string cudnn_version();

}  // namespace heed
