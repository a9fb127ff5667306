add_library(pullback_kernels SHARED
  array.cc array_arguments.cc array_kernel.cc derivatives.cc kernel.cc linear_algebra.cc
  control.cc expressions.cc field.cc host_tensors.cc open_session.cc operators.cc runtime.cc state.cc stripping.cc
  targets.cc trace.cc)
pullback_configure(pullback_kernels)
target_link_libraries(pullback_kernels PUBLIC pullback PRIVATE pullback_runtime)
set(exports "${PROJECT_SOURCE_DIR}/src/ops/exports.map")
target_link_options(pullback_kernels PRIVATE "LINKER:--version-script=${exports}")
set_target_properties(pullback_kernels PROPERTIES LINK_DEPENDS "${exports}")

pullback_add_test(pullback_kernels_test
  SOURCES arrays_test.cc composition_test.cc derivatives_test.cc linear_algebra_test.cc
    devices_test.cc gradients_test.cc language_test.cc misuse_test.cc operators_test.cc
  LIBRARIES pullback_kernels pullback_simulated_gpu)

function(pullback_add_rejection mistake message)
  add_test(NAME Rejected.${mistake}
           COMMAND "${CMAKE_CXX_COMPILER}" -std=c++20 -fsyntax-only -D${mistake} "-I${PROJECT_SOURCE_DIR}/include"
                   "${CMAKE_CURRENT_SOURCE_DIR}/rejected.cc")
  set_tests_properties(Rejected.${mistake} PROPERTIES PASS_REGULAR_EXPRESSION "static assertion failed.*${message}")
endfunction()

if(PULLBACK_BUILD_TESTS)
  pullback_add_rejection(VALUE_AS_BOOL "a Var has no value until the kernel runs")
  pullback_add_rejection(NAMED_ELEMENT "a named element cannot be changed")
  pullback_add_rejection(RETURN_FROM_BRANCH "would only end this lambda")

  add_executable(pullback_example_cloth "${PROJECT_SOURCE_DIR}/examples/cloth.cc")
  pullback_configure(pullback_example_cloth)
  target_link_libraries(pullback_example_cloth PRIVATE pullback_kernels)
  add_test(NAME example_cloth COMMAND pullback_example_cloth 400)
  add_dependencies(pullback_example_cloth pullback_cuda_simulator)
  add_test(NAME example_cloth_on_gpu
           COMMAND sh -c [[PULLBACK_CUDA_DRIVER="${PULLBACK_CUDA_DRIVER:-$0}" "$1" 400]]
                   $<TARGET_FILE:pullback_cuda_simulator> $<TARGET_FILE:pullback_example_cloth>)
  set_tests_properties(example_cloth_on_gpu PROPERTIES ENVIRONMENT "TI_ARCH=cuda;TI_ENABLE_FALLBACK=0")
endif()
