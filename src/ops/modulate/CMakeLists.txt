target_sources(pullback_ops PRIVATE job.cc modulate_kernel.cc norm_kernel.cc plan.cc tile.cc)

pullback_add_test(pullback_modulate_test SOURCES modulate_test.cc norm_test.cc LIBRARIES pullback_checks)
