# Unoptimised, they compile in about half the time, and none of them is timed.
defaults = {'dependencies': [whole_ccl_dep], 'override_options': ['optimization=0']}

checked_programs += executable('host_all_reduce', 'host_all_reduce.cpp', kwargs: defaults)
checked_programs += executable('own_transport', 'own_transport.cpp', kwargs: defaults)
checked_programs += executable('train', 'training/train.cpp', kwargs: defaults)
checked_programs += executable('elastic', 'training/elastic.cpp', kwargs: defaults)

if mpi_dep.found()
  checked_programs += executable(
    'mpi_join',
    'mpi_join.cpp',
    kwargs: defaults + {'dependencies': [whole_ccl_dep, mpi_dep]},
  )
endif

if have_cuda
  gpu_programs += executable(
    'cuda_all_reduce',
    cuda_objects.process('cuda_all_reduce.cu'),
    dependencies: [ccl_dep, cudart_dep],
  )
endif
