target_sources(pullback_ops PRIVATE plan.cc)

pullback_add_test(pullback_slice_test SOURCES slice_test.cc LIBRARIES pullback_checks)
