compat_args = verbs_dep.found() ? ['-DCCL_COMPAT_VERBS'] : []
compat_nvcc_args = [cuda_level, '-Xcompiler=-fPIC,-fvisibility=hidden', '-Xfatbin=-compress-all']

compat_types = get_option('compat_types')
assert(compat_types.length() > 0, 'compat_types must name at least one type')
compat_sources = ['library.cpp']
# The moves come along with the first type, which spares nvcc two passes over the library.
along = ['--pre-include', files('moves.cu')]
foreach type : compat_types
  compat_sources += custom_target(
    input: 'reductions.cu',
    output: 'reductions_' + type + '.o',
    depfile: 'reductions_' + type + '.d',
    command: [
      [nvcc, nvcc_args, compat_nvcc_args, compat_args, along, '-DCCL_COMPAT_TYPE=nccl' + type],
      ['-MD', '-MF', '@DEPFILE@', '-c', '@INPUT@', '-o', '@OUTPUT@'],
    ],
  )
  along = []
endforeach

compat_library = shared_library(
  'nccl',
  compat_sources,
  soversion: '2',
  cpp_args: compat_args + ['-isystem', toolkit / 'include'],
  link_args: '-Wl,--version-script=' + meson.current_source_dir() / 'exports.map',
  link_depends: 'exports.map',
  dependencies: [ccl_dep, verbs_dep, cudart_dep],
)

