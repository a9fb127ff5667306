target_sources(pullback_ops PRIVATE plan.cc)

pullback_add_test(pullback_slice_test SOURCES slice_test.cc LIBRARIES pullback_checks)

if(PULLBACK_BUILD_TESTS)
  add_executable(pullback_slice_probe slice_probe.cc)
  pullback_configure(pullback_slice_probe)
  target_link_libraries(pullback_slice_probe PRIVATE pullback)
endif()
