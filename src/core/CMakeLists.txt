add_library(pullback_core STATIC dtype.cc memory.cc overlap.cc parallel.cc plan.cc planner.cc threads.cc)
pullback_configure(pullback_core)
target_link_libraries(pullback_core PRIVATE OpenMP::OpenMP_CXX Threads::Threads)

pullback_add_test(pullback_core_test
  SOURCES dtype_test.cc memory_test.cc parallel_test.cc planner_test.cc
  LIBRARIES pullback_core)
