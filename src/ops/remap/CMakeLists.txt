target_sources(pullback_ops PRIVATE kernel.cc remap.cc table.cc)
