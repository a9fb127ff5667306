# The component "sdk": a relocatable tree that serves as ASCEND_HOME_PATH and as the CMake package Pullback.

include(CMakePackageConfigHelpers)

# A function, so that the default component stays in here.
function(pullback_install_sdk)
  set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME sdk)
  set(staging "${PROJECT_BINARY_DIR}/sdk")
  set(libraries pullback)
  install(DIRECTORY include/ DESTINATION include PATTERN "kernels*" EXCLUDE)
  pullback_install_pkg_config(pullback "${PROJECT_DESCRIPTION}" "-lpullback")

  if(PULLBACK_BUILD_COMPILER)
    list(APPEND libraries pullback_kernels)
    install(FILES include/pullback/kernels.h DESTINATION include/pullback)
    install(DIRECTORY include/pullback/kernels DESTINATION include/pullback)
    pullback_install_pkg_config(pullback-kernels "Differentiable kernels in C++" "-lpullback_kernels -lpullback")
  endif()

  if(PULLBACK_BUILD_ACL)
    list(APPEND libraries ascendcl)
    install(DIRECTORY src/acl/include/ DESTINATION include)
    set_target_properties(pullback_command PROPERTIES INSTALL_RPATH "$ORIGIN/../lib64")
    install(TARGETS pullback_command RUNTIME DESTINATION bin)
    install(FILES cmake/set_env.sh DESTINATION .)
    pullback_install_pkg_config(pullback-acl "AscendCL and aclnn on the CPU" "-lascendcl -lopapi -lnnopbase")

    # The other names under which upstream's programs and scripts look for the same headers and libraries.
    file(GLOB headers CONFIGURE_DEPENDS RELATIVE "${PROJECT_SOURCE_DIR}/src/acl/include/aclnnop"
         src/acl/include/aclnnop/*.h)
    foreach(header IN LISTS headers)
      file(CONFIGURE OUTPUT "${staging}/${header}" CONTENT "#include \"../${header}\"\n")
      install(FILES "${staging}/${header}" DESTINATION include/aclnnop/level2)
    endforeach()
    get_target_property(links ascendcl PULLBACK_LINKS)
    install(FILES ${links} DESTINATION lib64)
  endif()

  set_target_properties(${libraries} PROPERTIES INSTALL_RPATH "$ORIGIN")
  install(TARGETS ${libraries} EXPORT Pullback LIBRARY DESTINATION lib64)
  # Under share/, because on Debian find_package does not look in lib64/.
  install(EXPORT Pullback NAMESPACE Pullback:: FILE PullbackConfig.cmake DESTINATION share/cmake/Pullback)
  write_basic_package_version_file("${staging}/PullbackConfigVersion.cmake" COMPATIBILITY AnyNewerVersion)
  install(FILES "${staging}/PullbackConfigVersion.cmake" DESTINATION share/cmake/Pullback)
  install(FILES LICENSE DESTINATION share/doc/pullback)
endfunction()

function(pullback_install_pkg_config name description link_flags)
  configure_file(cmake/package.pc.in "${staging}/${name}.pc" @ONLY)
  install(FILES "${staging}/${name}.pc" DESTINATION lib64/pkgconfig)
endfunction()

pullback_install_sdk()
