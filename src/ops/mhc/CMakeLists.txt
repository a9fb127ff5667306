target_sources(pullback_ops PRIVATE post_kernel.cc post_plan.cc)

pullback_add_test(pullback_mhc_test SOURCES mhc_test.cc LIBRARIES pullback_checks)
