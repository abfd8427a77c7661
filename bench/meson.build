bench_common = static_library(
  'bench_common',
  'common/flags.cpp',
  'compare/rounds.cpp',
  dependencies: ccl_dep,
)

executable(
  'ccl-perf',
  ['perf/cpu.cpp', 'perf/main.cpp', 'perf/options.cpp', 'perf/report.cpp'],
  have_cuda ? cuda_objects.process('perf/cuda.cu', extra_args: cuda_level) : 'perf/no_cuda.cpp',
  link_with: bench_common,
  dependencies: [ccl_dep, have_cuda ? cudart_dep : []],
)

import('fs').copyfile('compare/ccl_compare.py', 'ccl-compare')
if mpi_dep.found()
  executable(
    'ccl-compare-cpu',
    'compare/cpu.cpp',
    link_with: bench_common,
    dependencies: [ccl_dep, mpi_dep],
  )
endif
if have_cuda
  executable(
    'ccl-compare-cuda',
    cuda_objects.process('compare/cuda.cu', extra_args: cuda_level),
    link_with: bench_common,
    dependencies: [ccl_dep, cudart_dep],
  )
endif
