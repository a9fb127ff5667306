target_sources(pullback_ops PRIVATE plan.cc)

pullback_add_test(pullback_pad_test SOURCES pad_test.cc LIBRARIES pullback_checks)
