"""This package has the commands that a trainer sends to its ranks.

Each is a message that calls one method of `TrainerWorker`, which says what it does. Commands are
objects and not endpoints, because replicas pass them on for a new replica to replay.
"""

from monarch.parallel._rank.commands.base import Command
from monarch.parallel._rank.commands.inference import Evaluate, Forward, Generate, Infer
from monarch.parallel._rank.commands.plans import (
    GetCatalog,
    GetLayout,
    HandOver,
    Join,
    MakePlan,
    Recover,
    Start,
    Switch,
    TakeOver,
)
from monarch.parallel._rank.commands.snapshots import Capture, Restore, Watch
from monarch.parallel._rank.commands.state import (
    Adopt,
    Apply,
    BeginCheckpoint,
    FindCheckpoint,
    FinishCheckpoint,
    Load,
    LoadStateDict,
    Publish,
    Resume,
    Save,
    SavePretrained,
    SetLearningRates,
    StateDict,
)
from monarch.parallel._rank.commands.training import (
    Backward,
    CountSteps,
    ProgressLink,
    ProgressMessage,
    Stepping,
    Train,
    TrainStep,
    Update,
)

__all__ = [
    "Adopt",
    "Apply",
    "Backward",
    "BeginCheckpoint",
    "Capture",
    "Command",
    "CountSteps",
    "Evaluate",
    "FindCheckpoint",
    "FinishCheckpoint",
    "Forward",
    "Generate",
    "GetCatalog",
    "GetLayout",
    "HandOver",
    "Infer",
    "Join",
    "Load",
    "LoadStateDict",
    "MakePlan",
    "ProgressLink",
    "ProgressMessage",
    "Publish",
    "Recover",
    "Restore",
    "Resume",
    "Save",
    "SavePretrained",
    "SetLearningRates",
    "Start",
    "StateDict",
    "Stepping",
    "Switch",
    "TakeOver",
    "Train",
    "TrainStep",
    "Update",
    "Watch",
]
