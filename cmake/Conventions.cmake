# Settings and helpers that every layer shares.

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

find_program(PULLBACK_CCACHE ccache)
if(PULLBACK_CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER "${PULLBACK_CCACHE}")
endif()

if(PULLBACK_BUILD_TESTS)
  enable_testing()
  include(GoogleTest)
endif()

# Warnings and include paths for one of our own targets.
function(pullback_configure target)
  target_include_directories(${target} PRIVATE "${PROJECT_SOURCE_DIR}/include" "${PROJECT_SOURCE_DIR}/src")
  target_compile_options(${target} PRIVATE -Wall -Wextra -Wshadow -Wno-missing-field-initializers
                                           $<$<BOOL:${PULLBACK_WERROR}>:-Werror>)
  # Code says where it fuses a multiply and an add. On Arm, compilers would otherwise do so wherever they can.
  target_compile_options(${target} PRIVATE -ffp-contract=off)
  target_link_libraries(${target} PRIVATE fmt::fmt)
endfunction()

# pullback_add_test(name SOURCES files... LIBRARIES targets...)
function(pullback_add_test name)
  if(NOT PULLBACK_BUILD_TESTS)
    return()
  endif()
  cmake_parse_arguments(PARSE_ARGV 1 test "" "" "SOURCES;LIBRARIES")
  add_executable(${name} ${test_SOURCES})
  pullback_configure(${name})
  # Tests are large and run briefly, so optimising them fully costs more than it saves.
  target_compile_options(${name} PRIVATE -O1)
  target_link_libraries(${name} PRIVATE ${test_LIBRARIES} GTest::gmock GTest::gtest_main)
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST)
endfunction()
