add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wshadow;-Wno-missing-field-initializers>")
if(HEED_WERROR)
  add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-Werror> $<$<COMPILE_LANGUAGE:CUDA>:-Werror=all-warnings>)
endif()
if(HEED_SANITIZE)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-fsanitize=${HEED_SANITIZE};-fno-sanitize-recover=all;-O1;-g1>")
  add_link_options(-fsanitize=${HEED_SANITIZE})
endif()

# Parsing these takes a third of the time to compile the trainer and the tests.
set(HEED_COMMON_HEADERS <algorithm> <filesystem> <fstream> <functional> <map> <memory> <optional> <sstream> <vector>)

# Lets a target and those that link it include a folder's headers. They are reached through a link in an
# include directory of its own, so an include in the wrong direction does not compile.
function(heed_expose target folder)
  string(REPLACE heed_ "" name ${target})
  set(root ${PROJECT_BINARY_DIR}/include/${name})
  cmake_path(GET folder PARENT_PATH parent)
  file(MAKE_DIRECTORY ${root}/${parent})
  file(CREATE_LINK ${PROJECT_SOURCE_DIR}/${folder} ${root}/${folder} SYMBOLIC)
  target_include_directories(${target} PUBLIC $<BUILD_INTERFACE:${root}>)
  target_compile_features(${target} INTERFACE cxx_std_20)
endfunction()

# Compiles each folder's files as one, so that their templates are instantiated once. Files that lie directly in a
# folder named after APART stay apart, as plug-ins must: their own names may be alike.
function(heed_unity target)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" APART)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${HEED_UNITY} UNITY_BUILD_MODE GROUP)
  get_target_property(sources ${target} SOURCES)
  foreach(source IN LISTS sources)
    cmake_path(ABSOLUTE_PATH source)
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(GET folder FILENAME folder)
    if(NOT folder IN_LIST arg_APART)
      set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${folder})
    endif()
  endforeach()
endfunction()

# Makes the library heed_NAME of the sources under the current folder, less those named after EXCLUDE.
function(heed_folder name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" EXCLUDE)
  set(patterns *.cpp)
  if(HEED_HAS_CUDA)
    list(APPEND patterns *.cu)
  endif()
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} ${patterns})
  list(REMOVE_ITEM sources "" ${arg_EXCLUDE})
  add_library(heed_${name} STATIC ${sources})
  heed_expose(heed_${name} ${name})
endfunction()

# Writes builtin_kinds() of core/registry.h for a type. It calls each `TYPE NAME_kind() {` that starts a line in
# the folder, so a new entry is one new file. The files after FIRST come first.
function(heed_builtins target type header folder)
  cmake_parse_arguments(PARSE_ARGV 4 arg "" "" FIRST)
  file(GLOB_RECURSE files CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} ${folder}/*.cpp)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${files})
  list(REMOVE_ITEM files "" ${arg_FIRST})
  foreach(file IN LISTS arg_FIRST files)
    file(READ ${file} text)
    string(REGEX MATCHALL "\n${type} [a-z0-9_]+_kind\\(\\) {" found "${text}")
    list(APPEND calls ${found})
  endforeach()
  list(TRANSFORM calls REPLACE "\n${type} (.*) {" "\\1")
  list(JOIN calls ", " calls)
  file(CONFIGURE OUTPUT builtin_${type}.cpp CONTENT "#include \"${header}\"
namespace heed {
${type} ${calls};
template <>
std::vector<${type}> builtin_kinds() { return {${calls}}; }
}
")
  target_sources(${target} PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/builtin_${type}.cpp)
endfunction()
