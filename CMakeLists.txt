cmake_minimum_required(VERSION 3.18)
project(samebit LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(FATAL_ERROR "samebit builds with GCC or Clang, not ${CMAKE_CXX_COMPILER_ID}")
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

# These come after CXXFLAGS on the command line, so no build environment can change the arithmetic.
add_library(samebit_options INTERFACE)
target_compile_options(samebit_options INTERFACE
  -fno-fast-math -ffp-contract=off -fno-math-errno -Wall -Wextra)
target_include_directories(samebit_options INTERFACE csrc)

# For `make test-sanitizers`. They apply to nanobind's own sources too.
set(SAMEBIT_SANITIZER "" CACHE STRING "asan (with UBSan), tsan, or nothing")
set(asan -fsanitize=address,undefined,float-cast-overflow -DSAMEBIT_RED_ZONES -D_GLIBCXX_ASSERTIONS)
set(tsan -fsanitize=thread)
if(SAMEBIT_SANITIZER)
  add_compile_options(${${SAMEBIT_SANITIZER}} -fno-sanitize-recover=all -fno-omit-frame-pointer -O1 -g1)
  add_link_options(${${SAMEBIT_SANITIZER}})
endif()

nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS
  csrc/adapter.cpp
  csrc/arena.cpp
  csrc/batch.cpp
  csrc/bindings.cpp
  csrc/device.cpp
  csrc/encoder.cpp
  csrc/experts.cpp
  csrc/matrix.cpp
  csrc/matrix_image.cpp
  csrc/pages.cpp
  csrc/program.cpp
  csrc/resize.cpp
  csrc/rotary.cpp
  csrc/sampler.cpp
  csrc/tensors.cpp
  csrc/thread_pool.cpp)
target_link_libraries(_native PRIVATE samebit_options Threads::Threads)

# Compiles a kernel source against one header of vector primitives.
function(add_kernels name source header)
  add_library(kernels_${name} OBJECT csrc/kernels/${source}.cpp)
  target_compile_definitions(kernels_${name} PRIVATE
    SAMEBIT_ISA=${name} SAMEBIT_SIMD_HEADER="simd/${header}.h")
  target_compile_options(kernels_${name} PRIVATE ${ARGN})
  target_link_libraries(kernels_${name} PRIVATE samebit_options)
  target_link_libraries(_native PRIVATE kernels_${name})
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_kernels(avx512 kernel_set avx512 ${avx512})
  add_kernels(avx512vnni dot_product avx512 ${avx512} -mavx512vnni -DSAMEBIT_DOT)
  add_kernels(avx2 kernel_set avx2 ${avx2})
  add_kernels(avx2vnni dot_product avx2 ${avx2} -mavxvnni -DSAMEBIT_DOT)
  add_kernels(portable16 kernel_set portable -DSAMEBIT_LANES=16 -DSAMEBIT_DOT)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  add_kernels(neon kernel_set neon)
  add_kernels(neondot dot_product neon -march=armv8.2-a+dotprod -DSAMEBIT_DOT)
endif()
add_kernels(portable kernel_set portable -DSAMEBIT_LANES=8)

install(TARGETS _native LIBRARY DESTINATION samebit/backends/cpu)
