# Which code to compile for which cards. By "Binary Compatibility" and "PTX Compatibility" in the CUDA C++
# Programming Guide, sm_XY runs on X.Y and later cards of major version X, and PTX on all later cards.

# The usual three, and each card from Ada on that nvcc knows. `cards` is what nvidia-smi prints for compute_cap,
# and `known` what nvcc prints for --list-gpu-arch.
function(heed_default_archs result cards known)
  set(archs 75 80 90a)
  string(REGEX MATCHALL "[0-9]+[.][0-9]" cards "${cards}")
  string(REPLACE "." "" cards "${cards}")
  foreach(arch IN LISTS cards)
    if((arch EQUAL 89 OR arch GREATER 90) AND "${known} " MATCHES "compute_${arch}[^0-9]")
      list(APPEND archs ${arch})
    endif()
  endforeach()
  list(REMOVE_DUPLICATES archs)
  set(${result} "${archs}" PARENT_SCOPE)
endfunction()

# Machine code for each of the sorted `archs`, and PTX for cards that have none: of the newest plain one before
# Hopper, which all later cards can run, or else of the oldest.
function(heed_gencode_flags result archs)
  set(flags "")
  set(ptx "")
  foreach(arch IN LISTS archs)
    string(APPEND flags " -gencode=arch=compute_${arch},code=sm_${arch}")
    if(arch MATCHES "^[0-9]+$" AND (arch LESS 90 OR NOT ptx))
      set(ptx " -gencode=arch=compute_${arch},code=compute_${arch}")
    endif()
  endforeach()
  set(${result} "${flags}${ptx}" PARENT_SCOPE)
endfunction()
