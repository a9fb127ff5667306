add_library(acl_test_support STATIC support.cc)
pullback_configure(acl_test_support)
target_link_libraries(acl_test_support PUBLIC nnopbase GTest::gtest)

pullback_add_test(acl_runtime_test
  SOURCES memory_test.cc objects_test.cc setup_test.cc stream_test.cc
  LIBRARIES acl_test_support)
file(GLOB operator_tests CONFIGURE_DEPENDS operators/*_test.cc)
pullback_add_test(aclnn_test
  SOURCES executor_test.cc operator_support.cc ${operator_tests}
  LIBRARIES acl_test_support opapi)

add_subdirectory("${PROJECT_SOURCE_DIR}/examples/aclnn" "${PROJECT_BINARY_DIR}/examples/aclnn")
pullback_configure(modulate_gradient)
add_test(NAME Example.ModulateGradient COMMAND modulate_gradient)
