cmake_minimum_required(VERSION 3.21)
project(microscale LANGUAGES CXX)

option(MICROSCALE_WERROR "Treat compiler warnings as errors" OFF)
option(MICROSCALE_EMULATE_AVX512 "Build the AVX-512 variants over SIMDe, to test anywhere" OFF)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(default_isas scalar avx2 avx_vnni avx512bw avx512 avx512_vbmi avx512_bf16 amx)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  set(default_isas scalar neon)
else()
  set(default_isas scalar)
endif()
set(MICROSCALE_ISAS "${default_isas}" CACHE STRING "The kernel variants to compile")

set(flags_avx2 -mavx2 -mfma -mf16c)
set(flags_avx_vnni ${flags_avx2} -mavxvnni)
set(flags_avx512bw ${flags_avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
set(flags_avx512 ${flags_avx512bw} -mavx512vnni)
set(flags_avx512_vbmi ${flags_avx512} -mavx512vbmi -mgfni)
set(flags_avx512_bf16 ${flags_avx512_vbmi} -mavx512bf16)
set(flags_amx ${flags_avx512_bf16} -mamx-tile -mamx-bf16)
set(flags_neon -march=armv8.2-a+dotprod)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter)
set(format_table "${CMAKE_BINARY_DIR}/format_table.inc")
set(generator csrc/generate_formats.py src/microscale/formats.py)
add_custom_command(OUTPUT "${format_table}" DEPENDS ${generator}
  COMMAND "${Python_EXECUTABLE}" ${generator} "${format_table}"
  WORKING_DIRECTORY "${CMAKE_SOURCE_DIR}" VERBATIM)
add_custom_target(format_table DEPENDS "${format_table}")

# FMA contraction is off, or the compiler could round the same sum differently in each kernel.
add_library(settings INTERFACE)
add_dependencies(settings format_table)
target_include_directories(settings INTERFACE csrc "${CMAKE_BINARY_DIR}")
target_compile_options(settings INTERFACE
  -ffp-contract=off -fno-strict-aliasing -Wall -Wextra $<$<BOOL:${MICROSCALE_WERROR}>:-Werror>)

file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS csrc/core/*.cpp)
add_library(core STATIC ${core_sources})
target_link_libraries(core PUBLIC settings)

find_package(OpenMP COMPONENTS CXX)
if(OpenMP_CXX_FOUND)
  target_link_libraries(core PUBLIC OpenMP::OpenMP_CXX)
else()
  message(WARNING "OpenMP was not found, so the native kernels will run on one thread")
endif()

foreach(isa IN LISTS MICROSCALE_ISAS)
  add_library(kernels_${isa} OBJECT csrc/kernels/table.cpp)
  target_link_libraries(kernels_${isa} PRIVATE settings)
  target_compile_definitions(kernels_${isa} PRIVATE
    MICROSCALE_ISA=${isa} MICROSCALE_ISA_HEADER="isa/${isa}.h")
  if(isa MATCHES "avx512|amx" AND MICROSCALE_EMULATE_AVX512)
    target_include_directories(kernels_${isa} SYSTEM BEFORE PRIVATE tests/native/emulated)
    target_compile_options(kernels_${isa} PRIVATE -Wno-psabi)
    target_compile_definitions(core PRIVATE MICROSCALE_EMULATE_AVX512)
  else()
    target_compile_options(kernels_${isa} PRIVATE ${flags_${isa}})
  endif()
  target_sources(core PRIVATE $<TARGET_OBJECTS:kernels_${isa}>)
  target_compile_definitions(core PRIVATE MICROSCALE_HAS_${isa})
endforeach()

if(SKBUILD)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(nanobind CONFIG REQUIRED)
  nanobind_add_module(_core NB_SUPPRESS_WARNINGS csrc/bindings.cpp)
  target_link_libraries(_core PRIVATE core)
  install(TARGETS _core LIBRARY DESTINATION microscale)
endif()

# This program serves the core's functions over a pipe, to test builds that Python cannot load.
add_executable(core_server EXCLUDE_FROM_ALL tests/native/server.cpp)
target_link_libraries(core_server PRIVATE core)
