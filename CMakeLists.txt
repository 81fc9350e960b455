cmake_minimum_required(VERSION 3.24)
project(corelm LANGUAGES CXX)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(OpenMP REQUIRED)

set(ONLY_LEVEL "" CACHE STRING "The one instruction set that will be built, if there is only one")
set(OPTIONS -ffp-contract=off -fno-math-errno -Wall)  # contraction would vary a sum's bits

# One module for each instruction set, from the same sources. ops/runtime/isa.py picks one at run time.
# A wheel has them all. The Makefile builds some, by their targets: _kernels_avx2 and so on.
# A level takes the compiled folders in SHARES from its BASE, where they would come out the same.
function(add_kernels isa)
  cmake_parse_arguments(LEVEL "" "BASE" "SHARES;FLAGS" ${ARGN})
  if(isa STREQUAL ONLY_LEVEL)  # each level that it shares with would need a precompiled header
    set(LEVEL_SHARES "")
  endif()
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ops/csrc/*.cpp)
  list(FILTER sources EXCLUDE REGEX "runtime/module.cpp$")
  foreach(source ${sources})
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(GET folder FILENAME folder)
    if(folder IN_LIST LEVEL_SHARES)
      set(target ${${LEVEL_BASE}_${folder}})
    else()
      set(target ${isa}_${folder})
      if(NOT TARGET ${target})
        add_library(${target} OBJECT EXCLUDE_FROM_ALL)
        set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
        target_compile_definitions(${target} PRIVATE CORELM_ISA_HEADER="isa/${isa}.h")
        target_compile_options(${target} PRIVATE ${OPTIONS} ${LEVEL_FLAGS})
        target_link_libraries(${target} PRIVATE OpenMP::OpenMP_CXX)
        if(first)
          target_precompile_headers(${target} REUSE_FROM ${first})
        else()
          target_precompile_headers(${target} PRIVATE ops/csrc/registry.h ops/csrc/threads.h)
          set(first ${target})
        endif()
      endif()
      target_sources(${target} PRIVATE ${source})
    endif()
    set(${isa}_${folder} ${target} PARENT_SCOPE)
    list(APPEND objects ${target})
  endforeach()
  list(REMOVE_DUPLICATES objects)
  nanobind_add_module(_kernels_${isa} ops/csrc/runtime/module.cpp)
  target_compile_definitions(_kernels_${isa} PRIVATE CORELM_MODULE=_kernels_${isa})
  target_link_libraries(_kernels_${isa} PRIVATE ${objects} OpenMP::OpenMP_CXX)
  install(TARGETS _kernels_${isa} LIBRARY DESTINATION corelm)
endfunction()

set(CMAKE_CXX_STANDARD 20)
include_directories(ops/csrc)
set(NO_PRODUCTS experts pointwise recurrent runtime sampling)

add_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(AVX512 -mfma -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_kernels(avx2 FLAGS -mavx2 -mfma -mtune=haswell)
  add_kernels(avx_vnni FLAGS -mavx2 -mfma -mavxvnni -mtune=haswell
    BASE avx2 SHARES ${NO_PRODUCTS} encoder matmul)
  add_kernels(avx512 FLAGS ${AVX512})
  add_kernels(avx512_vnni FLAGS ${AVX512} -mavx512vnni BASE avx512 SHARES ${NO_PRODUCTS} encoder matmul)
  add_kernels(avx512_bf16 FLAGS ${AVX512} -mavx512vnni -mavx512bf16
    BASE avx512_vnni SHARES ${NO_PRODUCTS} blocks codebook quantized)
  add_kernels(amx FLAGS ${AVX512} -mavx512vnni -mamx-tile -mamx-int8 -mamx-bf16
    BASE avx512_vnni SHARES ${NO_PRODUCTS} blocks encoder)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  set(NO_BYTE_PRODUCTS ${NO_PRODUCTS} attention encoder head matmul)
  add_kernels(neon)
  add_kernels(neon_dotprod FLAGS -march=armv8.2-a+dotprod BASE neon SHARES ${NO_BYTE_PRODUCTS})
  add_kernels(neon_i8mm FLAGS -march=armv8.2-a+dotprod+i8mm BASE neon SHARES ${NO_BYTE_PRODUCTS})
endif()

# All modules share nanobind's library. As one unit, it parses its headers once, not eleven times.
set_target_properties(nanobind-static PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_compile_options(nanobind-static PRIVATE -Og)  # it is no hot path, and compiles sooner
