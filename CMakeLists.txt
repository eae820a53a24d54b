cmake_minimum_required(VERSION 3.24)
project(monarch VERSION 0.1.0 LANGUAGES CXX)

option(MONARCH_PYTHON "Build the Python extension" OFF)
option(MONARCH_TESTS "Build the C++ tests, which need GoogleTest" OFF)

include(GNUInstallDirs)
include(CMakePackageConfigHelpers)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers)

find_program(CCACHE ccache)
if(CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CCACHE})
endif()
find_package(Threads REQUIRED)
find_package(OpenSSL 3 REQUIRED)
if(MONARCH_PYTHON)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
endif()
include(cmake/find_asio.cmake)

file(GLOB library_sources CONFIGURE_DEPENDS cpp/monarch/*/*.cc)
list(FILTER library_sources EXCLUDE REGEX "/cpp/monarch/(cluster|gateway|host|sim)/[^/]*$")
add_library(monarch STATIC ${library_sources})
target_compile_features(monarch PUBLIC cxx_std_20)
target_include_directories(monarch PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/cpp>
                                          $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_include_directories(monarch SYSTEM PRIVATE ${MONARCH_BOOST_INCLUDE_DIR})
target_link_libraries(monarch PUBLIC Threads::Threads)

# Only monarch-host links OpenSSL, so it cannot clash with the one that a program has loaded.
file(GLOB gateway_sources CONFIGURE_DEPENDS cpp/monarch/cluster/*.cc cpp/monarch/gateway/*.cc)
add_library(gateway STATIC ${gateway_sources})
target_link_libraries(gateway PUBLIC monarch OpenSSL::SSL)

file(GLOB host_sources CONFIGURE_DEPENDS cpp/monarch/host/*.cc)
add_executable(host ${host_sources})
set_target_properties(host PROPERTIES OUTPUT_NAME monarch-host)
target_link_libraries(host PRIVATE gateway)

file(GLOB sim_sources CONFIGURE_DEPENDS cpp/monarch/sim/*.cc)
add_library(sim STATIC EXCLUDE_FROM_ALL ${sim_sources})
target_link_libraries(sim PUBLIC gateway)
if(EXISTS ${PROJECT_SOURCE_DIR}/benchmarks/scale.cc)  # not in an sdist
  add_executable(monarch-scale EXCLUDE_FROM_ALL benchmarks/scale.cc)
  target_link_libraries(monarch-scale PRIVATE sim)
endif()

install(TARGETS monarch host EXPORT monarch COMPONENT cpp)
install(DIRECTORY cpp/monarch TYPE INCLUDE COMPONENT cpp FILES_MATCHING PATTERN "*.h"
        PATTERN cluster EXCLUDE PATTERN gateway EXCLUDE PATTERN host EXCLUDE PATTERN sim EXCLUDE)
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/monarch)
install(EXPORT monarch NAMESPACE monarch:: FILE monarch-targets.cmake DESTINATION ${package_dir}
        COMPONENT cpp)
write_basic_package_version_file(monarch-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES cmake/monarch-config.cmake ${PROJECT_BINARY_DIR}/monarch-config-version.cmake
        DESTINATION ${package_dir} COMPONENT cpp)

if(MONARCH_PYTHON)
  add_subdirectory(cpp/bindings)
endif()
if(MONARCH_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
