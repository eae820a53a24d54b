#include <gtest/gtest.h>

#include "actor_types.h"

int main(int argc, char** argv) {
  monarch::serve_if_proc(monarch::test_actor_types());
  testing::InitGoogleTest(&argc, argv);
  return RUN_ALL_TESTS();
}
