bench_common = static_library(
  'bench_common',
  'common/flags.cpp',
  'compare/rounds.cpp',
  dependencies: ccl_dep,
)

perf_common = static_library(
  'perf_common',
  ['perf/cpu.cpp', 'perf/layout.cpp', 'perf/main.cpp', 'perf/options.cpp', 'perf/report.cpp'],
  link_with: bench_common,
  dependencies: whole_ccl_dep,
)
executable(
  'ccl-perf',
  have_cuda ? cuda_objects.process('perf/cuda.cu', extra_args: cuda_level) : 'perf/no_cuda.cpp',
  link_with: perf_common,
  dependencies: [ccl_dep, have_cuda ? cudart_dep : []],
)
# Spares ./dev demo minutes of nvcc on a machine that has the toolkit but no GPU.
checked_programs += executable(
  'ccl-perf-cpu',
  'perf/no_cuda.cpp',
  link_with: perf_common,
  dependencies: whole_ccl_dep,
  build_by_default: false,
)

checked_programs += executable(
  'ccl-scale',
  'scale/main.cpp',
  link_with: bench_common,
  dependencies: whole_ccl_dep,
)

checked_programs += import('fs').copyfile('compare/ccl_compare.py', 'ccl-compare')
if mpi_dep.found()
  checked_programs += executable(
    'ccl-compare-cpu',
    'compare/cpu.cpp',
    link_with: bench_common,
    dependencies: [whole_ccl_dep, mpi_dep],
  )
endif
if have_cuda
  executable(
    'ccl-compare-cuda',
    cuda_objects.process('compare/cuda.cu', extra_args: cuda_level),
    link_with: bench_common,
    dependencies: [ccl_dep, cudart_dep],
  )
  gpu_benchmarks = files('compare/cuda.cu', 'perf/cuda.cu')
endif
