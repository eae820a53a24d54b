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
if(MONARCH_PYTHON)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
endif()
include(cmake/find_asio.cmake)

file(GLOB library_sources CONFIGURE_DEPENDS cpp/monarch/*/*.cc)
list(FILTER library_sources EXCLUDE REGEX "/cpp/monarch/(host|sim)/[^/]*$")
add_library(monarch STATIC ${library_sources})
target_compile_features(monarch PUBLIC cxx_std_20)
target_include_directories(monarch PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/cpp>
                                          $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_include_directories(monarch SYSTEM PRIVATE ${MONARCH_BOOST_INCLUDE_DIR})
target_link_libraries(monarch PUBLIC Threads::Threads)

file(GLOB host_sources CONFIGURE_DEPENDS cpp/monarch/host/*.cc)
add_executable(host ${host_sources})
set_target_properties(host PROPERTIES OUTPUT_NAME monarch-host)
target_link_libraries(host PRIVATE monarch)

install(TARGETS monarch host EXPORT monarch COMPONENT cpp)
install(DIRECTORY cpp/monarch TYPE INCLUDE COMPONENT cpp FILES_MATCHING PATTERN "*.h"
        PATTERN host EXCLUDE PATTERN sim EXCLUDE)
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
