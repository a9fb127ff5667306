target_sources(pullback_ops PRIVATE kernel.cc remap.cc strategy.cc table.cc)
