# tilewright build kernels.py -o bundle
# cmake -S . -B build -DCMAKE_PREFIX_PATH=$PWD/bundle && cmake --build build && build/deploy
cmake_minimum_required(VERSION 3.18)
project(deploy C)

find_package(CUDAToolkit REQUIRED)
find_package(kernels REQUIRED)

add_executable(deploy main.c)
target_link_libraries(deploy PRIVATE kernels::kernels CUDA::cudart m)
