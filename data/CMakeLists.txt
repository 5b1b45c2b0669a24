find_package(ZLIB REQUIRED)
find_package(JPEG REQUIRED)
find_package(PNG REQUIRED)

heed_folder(data)
heed_unity(heed_data APART data)
target_link_libraries(heed_data PUBLIC heed_core PRIVATE ZLIB::ZLIB JPEG::JPEG PNG::PNG)

find_package(nlohmann_json REQUIRED)
find_path(HEED_PCRE2_INCLUDE pcre2.h REQUIRED)
find_library(HEED_PCRE2 pcre2-8 REQUIRED)
find_path(HEED_UTF8PROC_INCLUDE utf8proc.h REQUIRED)
find_library(HEED_UTF8PROC utf8proc REQUIRED)
find_path(HEED_ZSTD_INCLUDE zstd.h REQUIRED)
find_library(HEED_ZSTD zstd REQUIRED)
target_include_directories(heed_data SYSTEM PRIVATE ${HEED_PCRE2_INCLUDE} ${HEED_UTF8PROC_INCLUDE} ${HEED_ZSTD_INCLUDE})
target_link_libraries(heed_data PUBLIC nlohmann_json::nlohmann_json PRIVATE ${HEED_PCRE2} ${HEED_UTF8PROC} ${HEED_ZSTD})
set_source_files_properties(images/pixels.cpp PROPERTIES COMPILE_OPTIONS -O3)  # which vectorises its loops
