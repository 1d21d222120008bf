cmake_minimum_required(VERSION 3.19)
project(ranks LANGUAGES CXX)

foreach(unsuitable 999 0.0.1...<0.1)
  find_package(ibcomm ${unsuitable} QUIET)
  if(ibcomm_FOUND)
    message(FATAL_ERROR "ibcomm ${ibcomm_VERSION} passed for ${unsuitable}")
  endif()
endforeach()
find_package(ibcomm REQUIRED)
find_package(ibcomm ${ibcomm_VERSION} EXACT REQUIRED)

add_executable(ranks ranks.cpp)
target_compile_options(ranks PRIVATE -std=c++11 -pedantic -Wall -Wextra -Werror)
# Compilers keep quiet about a system header.
set_target_properties(ranks PROPERTIES NO_SYSTEM_FROM_IMPORTED ON)
target_link_libraries(ranks PRIVATE ibcomm::ibcomm_static)
