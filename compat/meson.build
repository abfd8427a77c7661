# It is preloaded on machines that were set up for NCCL, so it links to neither fmt nor libibverbs.
compat_args = ['-DFMT_HEADER_ONLY=1', '-DCCL_SEPARATE_COMPILATION']
compat_deps = [ccl_dep.partial_dependency(compile_args: true, includes: true), threads_dep, cudart_dep]
compat_sources = ['library.cpp']
if verbs_dep.found()
  compat_args += '-DCCL_COMPAT_VERBS'
  compat_deps += loaded_verbs_dep
endif
compat_nvcc_args = [cuda_level, '-Xcompiler=-fPIC,-fvisibility=hidden', '-Xfatbin=-compress-all']
if not get_option('compat_kernels_run')
  # The flag is new in CUDA 12.9.
  if run_command(nvcc, '--help', check: true).stdout().contains('--Ofast-compile')
    compat_nvcc_args += ['--Ofast-compile=max', '-Xptxas=--suppress-stack-size-warning']
  endif
endif

compat_types = get_option('compat_types')
assert(compat_types.length() > 0, 'compat_types must name at least one type')
# The moves come along with the first type, which saves one run of nvcc.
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

# No compiler or loader looks in this folder unless it is told to. It can serve as NCCL_HOME.
nccl_home = get_option('libdir') / 'ccl'
compat_library = shared_library(
  'nccl',
  compat_sources,
  soversion: '2',
  cpp_args: compat_args + ['-isystem', toolkit / 'include'],
  link_args: '-Wl,--version-script=' + meson.current_source_dir() / 'exports.map',
  link_depends: 'exports.map',
  dependencies: compat_deps,
  override_options: installed_options,
  install: true,
  install_dir: nccl_home / 'lib',
)
install_data('nccl.h', install_dir: nccl_home / 'include', install_tag: 'devel')
