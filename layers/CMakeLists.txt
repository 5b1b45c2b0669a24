find_package(fmt REQUIRED)

heed_folder(layers)
heed_unity(heed_layers APART attention)
heed_builtins(heed_layers AttentionKind layers/attention/registry.h attention FIRST attention/softmax.cpp)
target_link_libraries(heed_layers PUBLIC heed_kernels PRIVATE fmt::fmt)
