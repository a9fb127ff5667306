add_library(pullback_cuda_simulator SHARED
  instructions/bits.cc instructions/comparisons.cc instructions/control.cc instructions/conversions.cc
  instructions/floats.cc instructions/integers.cc instructions/memory.cc instructions/moves.cc instructions/rounding.cc
  machine/access.cc machine/grid.cc machine/memory.cc
  ptx/lexer.cc ptx/linker.cc ptx/parser.cc ptx/registers.cc ptx/statement.cc
  driver/controls.cc driver/devices.cc driver/driver.cc driver/launches.cc driver/memory.cc driver/modules.cc
  driver/queue.cc driver/streams.cc)
pullback_configure(pullback_cuda_simulator)
target_include_directories(pullback_cuda_simulator PUBLIC .)
target_link_libraries(pullback_cuda_simulator PRIVATE Threads::Threads)
# Callers declare the driver's functions with types of their own, which Clang's sanitizer would take for a mistake.
target_compile_options(pullback_cuda_simulator PRIVATE -O2 -fno-math-errno
                                                       $<$<CXX_COMPILER_ID:Clang>:-fno-sanitize=function>)
# It registers fork handlers and never frees its state, so it must stay loaded.
target_link_options(pullback_cuda_simulator PRIVATE "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map"
                                                    "LINKER:-z,nodelete,-Bsymbolic")
set_target_properties(pullback_cuda_simulator PROPERTIES
  OUTPUT_NAME cuda
  SUFFIX .so.1
  # Under the driver's own name, it would also answer when PyTorch looks for that.
  NO_SONAME ON
  LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/cuda-simulator"
  LINK_DEPENDS "${CMAKE_CURRENT_SOURCE_DIR}/exports.map")

if(PULLBACK_BUILD_TESTS AND PULLBACK_BUILD_COMPILER)
  add_library(pullback_simulated_gpu OBJECT default_driver.cc)
  pullback_configure(pullback_simulated_gpu)
  target_include_directories(pullback_simulated_gpu INTERFACE ..)
  target_compile_definitions(pullback_simulated_gpu PRIVATE
                             PULLBACK_SIMULATOR_PATH="$<TARGET_FILE:pullback_cuda_simulator>")
  target_link_libraries(pullback_simulated_gpu PUBLIC ${CMAKE_DL_LIBS})
  add_dependencies(pullback_simulated_gpu pullback_cuda_simulator)
endif()

# Some tests start their own program again, which an emulator cannot follow.
if(PULLBACK_BUILD_TESTS AND NOT CMAKE_CROSSCOMPILING)
  pullback_add_test(cuda_simulator_test
    SOURCES tests/devices_test.cc tests/instructions_test.cc tests/memory_test.cc tests/modules_test.cc
            tests/streams_test.cc tests/threads_test.cc
    LIBRARIES -l:libcuda.so.1 Threads::Threads)
  # Linked as a target, a library without a name of its own would be found only from the build folder.
  target_link_directories(cuda_simulator_test PRIVATE "${PROJECT_BINARY_DIR}/cuda-simulator")
  target_include_directories(cuda_simulator_test PRIVATE .)
  add_dependencies(cuda_simulator_test pullback_cuda_simulator)
endif()
