target_sources(pullback_ops PRIVATE
  expand_plan.cc fold_kernel.cc npu_plan.cc post_kernel.cc post_plan.cc pre_backward.cc pre_forward.cc pre_plan.cc
  projection_backward_kernel.cc projection_kernel.cc sinkhorn_kernel.cc sinkhorn_plan.cc)

pullback_add_test(pullback_mhc_test SOURCES expand_test.cc post_test.cc pre_test.cc sinkhorn_test.cc LIBRARIES pullback_checks)
