executable('host_all_reduce', 'host_all_reduce.cpp', dependencies: ccl_dep)

if mpi_dep.found()
  executable('mpi_bcast_id', 'mpi_bcast_id.cpp', dependencies: [ccl_dep, mpi_dep])
endif

if have_cuda
  executable(
    'cuda_all_reduce',
    cuda_objects.process('cuda_all_reduce.cu', extra_args: cuda_level),
    dependencies: [ccl_dep, cudart_dep],
  )
endif
