file(GLOB sources CONFIGURE_DEPENDS base/*.cc check/*.cc objects/*.cc operators/*.cc runtime/*.cc)
add_library(ascendcl SHARED ${sources})
add_library(Pullback::ascendcl ALIAS ascendcl)
pullback_configure(ascendcl)
target_include_directories(ascendcl PUBLIC "$<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>"
                                           "$<INSTALL_INTERFACE:include>")
target_link_libraries(ascendcl PRIVATE pullback_ops pullback_npy nlohmann_json::nlohmann_json Threads::Threads
                                       ${CMAKE_DL_LIBS})
# dlclose must not unmap code that a stream's thread or a live handle still needs.
target_link_options(ascendcl PRIVATE "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map"
                                     "LINKER:-z,nodelete" "LINKER:--as-needed")
set_target_properties(ascendcl PROPERTIES LINK_DEPENDS "${CMAKE_CURRENT_SOURCE_DIR}/exports.map")

# Upstream has several libraries. Ours would have to export the state that they share, so here the other names are links.
foreach(name IN ITEMS acl_rt nnopbase opapi opapi_math opapi_nn opapi_transformer)
  file(CREATE_LINK libascendcl.so "${CMAKE_CURRENT_BINARY_DIR}/lib${name}.so" SYMBOLIC)
  set_property(TARGET ascendcl APPEND PROPERTY PULLBACK_LINKS "${CMAKE_CURRENT_BINARY_DIR}/lib${name}.so")
endforeach()

if(PULLBACK_BUILD_TESTS)
  add_subdirectory(tests)
endif()
