target_sources(pullback_ops PRIVATE kernel.cc plan.cc)

pullback_add_test(pullback_modulate_test SOURCES modulate_test.cc LIBRARIES pullback_checks)
