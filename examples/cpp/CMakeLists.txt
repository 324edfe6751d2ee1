cmake_minimum_required(VERSION 3.18)
project(replay_tree LANGUAGES CXX)

find_package(CUDAToolkit REQUIRED)
find_path(TENSORRT_INCLUDE NvInferRuntime.h HINTS ENV TENSORRT_ROOT PATH_SUFFIXES include REQUIRED)
find_library(TENSORRT_LIBRARY NAMES nvinfer tensorrt_rtx HINTS ENV TENSORRT_ROOT PATH_SUFFIXES lib REQUIRED)

add_executable(replay_tree replay_tree.cpp)
target_compile_features(replay_tree PRIVATE cxx_std_17)
target_compile_options(replay_tree PRIVATE -Wall -Wextra)
target_include_directories(replay_tree SYSTEM PRIVATE ${TENSORRT_INCLUDE})
target_link_libraries(replay_tree PRIVATE ${TENSORRT_LIBRARY} CUDA::cudart)
