# These run under a Python that has PyTorch, for which the package is built as a user builds it.
torch_suite = {'files': torch_tests, 'skip': 'no PyTorch'}
chosen = run_command('printenv', 'DEV_TORCH_PYTHON', check: false).stdout().strip()
torch_python = find_program(
  chosen != '' ? chosen : meson.project_source_root() / '.cache/torch/bin/python',
  required: chosen != '',
)
if torch_python.found()
  torch_package = custom_target(
    output: 'site-packages',
    command: [
      [find_program('install.sh'), torch_python, '@OUTPUT@', get_option('optimization')],
      cpp.cmd_array(),
    ],
    build_always_stale: true,
  )
  torch_suite = {
    'files': torch_tests,
    'needs': [torch_package, status_tool],
    'wrapper': 'PYTHONPATH=' + torch_package.full_path(),
    'pytest': [torch_python.full_path(), '-m', 'pytest'],
  }
endif
