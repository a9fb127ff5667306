add_library(acl_test_support STATIC support.cc)
pullback_configure(acl_test_support)
target_link_libraries(acl_test_support PUBLIC ascendcl GTest::gtest)

pullback_add_test(acl_runtime_test
  SOURCES memory_test.cc objects_test.cc setup_test.cc stream_test.cc
  LIBRARIES acl_test_support)
file(GLOB operator_tests CONFIGURE_DEPENDS operators/*_test.cc)
pullback_add_test(aclnn_test
  SOURCES executor_test.cc operator_support.cc ${operator_tests}
  LIBRARIES acl_test_support)
# No false alarms. The executor's tests make mistakes on purpose, and others compute on filler whose squares overflow.
add_test(NAME Check.OperatorTestsAreClean COMMAND aclnn_test --gtest_filter=-Executor.*)
set_tests_properties(Check.OperatorTestsAreClean PROPERTIES
  ENVIRONMENT "PULLBACK_CHECK=1;PULLBACK_CHECK_IGNORE=non-finite")

pullback_add_test(acl_check_test
  SOURCES check_test.cc footprint_test.cc ../check/footprint.cc ../check/written.cc
  LIBRARIES acl_test_support pullback_core)
# Its reports are to name its lines, and each frame is to stay one.
target_compile_options(acl_check_test PRIVATE -g1 -O0)

add_executable(acl_load load.cc)
pullback_configure(acl_load)
target_link_libraries(acl_load PRIVATE ascendcl Threads::Threads)
add_test(NAME Load.Plain COMMAND acl_load 40000 1)
add_test(NAME Load.Checked COMMAND acl_load 20000 2)
set_tests_properties(Load.Checked PROPERTIES ENVIRONMENT "PULLBACK_CHECK=1;PULLBACK_CHECK_IGNORE=misuse")

add_subdirectory("${PROJECT_SOURCE_DIR}/examples/aclnn" "${PROJECT_BINARY_DIR}/examples/aclnn")
pullback_configure(modulate_gradient)
add_test(NAME Example.ModulateGradient COMMAND modulate_gradient)
add_test(NAME Example.ModulateGradientChecked COMMAND modulate_gradient)
set_tests_properties(Example.ModulateGradientChecked PROPERTIES ENVIRONMENT PULLBACK_CHECK=1)

add_executable(missing_wait "${PROJECT_SOURCE_DIR}/examples/aclnn/missing_wait.cc")
pullback_configure(missing_wait)
target_compile_options(missing_wait PRIVATE -g)
target_link_libraries(missing_wait PRIVATE ascendcl)
add_test(NAME Example.MissingWait COMMAND missing_wait)
set_tests_properties(Example.MissingWait PROPERTIES ENVIRONMENT PULLBACK_CHECK=1
  PASS_REGULAR_EXPRESSION "unsynchronized: aclrtMemcpy reads src [^\n]*\n  called at\n    main [^\n]*missing_wait.cc:24\n")
