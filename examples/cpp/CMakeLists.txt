# A project of its own. Install monarch's `cpp` component to PREFIX, and then:
#   cmake -S . -B build -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build && build/count_primes
cmake_minimum_required(VERSION 3.24)
project(count_primes LANGUAGES CXX)

find_package(monarch REQUIRED)

add_executable(count_primes count_primes.cc)
target_link_libraries(count_primes PRIVATE monarch::monarch)
target_compile_definitions(count_primes PRIVATE HOST_PROGRAM="$<TARGET_FILE:monarch::host>")
