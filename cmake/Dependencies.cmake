# Finds all that the chosen parts need, and names everything that is missing in one message.

set(missing_packages "")

# pullback_find("DEBIAN PACKAGES" arguments of find_package...)
macro(pullback_find packages name)
  find_package(${name} ${ARGN} QUIET)
  if(NOT ${name}_FOUND)
    string(APPEND missing_packages " ${packages}")
  endif()
endmacro()

function(pullback_report_missing_packages)
  if(missing_packages)
    # A line that starts with a space is printed as it is, so that the command can be copied.
    message(FATAL_ERROR "Pullback needs packages that are not installed. On Debian or Ubuntu, run:\n"
                        " sudo apt-get install${missing_packages}\n" ${ARGN})
  endif()
endfunction()

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  # Nothing can be looked for without a compiler. A cached failure would outlast its installation.
  unset(CMAKE_CXX_COMPILER CACHE)
  set(missing_packages " g++ libfmt-dev libhwy-dev")
  if(PULLBACK_BUILD_ACL)
    string(APPEND missing_packages " nlohmann-json3-dev libcli11-dev")
  endif()
  if(PULLBACK_BUILD_COMPILER)
    string(APPEND missing_packages " llvm-19-dev libzstd-dev zlib1g-dev")
  endif()
  if(PULLBACK_BUILD_PYTHON)
    string(APPEND missing_packages " python3-dev")
  endif()
  pullback_report_missing_packages()
endif()
enable_language(C CXX) # LLVM's package tries out C programs.

set(openmp_package g++)
if(CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
  string(REGEX REPLACE "^([0-9]+).*" "libomp-\\1-dev" openmp_package "${CMAKE_CXX_COMPILER_VERSION}")
endif()
pullback_find(${openmp_package} OpenMP COMPONENTS CXX)
pullback_find(libc6-dev Threads)
pullback_find(libfmt-dev fmt 9 CONFIG)
pullback_find(libhwy-dev hwy 1.0.3 CONFIG)

if(PULLBACK_BUILD_ACL)
  pullback_find(nlohmann-json3-dev nlohmann_json 3 CONFIG)
  pullback_find(libcli11-dev CLI11 2.1 CONFIG)
endif()

if(PULLBACK_BUILD_COMPILER)
  # LLVM's package fails with a message of its own if these two are missing.
  set(missing_before "${missing_packages}")
  pullback_find(zlib1g-dev ZLIB)
  find_library(PULLBACK_ZSTD zstd)
  if(NOT PULLBACK_ZSTD)
    string(APPEND missing_packages " libzstd-dev")
  endif()
  if(missing_packages STREQUAL missing_before)
    pullback_find(llvm-19-dev LLVM 19.1 CONFIG HINTS /usr/lib/llvm-19)
  else()
    string(APPEND missing_packages " llvm-19-dev")
  endif()
  if(NOT LLVM_FOUND AND NOT PULLBACK_BUILD_PYTHON)
    set(way_around "The operators and the aclnn layer need no LLVM: -DPULLBACK_BUILD_COMPILER=OFF builds them alone.")
  endif()
endif()

if(PULLBACK_BUILD_TESTS)
  pullback_find("libgtest-dev libgmock-dev" GTest CONFIG)
  if(GTest_FOUND AND NOT TARGET GTest::gmock)
    string(APPEND missing_packages " libgmock-dev")
  endif()
endif()

if(PULLBACK_BUILD_PYTHON)
  pullback_find(python3-dev Python 3.10 COMPONENTS Interpreter Development.Module)
endif()

pullback_report_missing_packages(${way_around})

if(PULLBACK_BUILD_PYTHON)
  execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
                  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  find_package(nanobind CONFIG QUIET)
  if(NOT nanobind_FOUND)
    message(FATAL_ERROR "The Python module needs nanobind. Run:\n ${Python_EXECUTABLE} -m pip install nanobind\n")
  endif()
endif()
