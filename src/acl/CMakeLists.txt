function(pullback_add_acl_library name)
  add_library(${name} SHARED ${ARGN})
  add_library(Pullback::${name} ALIAS ${name})
  pullback_configure(${name})
  target_include_directories(${name} PUBLIC "$<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>"
                                            "$<INSTALL_INTERFACE:include>")
  # dlclose must not unmap code that a stream's thread or a live handle still needs.
  target_link_options(${name} PRIVATE "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map"
                                      "LINKER:-z,nodelete" "LINKER:--as-needed")
  set_target_properties(${name} PROPERTIES LINK_DEPENDS "${CMAKE_CURRENT_SOURCE_DIR}/exports.map")
endfunction()

pullback_add_acl_library(ascendcl
  check/call_site.cc check/checker.cc check/footprint.cc check/host_access.cc check/leaks.cc check/non_finite.cc
  check/report.cc check/written.cc
  runtime/allocation.cc runtime/chip.cc runtime/context.cc runtime/data_types.cc runtime/environment.cc
  runtime/event.cc runtime/handles.cc runtime/memory_calls.cc runtime/region.cc runtime/setup.cc runtime/status.cc
  runtime/stream.cc runtime/stream_calls.cc)
target_link_libraries(ascendcl PRIVATE pullback_core nlohmann_json::nlohmann_json Threads::Threads ${CMAKE_DL_LIBS})

pullback_add_acl_library(nnopbase objects/executor.cc objects/setup.cc objects/tensor.cc objects/values.cc)
target_link_libraries(nnopbase PUBLIC ascendcl)

file(GLOB operator_sources CONFIGURE_DEPENDS operators/*.cc)
pullback_add_acl_library(opapi ${operator_sources})
target_link_libraries(opapi PUBLIC nnopbase PRIVATE pullback pullback_npy)

if(PULLBACK_BUILD_TESTS)
  add_subdirectory(tests)
endif()
