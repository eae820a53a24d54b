find_package(GTest REQUIRED)
include(GoogleTest)

file(GLOB test_sources CONFIGURE_DEPENDS *.cc ${PROJECT_SOURCE_DIR}/cpp/monarch/sim/*.cc)
add_executable(monarch_tests ${test_sources})
target_link_libraries(monarch_tests PRIVATE monarch GTest::gtest)
target_compile_definitions(monarch_tests PRIVATE MONARCH_HOST_PROGRAM="$<TARGET_FILE:host>"
                                                 MONARCH_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
add_dependencies(monarch_tests host)
gtest_discover_tests(monarch_tests DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60
                     PROPERTIES TIMEOUT 120)
