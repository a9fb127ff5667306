file(GLOB sources CONFIGURE_DEPENDS bindings/*.cc)
nanobind_add_module(pullback_python NB_STATIC NB_SUPPRESS_WARNINGS NOMINSIZE NOSTRIP NB_DOMAIN pullback ${sources})
pullback_configure(pullback_python)
# Lets square roots and clamps use vectors.
set_source_files_properties(bindings/canvas.cc PROPERTIES COMPILE_OPTIONS "-fno-math-errno;-fno-trapping-math")
target_link_libraries(pullback_python PRIVATE pullback_runtime pullback_ops)
set(exports "${CMAKE_CURRENT_SOURCE_DIR}/exports.map")
target_link_options(pullback_python PRIVATE "LINKER:--version-script=${exports}" "LINKER:--as-needed"
                                            "LINKER:--gc-sections")
set_target_properties(pullback_python PROPERTIES OUTPUT_NAME _core LINK_DEPENDS "${exports}")

if(NOT SKBUILD)
  # Beside the Python source, so that a checkout runs without being installed.
  set_target_properties(pullback_python PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}/pullback")
  return()
endif()

install(TARGETS pullback_python LIBRARY DESTINATION pullback COMPONENT python)
if(PULLBACK_PORTABLE_WHEEL)
  include("${PROJECT_SOURCE_DIR}/cmake/PortableWheel.cmake")
else()
  set_target_properties(pullback_python PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
endif()
