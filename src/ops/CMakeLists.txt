# Highway with the targets that we compile for. Each one more costs build time, and SVE cannot hold vectors in structs.
set(targets "HWY_SCALAR|HWY_EMU128|HWY_SSE4|HWY_AVX2|HWY_AVX3|HWY_NEON")
if(hwy_VERSION VERSION_GREATER_EQUAL 1.0.4)
  string(APPEND targets "|HWY_SSE2|HWY_NEON_WITHOUT_AES")
endif()
add_library(pullback_vectors INTERFACE)
target_link_libraries(pullback_vectors INTERFACE hwy::hwy)
target_compile_definitions(pullback_vectors INTERFACE "HWY_DISABLED_TARGETS=(~(${targets}))")
if(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  # Every such CPU has NEON, so there is nothing to choose at run time, which this turns off. Highway would ask for the
  # AES instructions function by function, and GCC then refuses the implicit constructor of a struct that holds vectors.
  target_compile_definitions(pullback_vectors INTERFACE TOOLCHAIN_MISS_SYS_AUXV_H)
endif()
# Kernels see one buffer as several types.
target_compile_options(pullback_vectors INTERFACE -fno-strict-aliasing)
# A vector load of fields that were just stored one by one waits for every earlier store, streaming ones included.
target_compile_options(pullback_vectors INTERFACE -fno-tree-slp-vectorize)

# The operators as a static library, for tests and for modules that carry their own copy.
add_library(pullback_ops STATIC common/matrices.cc common/target.cc)
pullback_configure(pullback_ops)
target_link_libraries(pullback_ops PUBLIC pullback_core PRIVATE pullback_vectors)

add_library(pullback SHARED $<TARGET_OBJECTS:pullback_core> $<TARGET_OBJECTS:pullback_ops>)
pullback_configure(pullback)
target_include_directories(pullback PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>)
target_compile_features(pullback PUBLIC cxx_std_20)
target_link_libraries(pullback PRIVATE pullback_ops)
target_link_options(pullback PRIVATE "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map")
set_target_properties(pullback PROPERTIES LINK_DEPENDS "${CMAKE_CURRENT_SOURCE_DIR}/exports.map")

if(PULLBACK_BUILD_TESTS OR PULLBACK_BUILD_BENCHMARKS)
  add_library(pullback_arrays STATIC testing/array.cc)
  pullback_configure(pullback_arrays)
  target_link_libraries(pullback_arrays PUBLIC pullback_ops)
endif()

if(PULLBACK_BUILD_TESTS)
  add_library(pullback_checks STATIC testing/checks.cc)
  pullback_configure(pullback_checks)
  target_compile_options(pullback_checks PRIVATE -O1)
  target_link_libraries(pullback_checks PUBLIC pullback_arrays pullback_vectors GTest::gmock)
endif()

pullback_add_test(pullback_ops_test SOURCES common/contract_test.cc common/lanes_test.cc LIBRARIES pullback_checks)

# Each folder adds its sources to pullback_ops, and has tests of its own.
foreach(folder IN ITEMS mhc modulate pad remap slice)
  add_subdirectory(${folder})
endforeach()

if(PULLBACK_BUILD_TESTS)
  add_executable(pullback_example_operators "${PROJECT_SOURCE_DIR}/examples/operators.cc")
  pullback_configure(pullback_example_operators)
  target_link_libraries(pullback_example_operators PRIVATE pullback)
  add_test(NAME example_operators COMMAND pullback_example_operators)

  # Built with the tests, so that it keeps compiling, but too large to run among them.
  add_executable(pullback_large_tensors testing/large_tensors.cc)
  pullback_configure(pullback_large_tensors)
  target_link_libraries(pullback_large_tensors PRIVATE pullback_ops)
endif()
