cmake_minimum_required(VERSION 3.16)
project(pi LANGUAGES C)

find_package(ibcomm 0.1 REQUIRED)

add_executable(pi pi.c)
target_link_libraries(pi PRIVATE ibcomm::ibcomm)
