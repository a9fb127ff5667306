file(GLOB sources CONFIGURE_DEPENDS bindings/*.cc)
nanobind_add_module(pullback_python NB_STATIC NB_SUPPRESS_WARNINGS NOMINSIZE NOSTRIP NB_DOMAIN pullback ${sources})
pullback_configure(pullback_python)
target_link_libraries(pullback_python PRIVATE pullback_tape pullback_ops)
set_target_properties(pullback_python PROPERTIES OUTPUT_NAME _core INSTALL_RPATH_USE_LINK_PATH ON)

if(SKBUILD)
  install(TARGETS pullback_python LIBRARY DESTINATION pullback COMPONENT python)
else()
  # Beside the Python source, so that a checkout runs without being installed.
  set_target_properties(pullback_python PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}/pullback")
endif()
