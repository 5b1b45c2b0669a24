#include "kernels/gpu/cudnn.h"

#include <dlfcn.h>

#include "core/error.h"

namespace heed {

#ifdef HEED_CUDNN_LIBRARY

// By its bare name the loader finds a copy that is already loaded, such as PyTorch's, and then its own paths.
void* cudnn_library() {
  static void* const library = [] {
    void* found = dlopen("libcudnn.so.9", RTLD_LAZY);
    return found != nullptr ? found : dlopen(HEED_CUDNN_LIBRARY, RTLD_LAZY);
  }();
  return library;
}

void* cudnn_symbol(const char* name) {
  void* symbol = dlsym(cudnn_library(), name);
  if (symbol == nullptr) throw Error(message("cuDNN has no function ", name));
  return symbol;
}

std::string cudnn_version() {
  if (cudnn_library() == nullptr) return "libcudnn.so.9 was not found";
  const size_t version = reinterpret_cast<size_t (*)()>(cudnn_symbol("cudnnGetVersion"))();
  return message(version / 10000, '.', version / 100 % 100, '.', version % 100);
}

#else

std::string cudnn_version() { return "not in this build"; }

#endif

}  // namespace heed
