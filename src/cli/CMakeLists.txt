# One header that includes that of every aclnn operator.
set(aclnn_root "${PROJECT_SOURCE_DIR}/src/acl/include")
file(GLOB includes CONFIGURE_DEPENDS RELATIVE "${aclnn_root}" "${aclnn_root}/aclnnop/*.h")
list(TRANSFORM includes REPLACE ".+" "#include \"\\0\"\n")
list(JOIN includes "" includes)
file(CONFIGURE OUTPUT aclnn_headers.h CONTENT "${includes}")

add_executable(pullback_command
  aclnn.cc bench.cc buffer.cc check.cc compare.cc difference.cc entry_points.cc list.cc main.cc operator.cc
  operators.cc problem.cc run.cc saved_call.cc signature.cc text.cc)
pullback_configure(pullback_command)
set_target_properties(pullback_command PROPERTIES OUTPUT_NAME pullback
                                                  RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")
target_include_directories(pullback_command PRIVATE "${CMAKE_CURRENT_BINARY_DIR}")
target_compile_definitions(pullback_command PRIVATE "PULLBACK_VERSION=\"${PROJECT_VERSION}\"")
# The work is done in the libraries, so optimising this fully only slows the build.
target_compile_options(pullback_command PRIVATE -O1)
target_link_libraries(pullback_command PRIVATE ascendcl pullback pullback_speed_limit pullback_npy CLI11::CLI11)
