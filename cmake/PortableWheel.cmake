# What a wheel for other machines needs, besides the libraries that auditwheel copies into it.

# auditwheel would rename OpenMP's library, and the process would get a second pool of threads that competes with
# PyTorch's. Under its own name, whichever copy is loaded first serves both.
if(NOT OpenMP_gomp_LIBRARY)
  message(FATAL_ERROR "A portable wheel must be built with GCC, whose OpenMP library PyTorch shares")
endif()
file(REAL_PATH "${OpenMP_gomp_LIBRARY}" openmp)
install(PROGRAMS "${openmp}" DESTINATION pullback.libs RENAME libgomp.so.1 COMPONENT python)
set_target_properties(pullback_python PROPERTIES INSTALL_RPATH "$ORIGIN/../pullback.libs")

function(pullback_install_licence name path)
  file(REAL_PATH "${path}" path)
  install(FILES "${path}" DESTINATION "${SKBUILD_METADATA_DIR}/licenses/bundled" RENAME ${name}.txt COMPONENT python)
endfunction()

foreach(package IN ITEMS libeigen3-dev libfmt-dev libgomp1 libhwy-dev libzstd-dev llvm-19-dev)
  string(REPLACE "-dev" "" name ${package})
  pullback_install_licence(${name} /usr/share/doc/${package}/copyright)
endforeach()
# Debian's notices refer to these.
pullback_install_licence(Apache-2.0 /usr/share/common-licenses/Apache-2.0)
pullback_install_licence(GPL-3 /usr/share/common-licenses/GPL-3)
pullback_install_licence(MPL-2.0 /usr/share/common-licenses/MPL-2.0)
file(GLOB nanobind_licence "${NB_DIR}/../nanobind-*.dist-info/licenses/LICENSE")
pullback_install_licence(nanobind "${nanobind_licence}")
