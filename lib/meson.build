# The first are those that the launcher and the benchmarks need too.
support_sources = []
library_sources = []
subdir('base')
subdir('core')
subdir('job/boot')
subdir('job/liveness')
subdir('job/peers')
subdir('job/security')
subdir('job/store')
subdir('layers/collective')
subdir('layers/rma')
subdir('port')
subdir('sync')
subdir('wire')

# libfabric, OpenSSL and libpmix are loaded at run time, so only their headers are used here.
support_dependencies = [openssl.partial_dependency(compile_args: true), threads, dl]
library_dependencies = support_dependencies + [
  libfabric.partial_dependency(compile_args: true),
  pmix.partial_dependency(compile_args: true),
  hwloc,
]

# GCC otherwise clears structs with `rep stos`, which takes longer than a whole small send, and
# pairs up stores to pointers, which delays the loads that follow.
speed_arguments = cc.get_supported_arguments(
  '-fno-plt',
  '-fno-tree-slp-vectorize',
  '-fno-semantic-interposition',
  '-mstringop-strategy=libcall',
)

# A parcel passes through several files, and inlining across them nearly doubles the rate. GCC 8
# cannot do that for the static library's one object.
link_time_arguments = []
relinking_arguments = []
is_optimised = get_option('optimization') != '0' and get_option('b_sanitize') == 'none'
if is_optimised and cc.get_id() == 'gcc' and cc.version().version_compare('>=9')
  link_time_arguments = ['-flto=auto']
  relinking_arguments = ['-flto=auto', '-flinker-output=nolto-rel']
  speed_arguments += ['-flto=auto', '-ffat-lto-objects']
elif is_optimised and cc.get_id() == 'clang' and cc.links('int main(void) { return 0; }', args: '-flto', name: '-flto')
  link_time_arguments = ['-flto']
  relinking_arguments = ['-flto']
endif

# The tests link to this, to reach what the libraries hide.
internals_library = static_library(
  'parcel-internals',
  support_sources,
  library_sources,
  provider_sources,
  include_directories: private_includes,
  dependencies: library_dependencies,
  c_args: speed_arguments,
  gnu_symbol_visibility: 'hidden',
  pic: true,
)
internals_dep = declare_dependency(
  link_with: internals_library,
  link_args: '-fno-lto',
  include_directories: private_includes,
  dependencies: library_dependencies,
)

# An object of Clang's is either for link-time optimisation or for the tests, and never for both.
optimised_library = internals_library
if cc.get_id() == 'clang' and link_time_arguments != []
  optimised_library = static_library(
    'parcel-optimised',
    support_sources,
    library_sources,
    provider_sources,
    include_directories: private_includes,
    dependencies: library_dependencies,
    c_args: speed_arguments + link_time_arguments,
    gnu_symbol_visibility: 'hidden',
    pic: true,
  )
endif

version_script = files('parcel.map')
shared_parcel = shared_library(
  'parcel',
  objects: optimised_library.extract_all_objects(recursive: true),
  dependencies: library_dependencies,
  link_args: [
    link_time_arguments,
    '-Wl,--version-script=' + meson.current_source_dir() / 'parcel.map',
  ],
  link_depends: version_script,
  version: meson.project_version(),
  install: true,
)
parcel_dep = declare_dependency(link_with: shared_parcel, include_directories: public_includes)
meson.override_dependency('parcel', parcel_dep)

# ---- libparcel-flow, which has its own copies of the few helpers that it needs ----

subdir('layers/flow')
flow_sources += files(
  'base/biased_lock.c',
  'base/error.c',
  'base/hash_table.c',
  'base/lock.c',
  'base/text.c',
  'base/thread.c',
)
flow_internals_library = static_library(
  'parcel-flow-internals',
  flow_sources,
  include_directories: private_includes,
  c_args: speed_arguments,
  gnu_symbol_visibility: 'hidden',
  pic: true,
)
shared_flow = shared_library(
  'parcel-flow',
  link_whole: flow_internals_library,
  dependencies: [parcel_dep, threads],
  link_args: [
    link_time_arguments,
    '-Wl,--version-script=' + meson.current_source_dir() / 'layers/flow/flow.map',
  ],
  link_depends: 'layers/flow/flow.map',
  version: meson.project_version(),
  install: true,
  install_rpath: '$ORIGIN',
)
flow_dep = declare_dependency(link_with: shared_flow, dependencies: parcel_dep)
meson.override_dependency('parcel-flow', flow_dep)

# Each static library is one object with its internal names made local, so that they cannot clash
# with a program's own.
objcopy = find_program('objcopy')
foreach name, internals : {'parcel': optimised_library, 'parcel-flow': flow_internals_library}
  joined = custom_target(
    output: name + '-joined.o',
    input: internals.extract_all_objects(recursive: true),
    command: [cc.cmd_array(), relinking_arguments, '-r', '-nostdlib', '-o', '@OUTPUT@', '@INPUT@'],
  )
  localised = custom_target(
    output: name + '.o',
    input: joined,
    command: [objcopy, '--localize-hidden', '@INPUT@', '@OUTPUT@'],
  )
  static_library(name, localised, link_language: 'c', install: true)
endforeach

pkgconfig = import('pkgconfig')
pkgconfig.generate(
  name: 'parcel-flow',
  description: 'Named queues, routes and worker groups, over libparcel',
  libraries: ['-L${libdir}', '-lparcel-flow'],
  requires: 'parcel',
)
pkgconfig.generate(
  name: 'parcel',
  description: 'Active messages with zero-copy chunks, over libfabric',
  libraries: ['-L${libdir}', '-lparcel'],
  libraries_private: ['-pthread', '-ldl'],
  requires_private: 'hwloc',
)

# The CMake package finds the headers from where it lies, so that an installation can be moved.
to_headers = ''
foreach part : get_option('libdir').split('/')
  to_headers += '../'
endforeach
to_headers = to_headers / get_option('includedir')
if get_option('libdir').startswith('/')
  to_headers = get_option('prefix') / get_option('includedir')
endif
foreach name : ['parcel-config.cmake', 'parcel-config-version.cmake']
  configure_file(
    input: name + '.in',
    output: name,
    configuration: {'LIBDIR_TO_INCLUDEDIR': to_headers, 'VERSION': meson.project_version()},
    install_dir: get_option('libdir') / 'cmake' / 'parcel',
  )
endforeach
