# A target of its own, so that nothing else can include LLVM.
add_library(pullback_llvm OBJECT
  backends/llvm/addresses.cc
  backends/llvm/arithmetic.cc
  backends/llvm/blocks.cc
  backends/llvm/codegen.cc
  backends/llvm/frame.cc
  backends/llvm/gpu/cooperation.cc
  backends/llvm/gpu/elements.cc
  backends/llvm/gpu/fixed_kernels.cc
  backends/llvm/gpu/ptx.cc
  backends/llvm/gpu/records.cc
  backends/llvm/gpu/slots.cc
  backends/llvm/gpu/sums.cc
  backends/llvm/gpu/thread_builder.cc
  backends/llvm/gpu/threads.cc
  backends/llvm/halves.cc
  backends/llvm/jit.cc
  backends/llvm/lane_builder.cc
  backends/llvm/loads.cc
  backends/llvm/math.cc
  backends/llvm/math_angles.cc
  backends/llvm/math_arcs.cc
  backends/llvm/math_powers.cc
  backends/llvm/math_real.cc
  backends/llvm/math_remainders.cc
  backends/llvm/object_cache.cc
  backends/llvm/optimise.cc
  backends/llvm/scratch.cc
  backends/llvm/symbols.cc
  backends/llvm/target.cc
  backends/llvm/writes.cc)
pullback_configure(pullback_llvm)
target_include_directories(pullback_llvm SYSTEM PRIVATE ${LLVM_INCLUDE_DIRS})

add_library(pullback_compiler STATIC
  analysis/accesses.cc
  analysis/affine.cc
  analysis/conflicts.cc
  analysis/cost.cc
  analysis/distances.cc
  analysis/flat.cc
  analysis/overwrites.cc
  analysis/piles.cc
  analysis/ranges.cc
  analysis/repeats.cc
  analysis/running_sums.cc
  analysis/sharing.cc
  analysis/sources.cc
  analysis/spreads.cc
  analysis/stencils.cc
  analysis/uses.cc
  autodiff/activity.cc
  autodiff/atomics.cc
  autodiff/boundaries.cc
  autodiff/companions.cc
  autodiff/copies.cc
  autodiff/decompositions.cc
  autodiff/downstream.cc
  autodiff/extremes.cc
  autodiff/flatten.cc
  autodiff/float_bits.cc
  autodiff/jacobian.cc
  autodiff/non_finite.cc
  autodiff/perturbation.cc
  autodiff/prepare.cc
  autodiff/recovery.cc
  autodiff/reverse.cc
  autodiff/rules.cc
  autodiff/slice.cc
  autodiff/stretches.cc
  autodiff/summing_loops.cc
  autodiff/tangent.cc
  autodiff/ties.cc
  autodiff/untaped.cc
  autodiff/validate.cc
  backends/gpu.cc
  backends/interpreter/interpreter.cc
  derivatives.cc
  ir/blocks.cc
  ir/builder.cc
  ir/emitter.cc
  ir/evaluate.cc
  ir/faults.cc
  ir/flow_builder.cc
  ir/halves.cc
  ir/ir.cc
  ir/layout.cc
  ir/message.cc
  ir/norms.cc
  ir/op.cc
  ir/parameters.cc
  ir/printer.cc
  ir/subroutine.cc
  ir/type.cc
  ir/verifier.cc
  library/algebra.cc
  library/decompositions.cc
  library/factors.cc
  library/marks.cc
  lower.cc
  passes/block_loop.cc
  passes/check_faults.cc
  passes/convergence.cc
  passes/drop_grafts.cc
  passes/fault_tokens.cc
  passes/flatten_branches.cc
  passes/fuse_branches.cc
  passes/hoist.cc
  passes/lockstep.cc
  passes/lower_blocks.cc
  passes/merge_additions.cc
  passes/move_checks_to_host.cc
  passes/pipeline.cc
  passes/promote_variables.cc
  passes/relax_scales.cc
  passes/remove_dead_code.cc
  passes/report_refusals.cc
  passes/simplify.cc
  passes/split_tasks.cc
  passes/store_once.cc
  passes/thread_code.cc
  passes/worker_memory.cc
  probe.cc
  sparse/demands.cc
  sparse/lookup.cc
  sparse/node.cc
  sparse/offsets.cc
  sparse/paging.cc
  sparse/sparse_builder.cc
  $<TARGET_OBJECTS:pullback_llvm>)
pullback_configure(pullback_compiler)
if(PULLBACK_STATIC_LLVM)
  llvm_map_components_to_libnames(llvm_libraries orcjit passes nativecodegen nvptxcodegen nvptxdesc nvptxinfo)
else()
  set(llvm_libraries LLVM)
endif()
target_link_libraries(pullback_compiler PRIVATE ${llvm_libraries} pullback_core)

pullback_add_test(pullback_compiler_test SOURCES compiler_test.cc LIBRARIES pullback_compiler)
# A static build has only this CPU's back end, and NVPTX.
if(PULLBACK_BUILD_TESTS AND NOT PULLBACK_STATIC_LLVM)
  pullback_add_test(pullback_llvm_test SOURCES backends/llvm/target_test.cc LIBRARIES pullback_compiler LLVM)
  target_include_directories(pullback_llvm_test SYSTEM PRIVATE ${LLVM_INCLUDE_DIRS})
endif()
