# CTest reads this once it has the tests' names. It labels those that use the GPU, and lets only a few run at
# once, out of gpu_slots.json: each process holds GPU memory, and ranks spin while they wait for their turn.
foreach(test IN LISTS core_tests_TESTS kernels_tests_TESTS layers_tests_TESTS data_tests_TESTS train_tests_TESTS)
  if(test MATCHES "/(Ranks|RealLaunchers)[.].*/cuda")
    set_tests_properties("${test}" PROPERTIES LABELS gpu RESOURCE_GROUPS gpu:3)
  elseif(test MATCHES "/cuda|OnGpu[.]")
    set_tests_properties("${test}" PROPERTIES LABELS gpu RESOURCE_GROUPS gpu:1)
  endif()
endforeach()
