cmake_minimum_required(VERSION 3.25)
project(fastrl LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options(-Wall -Wextra)
include_directories(csrc)

set(FASTRL_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")
if(FASTRL_SANITIZE)
  add_compile_options(-fsanitize=${FASTRL_SANITIZE} -fno-sanitize-recover=all -g)
  add_link_options(-fsanitize=${FASTRL_SANITIZE})
endif()

set(PYBIND11_FINDPYTHON ON)
find_package(pybind11 CONFIG REQUIRED)

include(csrc/core.cmake)
include(csrc/replay.cmake)
include(csrc/cuda.cmake)
