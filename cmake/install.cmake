# Installs what `meson install` does with headers_only. meson.build here fills the same templates.

include(GNUInstallDirs)

install(DIRECTORY include/ccl DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
install(DIRECTORY kernels DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}/ccl")

file(RELATIVE_PATH ccl_includedir_from_datadir "${CMAKE_INSTALL_FULL_DATADIR}"
     "${CMAKE_INSTALL_FULL_INCLUDEDIR}")
set(ccl_requires "")
if(CCL_LOGGING)
  set(ccl_requires "fmt >= 9")
endif()
set(ccl_cuda_root /usr/local/cuda)
find_program(CCL_NVCC nvcc)
mark_as_advanced(CCL_NVCC)
if(CCL_NVCC)
  file(REAL_PATH "${CCL_NVCC}" ccl_cuda_root)
  get_filename_component(ccl_cuda_root "${ccl_cuda_root}/../.." ABSOLUTE)
endif()

function(ccl_install_templates folder)
  foreach(name IN LISTS ARGN)
    configure_file(cmake/${name}.in package/${name} @ONLY)
    install(FILES "${PROJECT_BINARY_DIR}/package/${name}"
            DESTINATION "${CMAKE_INSTALL_DATADIR}/${folder}")
  endforeach()
endfunction()
ccl_install_templates(cmake/ccl ccl-config.cmake ccl-config-version.cmake)
ccl_install_templates(pkgconfig ccl.pc ccl-cuda.pc ccl-verbs.pc)
install(FILES cmake/ccl-targets.cmake DESTINATION "${CMAKE_INSTALL_DATADIR}/cmake/ccl")
