#pragma once

#include "monarch/mesh/actor.h"

namespace monarch {

/// What the test executable can run when it is started as a proc. Add to it before `main`.
inline ActorTypes& test_actor_types() {
  static ActorTypes types;
  return types;
}

}  // namespace monarch
