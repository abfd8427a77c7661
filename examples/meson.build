# They are not timed, and they compile in about half the time unoptimised.
compiled = {'override_options': ['optimization=0'], 'dependencies': ccl_compiled_dep}

host_programs += executable('host_all_reduce', 'host_all_reduce.cpp', kwargs: compiled)
# This one is header-only, as the packaging tests build the one above.
if have_cuda
  gpu_programs += executable(
    'cuda_all_reduce',
    cuda_objects.process('cuda_all_reduce.cu'),
    dependencies: [ccl_dep, cudart_dep],
  )
  gpu_programs += executable(
    'custom_collective',
    cuda_objects.process('custom_collective.cu', extra_args: separate),
    dependencies: [ccl_compiled_dep, cudart_dep],
  )
  gpu_program_sources += files('cuda_all_reduce.cu', 'custom_collective.cu')
endif

host_programs += executable('own_transport', 'own_transport.cpp', kwargs: compiled)
host_programs += executable('train', 'training/train.cpp', kwargs: compiled)
host_programs += executable('elastic', 'training/elastic.cpp', kwargs: compiled)
host_programs += executable('poisson', 'solver/poisson.cpp', kwargs: compiled)
if mpi_dep.found()
  host_programs += executable(
    'mpi_join',
    'mpi_join.cpp',
    kwargs: compiled + {'dependencies': [ccl_compiled_dep, mpi_dep]},
  )
endif
