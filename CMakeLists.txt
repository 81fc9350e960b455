cmake_minimum_required(VERSION 3.24)
project(corelm LANGUAGES CXX)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(OpenMP REQUIRED)

set(LEVELS "" CACHE STRING "Build only these instruction sets")
file(GLOB_RECURSE KERNEL_SOURCES CONFIGURE_DEPENDS ops/csrc/*.cpp)

# One module for each instruction set, from the same sources. ops/runtime/isa.py picks one at run time.
function(add_kernels isa)
  if(LEVELS AND NOT isa IN_LIST LEVELS)
    return()
  endif()
  set(module _kernels_${isa})
  nanobind_add_module(${module} NOMINSIZE ${KERNEL_SOURCES})
  target_compile_features(${module} PRIVATE cxx_std_20)
  target_include_directories(${module} PRIVATE ops/csrc)
  target_compile_definitions(${module} PRIVATE
    CORELM_MODULE=${module} CORELM_ISA_HEADER="isa/${isa}.h")
  # Without contraction, a sum has the same bits in every copy that the compiler makes of it.
  target_compile_options(${module} PRIVATE -ffp-contract=off -fno-math-errno -Wall ${ARGN})
  target_precompile_headers(${module} PRIVATE ops/csrc/registry.h ops/csrc/threads.h)
  target_link_libraries(${module} PRIVATE OpenMP::OpenMP_CXX)
  install(TARGETS ${module} LIBRARY DESTINATION corelm)
endfunction()

add_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(AVX512 -mfma -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_kernels(avx2 -mavx2 -mfma -mtune=haswell)
  add_kernels(avx512 ${AVX512})
  add_kernels(avx512_vnni ${AVX512} -mavx512vnni)
  add_kernels(avx512_bf16 ${AVX512} -mavx512vnni -mavx512bf16)
endif()

# All modules share nanobind's library. As one unit, it parses its headers once, not eleven times.
set_target_properties(nanobind-static PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
